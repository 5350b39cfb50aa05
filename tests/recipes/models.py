import os
import signal

from django.db import models

from django_statekit.models import StateField, StateMachineMixin
from django_statekit.recipes import rate_limiter, saga
from django_statekit.retry import Permanent, Retry


class Quota(StateMachineMixin, models.Model):
    state = StateField(rate_limiter(tokens=50, period=86_400))


class Effect(models.Model):
    """One call that reached the outside world."""

    trip = models.ForeignKey("Trip", models.CASCADE)
    name = models.CharField(max_length=20)
    key = models.CharField(max_length=100)


def book(name):
    def call_supplier(call):
        Effect.objects.create(trip=call.instance, name=name, key=call.key)
        if call.attempt <= call.payload["kills"].get(name, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        if name in call.payload["fails"]:
            raise Permanent

    return call_supplier


class Trip(StateMachineMixin, models.Model):
    state = StateField(
        saga(
            [(name, book(name), book(f"un{name}")) for name in ("pay", "stock", "ship")],
            retry=Retry(attempts=2),
        )
    )
