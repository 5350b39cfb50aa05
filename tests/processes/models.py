import asyncio
import os
import signal
import time
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

from django.db import connection, models

from django_statekit import Event, Final, Invoke, Machine, State, To
from django_statekit.middleware import Limit, Route, ThrottleErrors
from django_statekit.models import StateField, StateMachineMixin
from django_statekit.retry import Constant, Retry
from faults import ledger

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
    worker = os.environ.get("WORKER_NAME", "")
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


def is_held(name):
    return Path(os.environ["FAULTS_LEDGER"]).with_name(f"hold-{name}").exists()


def log(kind, call):
    ledger.write(kind, row=call.instance.pk, attempt=call.attempt, at=time.time(), pid=os.getpid())


def wait(call):
    """Without the database, apart from what the library does for `cancelled()`."""
    log("start", call)
    call.cancelled()
    while is_held("calls"):
        time.sleep(0.05)
    log("end", call)
    return call.instance.pk


async def wait_async(call):
    await Chore.objects.acount()
    log("start", call)
    try:
        while is_held("calls"):
            await asyncio.sleep(0.05)
    except asyncio.CancelledError:
        log("cancelled", call)
        raise
    log("end", call)
    return call.instance.pk


def hang_once(call):
    log("start", call)
    if call.attempt == 1:
        time.sleep(3600)


async def block_once(call):
    hang_once(call)


def nap(call):
    log("start", call)
    time.sleep(0.05)
    log("end", call)


def crash(call):
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


def misbehave(step):
    if step.instance.vice == "kill":
        ledger.write("death")
        os.kill(os.getpid(), signal.SIGKILL)
    while step.instance.vice == "hang" and is_held("steps"):
        time.sleep(0.05)


def doing(fn, **options):
    invoke = Invoke(fn, **{"timeout": 600} | options, on_done="done", on_error="failed")
    return State(invoke=invoke, on={"cancel": "cancelled"})


def undo(call):
    log("undo", call)


PAIR = Limit("pair", concurrency=2, key=lambda call: call.instance.vice)
CHORES = {
    "sync": doing(wait, middleware=[ThrottleErrors()]),
    "async": doing(wait_async, compensate=undo),
    "wrapped": doing(wait_async, middleware=[ThrottleErrors()]),
    "hang": doing(hang_once, timeout=0.5),
    "block": doing(block_once, timeout=0.5),
    "limited": doing(nap, middleware=[PAIR]),
    "limited_wait": doing(wait, middleware=[PAIR]),
    "crash": doing(crash),
    "elsewhere": doing(nap, queue=OTHER_QUEUE),
    "timer": State(after={delay: To("done", do=misbehave)}, on={"cancel": "cancelled"}),
}
chore_machine = Machine(
    "chore",
    initial="idle",
    states={
        "idle": State(on={name: name for name in CHORES}),
        **CHORES,
        "done": Final(),
        "failed": Final(),
        "cancelled": Final(),
    },
)


class Chore(StateMachineMixin, models.Model):
    """Its calls write to a file, and wait for as long as another file exists."""

    state = StateField(chore_machine)
    vice = models.CharField(max_length=10, blank=True)
