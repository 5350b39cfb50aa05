"""A random story has the same calls, states and failures on a row as in an executor."""

import random
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from zoneinfo import ZoneInfo

import pytest

from django_statekit import EventRefused, Executor, Invoke, Machine, State, To, VirtualClock
from django_statekit.middleware import FailOn, ThrottleErrors
from django_statekit.models import discard_job, retry_job
from django_statekit.retry import Constant, Permanent, Retry, RetryAfter
from django_statekit.testing import virtual_time
from tests.app.models import Thing
from tests.helpers import fresh

START = datetime(2030, 1, 1, tzinfo=UTC)
TIMEOUT = 30


class Killed(BaseException):
    pass


ERRORS = [ConnectionError, Permanent, KeyError, lambda: RetryAfter(7), Killed]


class Story:
    """Each piece of luck depends on the seed and on what is asking, never on the driver."""

    def __init__(self, seed):
        self.seed, self.log = seed, []

    def luck(self, *asking):
        return random.Random(repr((self.seed, *asking)))

    def function(self, name):
        def call_outside(call):
            seconds = (self.clock.now() - START).total_seconds()
            asked = (name, call.payload, call.attempt, seconds)
            self.log.append((*asked, call.event, repr(call.result), call.cancelled()))
            luck = self.luck(*asked)
            if name == "charge" and luck.random() < 0.2:
                self.send("cancel")
            if luck.random() < 0.2:
                self.clock.advance(TIMEOUT + 11)
            if luck.random() < 0.6:
                raise luck.choice(ERRORS)()
            return call.attempt

        return call_outside

    def action(self, name):
        def act(step):
            # By the time and not by a count: a batch of rows may run an action again.
            visit, seconds = step.context["visit"], (step.now - START).total_seconds()
            is_broken_for_long = self.luck(name, visit).random() < 0.2 and seconds < 2500
            if is_broken_for_long or self.luck(name, seconds).random() < 0.3:
                raise ZeroDivisionError
            step.context["heard"].append([name, step.payload, seconds])
            step.emit(f"news.{name}", visit)

        return act

    def machine(self):
        def visit(step):
            step.context["visit"] = step.payload

        luck = self.luck("chart")
        retry = Retry(attempts=luck.randint(1, 3), backoff=Constant(10))
        charge = Invoke(
            self.function("charge"),
            retry,
            TIMEOUT,
            on_done=To("idle", do=self.action("done")),
            on_error=luck.choice([(), To("idle", do=self.action("error"))]),
            compensate=self.function("refund"),
            middleware=[FailOn(KeyError), *luck.choice([[], [ThrottleErrors(2, 13)]])],
        )
        deadline = {luck.choice([45.5, 900.5]): To("idle", do=self.action("timer"))}
        states = {
            "idle": State(on={"pay": To("charging", do=visit)}),
            "charging": State(invoke=charge, after=deadline, on={"cancel": "idle"}),
        }
        machine = Machine("m", initial="idle", context={"visit": 0, "heard": []}, states=states)
        machine.on_output("news.*", retry=retry, timeout=TIMEOUT)(self.function("listen"))
        return machine

    def send(self, event, payload=None):
        with suppress(EventRefused):
            self.target.send(event, payload)

    def wait(self, seconds):
        end = self.clock.now() + timedelta(seconds=seconds)
        while True:
            with suppress(Killed):
                return self.clock.advance(max(end - self.clock.now(), timedelta(0)))

    def play(self):
        luck, seen = self.luck("story"), []
        for number in range(14):
            match luck.choice(["pay", "pay", "pay", "cancel", "retry", "discard"]):
                case "retry":
                    self.retry_failed()
                case "discard":
                    self.discard_failed()
                case event:
                    self.send(event, number)
            self.wait(luck.choice([0, 5, 35, 100, 600]))
            snapshot = self.snapshot()
            seen.append((snapshot.value, snapshot.context, sorted(snapshot.invocations)))
        # Calls that are due at the same moment may start in either order.
        return seen, sorted(self.log)


class InExecutor(Story):
    def play(self):
        self.clock = VirtualClock(START)
        self.target = Executor(self.machine(), clock=self.clock)
        self.retry_failed = self.target.retry_failed
        self.discard_failed = self.target.discard_failed
        return super().play()

    def snapshot(self):
        return self.target.snapshot


class OnRow(Story):
    def play(self):
        with virtual_time(START) as self.clock:
            self.target = Thing.objects.create()
            return super().play()

    def snapshot(self):
        return fresh(self.target).state_machine.snapshot

    def failed(self):
        return list(self.target.state_machine.jobs().filter(status="failed"))

    def retry_failed(self):
        for job in self.failed():
            retry_job(job)

    def discard_failed(self):
        for job in self.failed():
            discard_job(job)


@pytest.mark.parametrize("seed", range(25))
def test_a_row_and_an_executor_tell_the_same_story(seed, mount):
    on_row = OnRow(seed)
    mount(on_row.machine())
    (row_states, row_calls), (states, calls) = on_row.play(), InExecutor(seed).play()
    assert calls
    assert calls == row_calls
    assert states == row_states


def test_a_later_step_sees_the_context_as_stored_on_both_drivers(mount, db):
    seen = []

    def keep(step):
        noon = datetime(2030, 3, 30, 12, tzinfo=ZoneInfo("Europe/Berlin"))
        step.context["kept"] = [(1, 2), HTTPStatus.OK, noon]

    look = To(do=lambda step: seen.append(repr(step.context["kept"])))
    states = {"a": State(entry=keep, on={"keep": To(do=keep), "look": look})}
    mount(machine := Machine("m", initial="a", states=states))
    for driver in (Executor(machine), Thing.objects.create()):
        for event in ("look", "keep", "look"):
            driver.send(event)
    assert seen == [repr([[1, 2], 200, datetime.fromisoformat("2030-03-30T12:00+01:00")])] * 4
