from dataclasses import dataclass
from datetime import timedelta

from django.db import models

from django_statekit import Event, Final, History, Machine, Refuse, State, To
from django_statekit.models import StateField, StateMachineMixin


@dataclass
class Shipment:
    tracking: str


def has_items(step):
    return step.instance.items > 0 or Refuse("The cart is empty.")


def record_tracking(step):
    step.instance.tracking = step.payload.tracking


order_machine = Machine(
    "order",
    initial="cart",
    events={
        "ship": Event(payload=Shipment, permission="app.ship_order"),
        "bank_confirmed": Event(public=False),
    },
    states={
        "cart": State(on={"checkout": To("awaiting_payment", guard=has_items)}),
        "awaiting_payment": State(
            on={"pay": "fulfilment", "bank_confirmed": "fulfilment", "cancel": "cancelled"},
            after={timedelta(minutes=30): "expired"},
        ),
        "fulfilment": State(
            initial="packing",
            on={"hold": "on_hold"},
            on_done="completed",
            states={
                "packing": State(on={"ship": To("shipped", do=record_tracking)}),
                "shipped": State(on={"deliver": "delivered"}),
                "delivered": Final(),
                "resume": History(),
            },
        ),
        "on_hold": State(on={"release": "fulfilment.resume"}),
        "completed": Final(),
        "expired": Final(),
        "cancelled": Final(),
    },
)


class Order(StateMachineMixin, models.Model):
    state = StateField(order_machine)
    items = models.IntegerField(default=1)
    note = models.CharField(max_length=100, blank=True)
    tracking = models.CharField(max_length=100, blank=True)
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        permissions = [("ship_order", "Can ship order")]


class Thing(StateMachineMixin, models.Model):
    """Takes whichever chart a test mounts on it."""

    state = StateField(Machine("thing", initial="a", states={"a": State()}), max_length=700)
    count = models.IntegerField(default=0)
    note = models.CharField(max_length=100, blank=True)
    extra = models.JSONField(default=dict)
    due_at = models.DateTimeField(null=True, blank=True)
    parent = models.ForeignKey("self", models.SET_NULL, null=True, blank=True)
