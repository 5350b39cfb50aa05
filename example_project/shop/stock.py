"""Stock that can be reserved and released any number of times with the same key."""

from django.core.validators import MinValueValidator
from django.db import models, transaction
from django.db.models import F

from django_statekit.retry import Permanent


class OutOfStock(Permanent):
    pass


class Product(models.Model):
    name = models.CharField(max_length=100, unique=True)
    price = models.DecimalField(max_digits=6, decimal_places=2, validators=[MinValueValidator(0)])
    in_stock = models.PositiveIntegerField()

    def __str__(self) -> str:
        return self.name


class Reservation(models.Model):
    key = models.CharField(max_length=255, unique=True)
    product = models.ForeignKey(Product, models.CASCADE)
    quantity = models.PositiveIntegerField()

    def __str__(self) -> str:
        return f"{self.quantity} of {self.product}"


@transaction.atomic
def reserve(key: str, product_id: int, quantity: int) -> None:
    product = Product.objects.select_for_update().get(pk=product_id)
    if Reservation.objects.filter(key=key).exists():
        return
    if product.in_stock < quantity:
        raise OutOfStock(f"Only {product.in_stock} of {product} are left.")
    Reservation.objects.create(key=key, product=product, quantity=quantity)
    product.in_stock -= quantity
    product.save()


@transaction.atomic
def release(key: str) -> None:
    for held in Reservation.objects.select_for_update().filter(key=key):
        Product.objects.filter(pk=held.product_id).update(in_stock=F("in_stock") + held.quantity)
        held.delete()
