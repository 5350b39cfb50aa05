"""The chart that the dumps were made with. It may grow, but nothing in it may be renamed."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

from dateutil.relativedelta import relativedelta
from django.db import models

from django_statekit import At, Event, Every, Final, History, Invoke, Machine, Parallel, State, To
from django_statekit.models import StateField, StateMachineMixin
from django_statekit.retry import Constant, Retry

calls = []


@dataclass
class Payment:
    amount: Decimal


@dataclass
class Totals:
    paid: Decimal = Decimal(0)


def charge(call):
    calls.append(("charge", call))
    return call.payload.amount


def refund(call):
    calls.append(("refund", call))


def record_payment(step):
    step.context.paid = step.payload


def bill(step):
    calls.append(("bill", step.payload["tick"]))


def announce(step):
    step.emit("news", "first")
    step.emit("news", "second")
    step.send_to(step.instance.parent, "cancel")


machine = Machine(
    "stored",
    initial="waiting",
    context=Totals,
    events={"pay": Event(payload=Payment)},
    states={
        "waiting": State(
            on={
                "pay": "charging",
                "announce": To("done", do=announce),
                "cancel": "cancelled",
                "rent": "rented",
            },
            after={timedelta(days=1): "expired", At("due_at"): "expired"},
        ),
        "charging": State(
            on={"cancel": "cancelled"},
            invoke=Invoke(
                charge,
                retry=Retry(backoff=Constant(60)),
                on_done=To("fulfilment", do=record_payment),
                compensate=refund,
            ),
        ),
        "fulfilment": Parallel(
            on={"hold": "on_hold"},
            states={
                "box": State(
                    initial="open", states={"open": State(on={"seal": "shut"}), "shut": State()}
                ),
                "label": State(),
                "resume": History(deep=True),
            },
        ),
        "on_hold": State(on={"release": "fulfilment.resume"}),
        "rented": State(
            defer="cancel",
            on={"give_back": "waiting"},
            after={Every(relativedelta(months=1), since="due_at", tz="UTC"): To(do=bill)},
        ),
        **dict.fromkeys(["done", "expired", "cancelled"], Final()),
    },
)


@machine.on_output("news")
def hear(call):
    calls.append(("hear", call))


class Purchase(StateMachineMixin, models.Model):
    name = models.CharField(max_length=30, primary_key=True)
    state = StateField(machine)
    due_at = models.DateTimeField(null=True)
    parent = models.ForeignKey("self", models.SET_NULL, null=True)
