from decimal import Decimal

from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models

from django_statekit.models import StateField, StateMachineMixin

from .charts import order_machine, shipment_machine
from .checkout import checkout_machine
from .gateway import Charge
from .stock import Product, Reservation

__all__ = ["Charge", "Checkout", "Order", "Product", "Reservation", "Shipment"]

MOST_ITEMS = 1000


class Order(StateMachineMixin, models.Model):
    state = StateField(order_machine)
    customer = models.CharField(max_length=100, blank=True)
    items = models.PositiveSmallIntegerField(default=1, validators=[MaxValueValidator(MOST_ITEMS)])
    tracking = models.CharField(max_length=40, blank=True, editable=False)

    ITEM_PRICE = Decimal("12.50")

    class Meta:
        permissions = [("ship_order", "Can ship order")]

    def __str__(self) -> str:
        return f"Order {self.pk}"

    @property
    def total(self) -> Decimal:
        return self.items * self.ITEM_PRICE


class Shipment(StateMachineMixin, models.Model):
    state = StateField(shipment_machine)
    order = models.ForeignKey(Order, models.PROTECT, related_name="shipments", editable=False)
    contents = models.CharField(max_length=100)

    def __str__(self) -> str:
        return f"Shipment {self.pk}"


class Checkout(StateMachineMixin, models.Model):
    state = StateField(checkout_machine)
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveSmallIntegerField(
        default=1, validators=[MinValueValidator(1), MaxValueValidator(MOST_ITEMS)]
    )
    country = models.CharField(max_length=50, default="France")

    def __str__(self) -> str:
        return f"Checkout {self.pk}"
