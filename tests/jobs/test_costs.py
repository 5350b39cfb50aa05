"""Costs are linear and shares are fair."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_statekit import Invoke, Machine, State, To
from django_statekit.jobs import inline_worker, limits, run_steps
from django_statekit.jobs.claims import Claimer
from django_statekit.jobs.due import DueJobs
from django_statekit.middleware import Limit, Route
from django_statekit.models import Job, discard_job
from tests.app.models import Thing
from tests.processes.models import Ticket

pytestmark = pytest.mark.django_db


@contextmanager
def planned_as_if_large():
    """Otherwise PostgreSQL's plan depends on when autovacuum last saw the table, often empty."""
    if connection.vendor != "postgresql":
        yield
        return
    connection.cursor().execute("ANALYZE django_statekit_job")
    connection.cursor().execute("SET enable_seqscan = off")
    yield
    connection.cursor().execute("RESET enable_seqscan")


@contextmanager
def rows_read():
    """A list that gets the number of job rows that were read. SQLite counts its own steps."""

    def total():
        with connection.cursor() as cursor:
            if connection.vendor == "postgresql":
                cursor.execute(
                    "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables "
                    "WHERE relname = 'django_statekit_job'"
                )
                return cursor.fetchone()[0]
            cursor.execute("SHOW SESSION STATUS LIKE 'Handler_read%'")
            return sum(int(count) for _, count in cursor.fetchall())

    found = []
    if connection.vendor == "sqlite":
        connection.connection.set_progress_handler(lambda: found.append(1), 30)
        yield found
        connection.connection.set_progress_handler(None, 0)
    else:
        with planned_as_if_large():
            before = total()
            yield found
            found.append(total() - before)


@pytest.fixture
def speaker(mount):
    say = To(do=lambda step: [step.emit("said", word) for word in step.payload])
    mount(machine := Machine("m", initial="a", states={"a": State(on={"say": say})}))
    return machine


@pytest.mark.parametrize("is_held_first", [False, True])
def test_draining_one_rows_outputs_is_linear(speaker, clock, is_held_first):
    heard, count = [], 300
    speaker.on_output("said")(lambda call: 1 / call.payload and heard.append(call.payload))
    Thing.objects.create().send("say", list(range(not is_held_first, count + 1)))
    if is_held_first:
        clock.advance(30)
        discard_job(Job.objects.get(status="failed"))

    with rows_read() as read:
        clock.advance(0)

    assert heard == list(range(1, count + 1))
    assert sum(read) < 40 * count


def test_outputs_behind_a_failed_one_cost_next_to_nothing(speaker, clock):
    speaker.on_output("said")(lambda call: 1 / 0)
    Thing.objects.create().send("say", list(range(500)))
    clock.advance(30)

    with CaptureQueriesContext(connection) as queries:
        for _ in range(10):
            clock.advance(60)
            inline_worker.run_due("default")

    assert Job.objects.filter(status="waiting").count() == 499
    assert len(queries) < 200


def test_discarding_a_waiting_output_lets_none_overtake(speaker, clock):
    heard = []
    speaker.on_output("said")(lambda call: heard.append(1 / call.payload))
    Thing.objects.create().send("say", [0, 1, 2])
    clock.advance(30)
    discard_job(Job.objects.filter(status="waiting").earliest("position"))
    clock.advance(timedelta(days=1))
    assert heard == []


def test_one_queue_does_not_read_anothers_backlog(mount, clock):
    route = Route(lambda call: "small" if call.instance.count else "big")
    invoke = Invoke(lambda call: None, name="work", middleware=[route], on_done="done")
    mount(Machine("m", initial="a", states={"a": State(invoke=invoke), "done": State()}))
    Thing.objects.bulk_create(Thing() for _ in range(2000))
    Thing.objects.create(count=1)

    with rows_read() as read:
        (jobs := DueJobs("default", "calls")).look(["small"])
        (share,) = jobs.shares
        claimed = Claimer("default").claim(share, jobs.now(), 100)

    assert [claim.call.instance.count for claim in claimed.calls] == [1]
    assert sum(read) < 500


def test_the_line_for_a_limit_is_not_read_by_a_look(mount, clock):
    limit = Limit("gateway", rate=(1, 10))
    invoke = Invoke(lambda call: None, name="work", middleware=[limit], on_done="done")
    mount(Machine("m", initial="a", states={"a": State(invoke=invoke), "done": State()}))
    Thing.objects.bulk_create(Thing() for _ in range(2000))
    clock.advance(0)
    clock.advance(9)

    with rows_read() as read:
        limits.release_due("default", later := clock.now() + timedelta(seconds=1))
        (jobs := DueJobs("default", "calls")).look()

    assert (Job.objects.filter(status="limited").count(), jobs.upcoming) == (1999, later)
    assert sum(read) < 500


def test_one_models_timer_does_not_wait_for_anothers_backlog(mount, lag, monkeypatch):
    monkeypatch.setattr(run_steps, "CHUNK", 10)
    mount(Machine("m", initial="a", states={"a": State(after={1: "b"}), "b": State()}))
    Thing.objects.bulk_create(Thing() for _ in range(100))
    Ticket.objects.create().send("wait", 2)
    lag(timedelta(seconds=5))
    order, run = [], inline_worker.run_steps

    def note(db, steps):
        order.extend(step.machine for step in steps)
        return run(db, steps)

    monkeypatch.setattr(inline_worker, "run_steps", note)
    inline_worker.run_due("default")

    assert (len(order), order.index("processes.ticket.state")) == (101, 10)
