"""A site with bare admins, one whose admins declare plenty, and one without the mixin."""

from django import forms
from django.contrib import admin
from django.db.models import Count
from django.urls import path

from django_statekit.admin import JobAdmin, StateMachineAdminMixin
from django_statekit.models import Job
from tests.children.models import Parcel, Truck
from tests.models import models as other_models

from .models import Clause, Contract, Document, Line, Order, Party, Seat, Voucher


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


class ContractForm(forms.ModelForm):
    shout = forms.BooleanField(required=False)

    class Meta:
        widgets = {"pin": forms.PasswordInput, "day": forms.SelectDateWidget(years=[2030, 2031])}
        localized_fields = ["price"]

    def clean_pin(self):
        return self.cleaned_data["pin"] and f"hashed {self.cleaned_data['pin']}"

    def clean(self):
        data = super().clean()
        if data.get("shout"):
            data["title"] = data["title"].upper()
        return data


class ClauseInline(admin.TabularInline):
    model = Clause
    extra = 1

    def has_change_permission(self, request, obj=None):
        return not (obj and obj.state == "signed")

    has_add_permission = has_change_permission


class ContractAdmin(BareAdmin):
    form = ContractForm
    inlines = [ClauseInline]
    list_display = ["id", "title", "limit", "urgent"]
    list_editable = ["title", "limit", "urgent"]
    ordering = ["id"]
    save_as = True

    def get_readonly_fields(self, request, obj=None):
        return ["limit", "urgent", "pin"] if obj and obj.state == "signed" else []

    def has_change_permission(self, request, obj=None):
        return super().has_change_permission(request) and not (obj and obj.state == "closed")

    def save_model(self, request, obj, form, change):
        request.session["changed"] = form.changed_data
        obj.save()


class ContractInline(admin.StackedInline):
    model = Contract
    fields = ["title", "limit"]


class PartyAdmin(admin.ModelAdmin):
    inlines = [ContractInline]


class ChoosyPartyAdmin(admin.ModelAdmin):
    def get_inlines(self, request, obj):
        return [ContractInline]


class SeatAdmin(BareAdmin):
    list_display = ["id", "number"]
    list_editable = ["number"]
    ordering = ["id"]


bare = admin.AdminSite(name="bare")
bare.register([Order, Document, Voucher, Truck, Parcel], BareAdmin)
bare.register(Seat, SeatAdmin)
bare.register(Contract, ContractAdmin)
bare.register(Party, PartyAdmin)
bare.register(Job, JobAdmin)

custom = admin.AdminSite(name="custom")
custom.register(Order, OrderAdmin)
custom.register(Document, OwnedAdmin)
custom.register(Job, JobAdmin)

plain = admin.AdminSite(name="plain")
plain.register(Party, ChoosyPartyAdmin)
plain.register(
    Contract,
    fields=["title", "limit"],
    list_display=["id", "title", "limit"],
    list_editable=["title", "limit"],
)
if hasattr(other_models, "Priced"):
    plain.register(other_models.Priced)

urlpatterns = [path("bare/", bare.urls), path("custom/", custom.urls), path("plain/", plain.urls)]
