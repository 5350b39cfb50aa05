"""An order and its shipments. It sends to them with `send_to`, and waits with `Children`."""

from dataclasses import dataclass
from decimal import Decimal

from django.conf import settings
from pydantic import BaseModel, Field

from django_statekit import (
    Call,
    Children,
    Event,
    Final,
    History,
    Invoke,
    Machine,
    Refuse,
    State,
    Step,
    To,
)
from django_statekit.middleware import Logging
from django_statekit.retry import Exponential, Retry

from . import gateway


@dataclass
class OrderContext:
    amount: Decimal = Decimal(0)
    charge_id: int | None = None


class Parcel(BaseModel):
    contents: str = Field(min_length=1, max_length=100)


class Dispatch(BaseModel):
    tracking: str = Field(min_length=1, max_length=40)


class Transfer(BaseModel):
    amount: Decimal


def has_items(step: Step) -> bool | Refuse:
    return step.instance.items > 0 or Refuse("the cart is empty")


def fix_amount(step: Step) -> None:
    step.context.amount = step.instance.total


def covers_amount(step: Step) -> bool | Refuse:
    return step.payload.amount >= step.context.amount or Refuse("the transfer is too small")


def charge_card(call: Call) -> int:
    return gateway.charge(call.key, call.context.amount, str(call.instance))


def refund(call: Call) -> None:
    gateway.refund(call.key)


def record_payment(step: Step) -> None:
    step.context.charge_id = step.payload


def add_shipment(step: Step) -> None:
    step.instance.shipments.create(contents=step.payload.contents)


def dispatch(step: Step) -> None:
    step.instance.tracking = step.payload.tracking
    for shipment in step.instance.shipments.filter(state="packed"):
        step.send_to(shipment, "dispatch")


def has_shipments(step: Step) -> bool:
    return step.instance.shipments.exists()


def is_delivered_by_hand(step: Step) -> bool | Refuse:
    return not has_shipments(step) or Refuse("shipments are still on their way")


order_machine = Machine(
    "order",
    initial="cart",
    context=OrderContext,
    events={
        "pack": Event(payload=Parcel, label="Pack a shipment"),
        "ship": Event(payload=Dispatch, permission="shop.ship_order"),
        "bank_confirmed": Event(payload=Transfer, public=False),
    },
    states={
        "cart": State(on={"checkout": To("awaiting_payment", guard=has_items, do=fix_amount)}),
        "awaiting_payment": State(
            # The parent holds the timer, so a declined card does not restart it.
            after={settings.PAYMENT_WINDOW: To("expired", description="Expires")},
            on={"cancel": "cancelled"},
            initial="ready",
            states={
                "ready": State(
                    label="Awaiting payment",
                    on={
                        "pay": "charging",
                        "bank_confirmed": To("#fulfilment", guard=covers_amount),
                    },
                ),
                "charging": State(
                    invoke=Invoke(
                        charge_card,
                        retry=Retry(attempts=5, backoff=Exponential(1, cap=60)),
                        timeout=30,
                        on_done=To("#fulfilment", do=record_payment),
                        on_error="ready",
                        compensate=refund,
                        middleware=[Logging()],
                        label="Card payment",
                        compensated_label="Refunded",
                    ),
                ),
            },
        ),
        "fulfilment": State(
            initial="packing",
            on={"hold": "on_hold"},
            on_done="completed",
            states={
                "packing": State(
                    on={"pack": To(do=add_shipment), "ship": To("shipped", do=dispatch)}
                ),
                "shipped": State(
                    on={"deliver": To("delivered", guard=is_delivered_by_hand)},
                    invoke=Children("shipments", on_done=To("delivered", guard=has_shipments)),
                ),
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


shipment_machine = Machine(
    "shipment",
    initial="packed",
    events={"dispatch": Event(public=False)},
    states={
        "packed": State(on={"dispatch": "in_transit"}),
        "in_transit": State(on={"deliver": "delivered"}),
        "delivered": Final(),
    },
)
