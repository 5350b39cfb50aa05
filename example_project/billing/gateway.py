"""A fake gateway that settles charges by webhook. Its ledger stands for the provider's own."""

import json

from django.db import models
from django.http import HttpRequest
from django.test import RequestFactory
from django.urls import resolve, reverse
from django.utils.crypto import constant_time_compare

from django_statekit import Call
from shop.webhooks import sign


class Payment(models.Model):
    Status = models.TextChoices(
        "Status", [(s.upper(), s) for s in ("paid", "declined", "refunded")]
    )

    reference = models.CharField(max_length=100, unique=True)
    subscription = models.BigIntegerField()
    period = models.PositiveIntegerField()
    status = models.CharField(max_length=10, choices=Status)

    def __str__(self) -> str:
        return self.reference


def charge(call: Call) -> None:
    """Takes the money once for each reference. The webhook goes out before this returns."""
    status = Payment.Status.PAID if accepts(call) else Payment.Status.DECLINED
    details = {"subscription": call.instance.pk, "period": call.context["period"], "status": status}
    payment, _ = Payment.objects.get_or_create(reference=call.context["charge"], defaults=details)
    notify(payment)


def is_paid(call: Call) -> bool:
    return Payment.objects.get(reference=call.context["charge"]).status == Payment.Status.PAID


def refund(call: Call) -> None:
    paid = Payment.objects.filter(reference=call.context["charge"], status=Payment.Status.PAID)
    paid.update(status=Payment.Status.REFUNDED)


def accepts(call: Call) -> bool:
    return "declined" not in call.instance.customer


def notify(payment: Payment) -> int:
    """Posts the webhook, with no network in between. Returns the response's status."""
    notice = {"subscription": payment.subscription, "charge": payment.reference}
    body, url = json.dumps(notice | {"status": payment.status}).encode(), reverse("gateway-webhook")
    headers = {"X-Signature": sign(body)}
    request = RequestFactory().post(url, body, "application/json", headers=headers)
    return resolve(url).func(request).status_code


def is_signed(request: HttpRequest) -> bool:
    return constant_time_compare(request.headers.get("X-Signature", ""), sign(request.body))
