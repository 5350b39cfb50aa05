import os
import signal

from django.db import models

from django_statekit import Final, Invoke, Machine, State, To
from django_statekit.middleware import Limit
from django_statekit.models import StateField, StateMachineMixin
from django_statekit.retry import Constant, Retry
from faults import ledger

from . import gateway, trucks

RETRY = Retry(attempts=8, backoff=Constant(0.2))
LIMIT = Limit("bank", concurrency=gateway.AT_ONCE, rate=gateway.RATE, key=gateway.bank_of)


def remember_order(step):
    step.context["order"] = step.instance.pk


def announce(step):
    step.context["outputs"] += 1
    step.emit("news", {"order": step.instance.pk, "number": step.context["outputs"]})


def tell_depot(step):
    step.send_to(step.instance.depot, "reserve", step.instance.pk)


def count(step):
    step.context["count"] += 1


order_machine = Machine(
    "order",
    initial="cart",
    context={"order": 0, "outputs": 0},
    states={
        "cart": State(on={"checkout": To("awaiting_payment", do=[remember_order, announce])}),
        "awaiting_payment": State(
            on={"pay": "charging", "cancel": "cancelled"}, after={4: "expired"}
        ),
        "charging": State(
            on={"cancel": "cancelled"},
            invoke=Invoke(
                gateway.charge,
                retry=RETRY,
                timeout=gateway.LEASE,
                on_done=To("paid", do=[announce, announce, tell_depot]),
                on_error="declined",
                compensate=gateway.refund,
                middleware=[LIMIT, gateway.watched],
            ),
        ),
        "paid": State(after={1: "packed"}),
        "packed": State(on={"ship": "shipped"}),
        "shipped": Final(),
        "declined": Final(entry=announce),
        "expired": Final(entry=announce),
        "cancelled": Final(entry=announce),
    },
)
order_machine.on_output("news", retry=RETRY, timeout=gateway.LEASE)(gateway.notify)

depot_machine = Machine(
    "depot",
    initial="open",
    context={"count": 0},
    states={"open": State(on={"reserve": To(do=count), "restock": To(do=count)})},
)


def explode(step):
    if step.instance.is_poisoned:
        ledger.write("poisoned")
        os.kill(os.getpid(), signal.SIGKILL)


fuse_machine = Machine(
    "fuse",
    initial="lit",
    states={
        "lit": State(after={1: To("spent", do=explode)}, on={"snuff": "spent"}),
        "spent": Final(),
    },
)


class Fuse(StateMachineMixin, models.Model):
    """Their timers fall due together, and one of them kills its process."""

    state = StateField(fuse_machine)
    is_poisoned = models.BooleanField()

    def __str__(self):
        return f"Fuse {self.pk}"


class Depot(StateMachineMixin, models.Model):
    """A row that every sender and worker competes for."""

    state = StateField(depot_machine)

    def __str__(self):
        return f"Depot {self.pk}"


class Order(StateMachineMixin, models.Model):
    state = StateField(order_machine)
    depot = models.ForeignKey(Depot, models.PROTECT)

    def __str__(self):
        return f"Order {self.pk}"


class Truck(StateMachineMixin, models.Model):
    state = StateField(trucks.truck_machine)
    left_at = models.DateTimeField(null=True)

    def __str__(self):
        return f"Truck {self.pk}"


class Parcel(StateMachineMixin, models.Model):
    state = StateField(trucks.parcel_machine)
    truck = models.ForeignKey(Truck, models.PROTECT, related_name="parcels")
    seconds = models.IntegerField(null=True)

    def __str__(self):
        return f"Parcel {self.pk}"
