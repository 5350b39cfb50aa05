"""A worker process inside the test's own, where its threads can be counted."""

import asyncio
import logging
import sys
import threading
import time

import pytest
from asgiref.sync import sync_to_async
from django.db import connection
from django.db.models import F

from django_statekit import Invoke, Machine, State, To
from django_statekit.db.interrupt import end_transaction
from django_statekit.jobs import event_loop, watchdog
from django_statekit.jobs.command_worker import run_until_quiet
from django_statekit.jobs.worker_loops import Duty
from django_statekit.models import Job
from django_statekit.retry import Retry
from faults.processes import wait_until
from tests.app.models import Thing

pytestmark = pytest.mark.django_db(
    transaction=True, available_apps=["django_statekit", "tests.app"]
)


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


def run(concurrency=1):
    run_until_quiet("default", Duty(True, None), concurrency, lambda: False)


def calling(fn, **options):
    invoke = Invoke(fn, retry=Retry(attempts=1), on_done="done", on_error="failed", **options)
    first = State(invoke=invoke, on={"cancel": "failed"})
    return Machine("m", initial="a", states={"a": first, "done": State(), "failed": State()})


@pytest.mark.parametrize("vice", ["none", "slow query", "blocks the loop"])
def test_async_calls_leave_no_thread_behind(mount, monkeypatch, vice):
    threads = set()

    def work(seconds):
        threads.add(threading.get_ident())
        time.sleep(seconds)

    async def call_out(call):
        await sync_to_async(work)(0.6 if vice == "slow query" else 0)
        work(1.2 if vice == "blocks the loop" else 0)

    monkeypatch.setattr(event_loop, "IDLE", 0.05)
    mount(calling(call_out, timeout=0.4))
    Thing.objects.create()
    run()

    assert threads
    wait_until(lambda: threads.isdisjoint(sys._current_frames()), "the threads to end", 5)


def test_an_attempt_that_was_given_up_behind_a_blocked_loop_never_starts(mount):
    started = []

    async def block(call):
        started.append(call.key)
        time.sleep(1.2)

    mount(calling(block, timeout=0.4))
    Thing.objects.create(), Thing.objects.create()
    run(concurrency=2)

    assert len(started) == 1


def test_a_call_that_is_cancelled_with_its_state_is_no_error(mount, caplog):
    async def wait(call):
        await call.instance.asend("cancel")
        await asyncio.sleep(30)

    mount(calling(wait))
    Thing.objects.create()
    run()

    assert Job.objects.values_list("status", "effect").get() == ("abandoned", "unknown")
    assert [each.message for each in caplog.records if each.levelno >= logging.WARNING] == []


def test_the_timer_that_leads_to_one_that_hangs_is_not_blamed(mount, settings, gate):
    settings.STATEKIT = {"STEP_TIMEOUT": 1}
    hang = To("c", do=lambda step: gate.wait(30))
    chart = {"a": State(after={0: "b"}), "b": State(after={0: hang}), "c": State()}
    mount(Machine("m", initial="a", states=chart))
    Thing.objects.create()

    run()
    assert not Job.objects.filter(status="failed").exists()

    Job.objects.update(due_at=Job.objects.get().ready_at)  # Its lease ends.
    run()
    assert Thing.objects.get().state == "b"
    assert Job.objects.get(status="failed").name.startswith("b|")


def test_a_step_on_its_last_try_does_not_start_beside_a_slow_one(mount, monkeypatch):
    """If it killed the process, the slow one would share the blame."""
    seen = []

    def act(step):
        seen.append("start")
        time.sleep(step.instance.count)
        seen.append("end")

    monkeypatch.setattr(watchdog, "_SLOW", 0.1)
    mount(Machine("m", initial="a", states={"a": State(after={0: To("b", do=act)}), "b": State()}))
    Thing.objects.create(count=1), Thing.objects.create()
    Job.objects.update(strikes=2)

    run()
    Job.objects.update(due_at=F("ready_at"))  # Any lease ends.
    run()

    assert seen == ["start", "end"] * 2


def test_the_watchdog_connects_before_it_frees_a_hung_job(mount, settings, monkeypatch, gate):
    """The lease is long over, so any worker that came in between would hang on it again."""
    was_connected = []

    def end(hung):
        was_connected.append(connection.connection is not None)
        end_transaction(hung)

    monkeypatch.setattr(watchdog, "end_transaction", end)
    settings.STATEKIT = {"STEP_TIMEOUT": 1}
    hang = To("b", do=lambda step: gate.wait(30))
    mount(Machine("m", initial="a", states={"a": State(after={0: hang}), "b": State()}))
    Thing.objects.create()
    run()

    assert (was_connected, Job.objects.get().status) == ([True], "failed")
