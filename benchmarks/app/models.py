"""The same order in each library: "flip" moves it between a and b."""

import asyncio
import os
import time
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

from django.db import models
from django_fsm import FSMField, transition
from django_fsm_log.decorators import fsm_log_by, fsm_log_description
from xstate_statemachine.contrib.django import StatechartField, StatechartModelMixin

from django_statekit import Children, Event, Final, Invoke, Machine, State, To
from django_statekit.models import StateField, StateMachineMixin


def deadline(step):
    return step.instance.due_at


def no_op(call):
    return None


async def wait_async(call):
    await asyncio.sleep(0.2)


def wait_sync(call):
    time.sleep(call.input)


@dataclass
class Price:
    total: Decimal


def is_priced(order):
    return order.total > 0


def set_price(step):
    step.instance.total = step.payload.total


def reprice(target):
    return To(target, guard=lambda step: is_priced(step.instance), do=set_price)


def break_some(step):
    if step.instance.pk % 500 == 250:
        raise ValueError


machine = Machine(
    "order",
    initial="a",
    events={"reprice": Event(payload=Price)},
    states={
        "a": State(
            on={
                "flip": "b",
                "reprice": reprice("b"),
                "risk": To("b", do=break_some),
                "arm": "armed",
                "wait": "waiting",
                "work": "working",
                "await": "awaiting",
                "sleep": "sleeping",
                "dawdle": "dawdling",
            }
        ),
        "b": State(on={"flip": "a", "reprice": reprice("a"), "risk": To("a", do=break_some)}),
        "armed": State(after={timedelta(seconds=30): "expired"}),
        "waiting": State(after={deadline: "expired"}, on={"poke": "waiting"}),
        "working": State(invoke=Invoke(no_op, on_done="done")),
        "awaiting": State(invoke=Invoke(wait_async, on_done="done")),
        "sleeping": State(invoke=Invoke(wait_sync, input=0.2, on_done="done")),
        "dawdling": State(invoke=Invoke(wait_sync, input=3, on_done="done")),
        "expired": State(),
        "done": State(),
    },
)


class Columns(models.Model):
    customer = models.CharField(max_length=100, default="Ada Lovelace")
    total = models.DecimalField(max_digits=10, decimal_places=2, default=42)
    due_at = models.DateTimeField(null=True)
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        abstract = True


class Order(StateMachineMixin, Columns):
    state = StateField(machine)


class PlainOrder(Columns):
    """`Order`'s table with no machine."""

    state = models.CharField(max_length=255)
    state_data = models.JSONField(null=True)

    class Meta:
        managed = False
        db_table = Order._meta.db_table


class Documented(Columns):
    document = models.JSONField(default=dict)

    class Meta:
        abstract = True

    def save(self, **options):
        self.customer = self.customer.strip()
        super().save(**options)


class Dossier(StateMachineMixin, Documented):
    """Saves cost more with a field that can be edited in place, and an overridden `save()`."""

    state = StateField(machine)


class PlainDossier(Documented):
    state = models.CharField(max_length=255)
    state_data = models.JSONField(null=True)

    class Meta:
        managed = False
        db_table = Dossier._meta.db_table


class FsmOrder(Columns):
    state = FSMField(default="a", db_index=True)

    @transition(state, "a", "b")
    def to_b(self):
        pass

    @transition(state, "b", "a")
    def to_a(self):
        pass

    @fsm_log_by
    @fsm_log_description
    @transition(state, "a", "b", conditions=[is_priced])
    def reprice_to_b(self, total, by, description):
        self.total = Decimal(total)

    @fsm_log_by
    @fsm_log_description
    @transition(state, "b", "a", conditions=[is_priced])
    def reprice_to_a(self, total, by, description):
        self.total = Decimal(total)

    @transition(state, "a", "waiting")
    def wait(self):
        pass

    @transition(state, "waiting", "expired")
    def expire(self):
        pass

    @transition(state, "a", "working")
    def work(self):
        pass

    @transition(state, "working", "done")
    def finish(self):
        pass

    def flip(self):
        self.to_b() if self.state == "a" else self.to_a()

    def reprice(self, **details):
        (self.reprice_to_b if self.state == "a" else self.reprice_to_a)(**details)


class FsmKey(models.Model):
    key = models.CharField(max_length=64, primary_key=True)


class XStateOrder(StatechartModelMixin, Columns):
    statechart_machine = {
        "id": "order",
        "initial": "a",
        "states": {"a": {"on": {"flip": "b"}}, "b": {"on": {"flip": "a"}}},
    }
    statechart = StatechartField()


consignment_machine = Machine(
    "consignment",
    initial="new",
    states={
        "new": State(on={"ship": "shipping"}),
        "shipping": State(
            invoke=Children("parcels", on_done="delivered", on_exit="cancel"), on={"stop": "new"}
        ),
        "delivered": Final(),
    },
)
parcel_machine = Machine(
    "parcel",
    initial="packed",
    states={
        "packed": State(on={"deliver": "delivered", "cancel": "cancelled"}),
        "delivered": Final(),
        "cancelled": Final(),
    },
)


class Consignment(StateMachineMixin, models.Model):
    state = StateField(consignment_machine)


class Parcel(StateMachineMixin, models.Model):
    state = StateField(parcel_machine)
    consignment = models.ForeignKey(Consignment, models.CASCADE, related_name="parcels")


class LoneParcel(StateMachineMixin, models.Model):
    """The same table, with no chart that waits for it."""

    state = StateField(parcel_machine)
    consignment = models.IntegerField(default=1, db_index=True)


if os.environ.get("BENCH_NAME") == "simple-history":
    from simple_history import register

    for model in (Order, FsmOrder):
        register(model, history_user_id_field=models.IntegerField(null=True))
