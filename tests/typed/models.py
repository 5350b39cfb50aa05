"""A project's code, for `make lint` to give to mypy, with and without its plugin, and to pyright.

Each mistake is marked with the error that it must get. A mark that is not needed is an error too.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Literal, Self, assert_type

from django.db import models

from django_statekit import SYSTEM, Call, Event, Final, Invoke, Machine, Refuse, State, Step, To
from django_statekit.models import (
    BulkResult,
    Entry,
    Handle,
    Job,
    StateField,
    StateMachineMixin,
    StateQuerySet,
)
from django_statekit.testing import explore, place, virtual_time


@dataclass
class Billing:
    amount: Decimal = Decimal(0)
    charge_id: str = ""


@dataclass
class Dispatch:
    tracking: str


def has_items(step: Step[Order]) -> bool | Refuse:
    return step.instance.items > 0 or Refuse("The cart is empty.")


def charge(call: Call[Order, Billing]) -> str:
    return f"{call.instance.items} for {call.context.amount}"


def refund(call: Call[Order | None, Billing]) -> None:
    assert_type(call.instance, Order | None)


def record_charge(step: Step[Order, Billing, str]) -> None:
    step.context = Billing(step.context.amount, step.payload)


def ship(step: Step[Order, Billing, Dispatch]) -> None:
    step.instance.tracking = step.payload.tracking
    step.emit("shipped", step.context.charge_id)


def untyped(step: Step) -> None:
    step.instance.anything = step.context["at"] + step.payload.all


order_machine = Machine(
    "order",
    initial="cart",
    context=Billing,
    events={"ship": Event(payload=Dispatch)},
    states={
        "cart": State(on={"pay": To("charging", guard=has_items), "note": To(do=untyped)}),
        "charging": State(
            invoke=Invoke(charge, compensate=refund, on_done=To("paid", do=record_charge)),
            after={timedelta(days=1): "cart"},
        ),
        "paid": State(on={"ship": To("shipped", do=[ship, lambda step: step.emit("done")])}),
        "shipped": Final(),
    },
)


@order_machine.on_output("shipped")
def tell_customer(call: Call[Order, Billing, str]) -> None:
    assert_type(call.payload, str)


class Review(models.TextChoices):
    OPEN = "open"
    CLOSED = "closed"


review_machine = Machine(
    "review",
    initial=Review.OPEN,
    states={Review.OPEN: State(on={"close": Review.CLOSED}), Review.CLOSED: Final()},
)


class Order(StateMachineMixin, models.Model):
    state = StateField(order_machine)
    review = StateField(review_machine)
    items = models.IntegerField(default=1)
    tracking = models.CharField(max_length=40, blank=True)

    review_machine: Handle

    class Meta:
        permissions = [("ship_order", "Can ship order")]


class Ticket(StateMachineMixin, models.Model):
    """Its names are checked."""

    state = StateField(review_machine)
    order = models.ForeignKey(Order, models.CASCADE, related_name="tickets")

    state_machine: Handle[Literal["close"], Review]


class ClaimQuerySet(StateQuerySet["Claim"]):
    def still_open(self) -> Self:
        return self.in_state(Review.OPEN)


class Claim(StateMachineMixin, models.Model):
    state = StateField(review_machine)

    objects = ClaimQuerySet.as_manager()


class RefundQuerySet(models.QuerySet["Refund"]):
    def newest_first(self) -> Self:
        return self.order_by("-pk")


class Refund(StateMachineMixin, models.Model):
    state = StateField(review_machine)

    objects = RefundQuerySet.as_manager()


class AppealManager(models.Manager["Appeal"]):
    def newest(self) -> Appeal:
        return self.latest("pk")


class Appeal(StateMachineMixin, models.Model):
    state = StateField(review_machine)

    objects = AppealManager()


def correct_sends() -> None:
    order = Order.objects.create()
    assert_type(order.state, str)
    assert order.send("pay", actor=SYSTEM, key=1, reason="Paid.").target == "charging"
    assert order.state_machine.force("paid", actor=SYSTEM, reason="By hand.").source == "charging"
    assert order.state_machine.send("ship", Dispatch("1Z")).target.startswith("ship")
    assert_type(order.can("ship", actor=SYSTEM), bool)
    assert_type(order.state_machine.available_events(), list[str])
    assert_type(order.state_machine.history().first(), Entry | None)
    assert_type(order.state_machine.jobs().first(), Job | None)
    assert order.review_machine.send("close").target == Review.CLOSED
    ticket = Ticket.objects.create(order=order)
    assert ticket.can("close")
    ticket.send("close")
    assert ticket.state_machine.matches(Review.CLOSED)


def correct_queries() -> None:
    order = Order.objects.create()
    assert_type(Order.objects.get(pk=order.pk), Order)
    assert_type(Order.objects.in_state("cart", longer_than=60).first(), Order | None)
    assert_type(Order.objects.filter(items=1).in_state("cart").order_by("pk").last(), Order | None)
    assert_type(Order.objects.filter(state__matches="cart").send("pay"), BulkResult)
    assert_type(Order.objects.all().send("close", field="review").applied, int)
    assert_type(Order.objects.in_state("cart").values_list("pk", flat=True).count(), int)
    assert_type(Order.objects.assigned_to(None).first(), Order | None)
    Claim.objects.create()
    assert_type(Claim.objects.all().still_open().in_state("open").get(), Claim)
    assert_type(Refund.objects.all().newest_first().first(), Refund | None)
    Appeal.objects.create()
    assert_type(Appeal.objects.newest(), Appeal)


async def correct_async(order: Order) -> str:
    assert_type(await Order.objects.in_state("paid").asend("ship", reason="All."), BulkResult)
    return (await order.asend("pay", actor=SYSTEM)).target


def correct_tests() -> None:
    with virtual_time(strict=True, expected=[OSError], calls={charge: lambda call: "1"}) as clock:
        order = place(Order.objects.create(), "charging")
        assert_type(order.state_machine.wait_for("paid", timeout=5), str | None)
        assert_type(clock.errors, list[Exception])
    unreached = explore(Claim.objects.create, lambda claim: assert_type(claim, Claim), runs=1)
    assert_type(unreached.states, list[str])


def mistakes_in_a_step(step: Step[Order, Billing, Dispatch]) -> None:
    step.instance.trackng = "1Z"  # type: ignore[attr-defined]  # pyright: ignore
    step.context.amount = "free"  # type: ignore[assignment]  # pyright: ignore
    step.context = Dispatch("1Z")  # type: ignore[assignment]  # pyright: ignore
    _ = step.payload.trackng  # type: ignore[attr-defined]  # pyright: ignore
    step.emitt("shipped")  # type: ignore[attr-defined]  # pyright: ignore


def mistakes_in_a_call(call: Call[Order, Billing, Dispatch], undo: Call[Order | None]) -> None:
    _ = call.instance.itms  # type: ignore[attr-defined]  # pyright: ignore
    _ = call.context.amont  # type: ignore[attr-defined]  # pyright: ignore
    _ = call.payload.trackng  # type: ignore[attr-defined]  # pyright: ignore
    _ = undo.instance.items  # type: ignore[union-attr]  # pyright: ignore


def mistakes_in_a_chart() -> None:
    To("paid", do=charge)  # type: ignore[arg-type]  # pyright: ignore
    Invoke(ship)  # type: ignore[arg-type]  # pyright: ignore
    State(entri=ship)  # type: ignore[call-arg]  # pyright: ignore


def mistakes_on_a_row(order: Order, ticket: Ticket) -> None:
    order.state_machine.sned("pay")  # type: ignore[attr-defined]  # pyright: ignore
    order.review_machine.sned("close")  # type: ignore[attr-defined]  # pyright: ignore
    _ = order.payment_machine  # type: ignore[attr-defined]  # pyright: ignore
    _ = order.send("pay").targt  # type: ignore[union-attr]  # pyright: ignore
    order.send("pay", actr=SYSTEM)  # type: ignore[call-arg]  # pyright: ignore
    order.send("pay", version="3")  # type: ignore[arg-type]  # pyright: ignore
    order.can("pay", key=1)  # type: ignore[call-arg]  # pyright: ignore
    ticket.send("clsoe")  # type: ignore[arg-type]  # pyright: ignore
    ticket.can("clsoe")  # type: ignore[arg-type]  # pyright: ignore
    ticket.state_machine.send("clsoe")  # type: ignore[arg-type]  # pyright: ignore
    ticket.state_machine.wait_for("opne", timeout=1)  # type: ignore[arg-type]  # pyright: ignore
    ticket.state_machine.matches("opne")  # type: ignore[arg-type]  # pyright: ignore


async def mistakes_in_a_query() -> None:
    await Order.objects.all().asend("pay", actr=1)  # type: ignore[call-arg]  # pyright: ignore
    _ = Order.objects.get().itms  # type: ignore[attr-defined]  # pyright: ignore
    _ = Order.objects.in_state("cart").get().itms  # type: ignore[attr-defined]  # pyright: ignore
    Order.objects.in_state("cart", longer=60)  # type: ignore[call-arg]  # pyright: ignore
    Order.objects.send("pay")  # type: ignore[attr-defined]  # pyright: ignore
    _ = Order.objects.all().send("pay").aplied  # type: ignore[attr-defined]  # pyright: ignore
