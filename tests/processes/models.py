import os
import signal
import time
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from uuid import UUID

from celery import current_task
from django.db import connection, models

from django_statekit import Event, Final, Invoke, Machine, State, To
from django_statekit.middleware import Route
from django_statekit.models import StateField, StateMachineMixin
from django_statekit.retry import Constant, Retry

# Unique to a test run and shared with its workers, so that runs can share a broker.
QUEUE = os.environ.get("STATEKIT_TEST_QUEUE", f"statekit-test-{os.getpid()}")
OTHER_QUEUE = f"{QUEUE}-other"


def increment(step):
    step.context["count"] += 1


def delay(step):
    return step.payload


def report(step):
    step.send_to(step.instance.parent, "increment", step.instance.pk)


ticket_machine = Machine(
    "ticket",
    initial="new",
    context={"count": 0},
    states={
        "new": State(
            on={
                "use": "used",
                "increment": To(do=increment),
                "wait": "waiting",
                "report": To("used", do=report),
                "poke": To(do=lambda step: step.send_to(step.instance.parent, "increment")),
            }
        ),
        "waiting": State(on={"pay": "paid", "wait": "waiting"}, after={delay: "expired"}),
        "used": Final(),
        "paid": Final(),
        "expired": Final(),
    },
)


class Ticket(StateMachineMixin, models.Model):
    state = StateField(ticket_machine)
    note = models.CharField(max_length=100, blank=True)
    parent = models.ForeignKey("self", models.SET_NULL, null=True)


class Sighting(models.Model):
    """A call that a worker began."""

    errand = models.IntegerField()
    what = models.CharField(max_length=100)
    key = models.CharField(max_length=100)
    worker = models.CharField(max_length=100)
    detail = models.TextField()


@dataclass
class Invoice:
    amount: Decimal
    due: datetime
    id: UUID


def describe(value):
    """Text that shows types too."""
    fields = vars(value) if isinstance(value, Invoice) else value
    if not isinstance(fields, dict):
        return repr(value)
    return ", ".join(f"{name}={type(v).__name__}({v})" for name, v in sorted(fields.items()))


def note(call, what="call", detail=""):
    worker = (current_task and current_task.request.hostname) or ""
    Sighting.objects.create(
        errand=call.instance.pk, what=what, key=call.key, worker=worker, detail=describe(detail)
    )


def succeed(call):
    note(call)
    return f"attempt {call.attempt}"


def hold_first_attempt(call):
    note(call)
    while call.attempt == 1 and Errand.objects.filter(pk=call.instance.pk, held=True).exists():
        time.sleep(0.05)
    note(call, "return", call.cancelled())
    return f"attempt {call.attempt}"


def kill_worker(call):
    note(call)
    os.kill(os.getpid(), signal.SIGKILL)


def lose_connection(call):
    note(call)
    connection.connection.close()


def echo_on_retry(call):
    note(call, detail=call.payload)
    if call.attempt == 1:
        raise ConnectionError
    return vars(call.payload)


def dawdle(call):
    note(call)
    time.sleep(2.5)


def refund(call):
    note(call, "refund", call.result)


def keep_payload(step):
    step.instance.result = describe(step.payload)


def raise_while_held(step):
    if step.instance.held:
        raise ZeroDivisionError


def working(fn, *, do=keep_payload, **options):
    retry = Retry(attempts=2, backoff=Constant(0.05))
    done, failed = To("done", do=do), To("failed", do=keep_payload)
    invoke = Invoke(fn, retry, on_done=done, on_error=failed, compensate=refund, **options)
    return State(on={"cancel": "cancelled"}, invoke=invoke, entry=keep_payload)


# Each event starts the invocation of the same name.
ERRANDS = {
    "succeed": working(succeed),
    "hold": working(hold_first_attempt),
    "hold_past_lease": working(hold_first_attempt, timeout=3),
    "kill_worker": working(kill_worker, timeout=1),
    "lose_connection": working(lose_connection),
    "raise_on_done": working(succeed, do=raise_while_held),
    "echo": working(echo_on_retry),
    "dawdle": working(dawdle),
    "named_queue": working(succeed, queue=OTHER_QUEUE),
    "routed": working(succeed, middleware=[Route(lambda call: call.payload)]),
}

errand_machine = Machine(
    "errand",
    initial="idle",
    events={"echo": Event(payload=Invoice)},
    states={
        "idle": State(on={name: name for name in ERRANDS}),
        **ERRANDS,
        "done": Final(),
        "failed": Final(),
        "cancelled": Final(),
    },
)


class Errand(StateMachineMixin, models.Model):
    state = StateField(errand_machine)
    held = models.BooleanField(default=True)
    result = models.TextField(blank=True)

    def seen(self, what="call"):
        return list(Sighting.objects.filter(errand=self.pk, what=what).order_by("pk"))

    def release(self):
        Errand.objects.filter(pk=self.pk).update(held=False)
