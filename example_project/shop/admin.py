from django.contrib import admin
from django.http import HttpRequest

from django_statekit.admin import StateMachineAdminMixin

from .models import Charge, Checkout, Order, Product, Shipment


class MadeByCode:
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False


@admin.register(Order)
class OrderAdmin(StateMachineAdminMixin, admin.ModelAdmin):
    list_display = ["__str__", "customer", "total"]

    def get_readonly_fields(self, request: HttpRequest, obj: Order | None = None) -> list[str]:
        return ["items", "total", "tracking"] if obj and obj.state != "cart" else []


@admin.register(Shipment)
class ShipmentAdmin(MadeByCode, StateMachineAdminMixin, admin.ModelAdmin):
    list_display = ["__str__", "order", "contents"]
    readonly_fields = ["order"]


@admin.register(Checkout)
class CheckoutAdmin(StateMachineAdminMixin, admin.ModelAdmin):
    list_display = ["__str__", "product", "quantity", "country"]

    def get_readonly_fields(self, request: HttpRequest, obj: Checkout | None = None) -> list[str]:
        return ["product", "quantity", "country"] if obj and obj.state != "idle" else []


@admin.register(Product)
class ProductAdmin(admin.ModelAdmin):
    list_display = ["name", "price", "in_stock"]


@admin.register(Charge)
class ChargeAdmin(MadeByCode, admin.ModelAdmin):
    list_display = readonly_fields = ["description", "amount", "status", "requests", "key"]
    search_fields = ["description"]
