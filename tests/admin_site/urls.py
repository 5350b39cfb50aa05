"""One site with bare admins, and one whose admins declare plenty of their own."""

from django.contrib import admin
from django.db.models import Count
from django.urls import path

from django_statekit.admin import JobAdmin, StateMachineAdminMixin
from django_statekit.models import Job

from .models import Document, Line, Order, Voucher


class BareAdmin(StateMachineAdminMixin, admin.ModelAdmin):
    pass


class LineInline(admin.TabularInline):
    model = Line
    extra = 1


class OrderAdmin(StateMachineAdminMixin, admin.ModelAdmin):
    list_display = ["state", "customer", "lines"]
    list_display_links = ["state"]
    list_filter = ["items", "state"]
    search_fields = ["line__product"]
    actions = ["stamp"]
    fieldsets = [("Details", {"fields": ["state", ("items", "note")]})]
    inlines = [LineInline]
    save_on_top = True

    def get_queryset(self, request):
        rows = super().get_queryset(request).exclude(customer="hidden")
        return rows.annotate(lines=Count("line"))

    def has_change_permission(self, request, obj=None):
        return super().has_change_permission(request) and not (obj and obj.customer == "frozen")

    def lines(self, order):
        return order.lines

    def stamp(self, request, orders):
        Order.objects.filter(pk__in=[order.pk for order in orders]).update(note="stamped")


class OwnedAdmin(BareAdmin):
    def get_queryset(self, request):
        return super().get_queryset(request).filter(owner=request.user.username)


bare = admin.AdminSite(name="bare")
bare.register([Order, Document, Voucher], BareAdmin)
bare.register(Job, JobAdmin)

custom = admin.AdminSite(name="custom")
custom.register(Order, OrderAdmin)
custom.register(Document, OwnedAdmin)
custom.register(Job, JobAdmin)

urlpatterns = [path("bare/", bare.urls), path("custom/", custom.urls)]
