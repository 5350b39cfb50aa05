"""A trial, then a charge each month. A declined card is tried again on days 1, 3 and 7."""

from datetime import datetime, timedelta

from dateutil.relativedelta import relativedelta
from django.db import models

from django_statekit import At, Event, Every, Final, Invoke, Machine, State, Step, To
from django_statekit.models import StateField, StateMachineMixin

from .gateway import charge, is_paid, refund

DUNNING_DAYS = [1, 3, 7]
MONTHLY = Every(relativedelta(months=1), since="trial_ends_at", tz=lambda step: step.instance.zone)
BY_ANSWER = [To("active", lambda step: step.payload), To("declined")]


def open_period(step: Step) -> None:
    period = step.payload["tick"] if step.payload else 0
    step.context.update(period=period, opened_at=step.now, tries=0)


def name_charge(step: Step) -> None:
    step.context["tries"] += 1
    step.context["charge"] = f"{step.instance.pk}-{step.context['period']}-{step.context['tries']}"


def is_current(step: Step) -> bool:
    return step.payload == step.context["charge"]


def next_try(step: Step) -> datetime:
    return step.context["opened_at"] + timedelta(days=DUNNING_DAYS[step.context["tries"] - 1])


def has_tries_left(step: Step) -> bool:
    return step.context["tries"] <= len(DUNNING_DAYS)


machine = Machine(
    "subscription",
    initial="trial",
    context={"period": 0, "opened_at": None, "tries": 0, "charge": ""},
    events=dict.fromkeys(["paid", "declined"], Event(payload=str, public=False)),
    on={"cancel": ".cancelled", "paid": To(), "declined": To()},  # Stale webhooks change nothing.
    states={
        "trial": State(after={At("trial_ends_at"): To("charging", do=open_period)}),
        "active": State(after={MONTHLY: To("charging", do=open_period)}, on={"pause": "paused"}),
        "paused": State(on={"resume": "active"}),
        "charging": State(
            entry=name_charge,
            defer="*",  # The webhook can overtake the gateway's answer.
            invoke=Invoke(charge, compensate=refund, on_done="pending", on_error="declined"),
        ),
        "pending": State(
            defer=["pause", "resume", "cancel"],
            on={"paid": To("active", is_current), "declined": To("declined", is_current)},
            after={timedelta(days=3): "asking"},  # The webhook may never come.
        ),
        "asking": State(defer="*", invoke=Invoke(is_paid, on_done=BY_ANSWER, on_error="pending")),
        "declined": State(always=[To("past_due", has_tries_left), "cancelled"]),
        "past_due": State(defer=["pause", "resume"], after={next_try: "charging"}),
        "cancelled": Final(),
    },
)


class Subscription(StateMachineMixin, models.Model):
    state = StateField(machine)
    customer = models.CharField(max_length=100)
    zone = models.CharField(max_length=50, default="UTC")
    trial_ends_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Subscription {self.pk}"
