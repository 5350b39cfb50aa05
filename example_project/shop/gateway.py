"""A fake payment gateway. Its ledger stands for a database on the provider's side."""

from decimal import Decimal

from django.db import models, transaction

from django_statekit.retry import Permanent

CARD_LIMIT = 1000
LARGEST_AMOUNT = 10**9  # that the ledger can hold


class CardDeclined(Permanent):
    pass


class Charge(models.Model):
    Status = models.TextChoices("Status", "PENDING PAID DECLINED REFUNDED VOID")

    key = models.CharField(max_length=255, unique=True)
    description = models.CharField(max_length=100, blank=True)
    amount = models.DecimalField(max_digits=12, decimal_places=2)
    status = models.CharField(max_length=10, choices=Status, default=Status.PENDING)
    requests = models.PositiveIntegerField(default=0)

    def __str__(self) -> str:
        return f"Charge {self.pk}"


def charge(key: str, amount: Decimal, description: str) -> int:
    """Takes the money once for each key. Only the third request gets an answer."""
    if amount > LARGEST_AMOUNT:
        raise CardDeclined("The amount is too large.")
    Charge.objects.get_or_create(key=key, defaults={"amount": amount, "description": description})
    with transaction.atomic():
        entry = Charge.objects.select_for_update().get(key=key)
        entry.requests += 1
        if entry.status == Charge.Status.PENDING and entry.requests > 1:
            entry.status = Charge.Status.PAID if amount <= CARD_LIMIT else Charge.Status.DECLINED
        entry.save()
    if entry.requests == 1:
        raise ConnectionError("The gateway is busy.")
    if entry.status != Charge.Status.PAID:
        raise CardDeclined("The card was declined.")
    if entry.requests == 2:
        # The money is taken, and the machine cannot tell.
        raise TimeoutError("The gateway's answer was lost.")
    return entry.pk


def refund(key: str) -> None:
    """Gives back what was taken with this key, and stops a late request from taking more."""
    Charge.objects.get_or_create(key=key, defaults={"amount": 0})
    entry = Charge.objects.filter(key=key)
    entry.filter(status=Charge.Status.PENDING).update(status=Charge.Status.VOID)
    entry.filter(status=Charge.Status.PAID).update(status=Charge.Status.REFUNDED)
