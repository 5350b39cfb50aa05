"""Many calls at once, and workers that keep going, in each of Celery's pools and `statekit run`."""

import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, transaction

from django_statekit.models import Job
from faults import ledger
from faults.processes import Process, Worker, wait_until

from .cluster import APP, Cluster, committed, losing_messages
from .models import OTHER_QUEUE, QUEUE, Chore
from .rows import is_in, state_of

pytestmark = committed


class Site:
    def __init__(self, cluster):
        self.cluster, self.folder, self.count = cluster, cluster.folder, 0
        (self.folder / "ledger").touch()

    def env(self, lease="", pool=False, **options):
        return self.cluster.env(STATEKIT=self.cluster.statekit | options) | {
            "FAULTS_LEDGER": str(self.folder / "ledger"),
            "STATEKIT_TEST_LEASE": str(lease),
            "STATEKIT_TEST_POOL": "1" * (pool and connection.vendor == "postgresql"),
        }

    def command(self, *arguments, **options):
        self.count += 1
        command = [sys.executable, "-m", "django", "statekit", "run", "--skip-checks", *arguments]
        return Process(command, self.folder / f"{self.count}.log", self.env(**options))

    def start(self, kind, *arguments, **options):
        if kind == "command":
            return self.cluster.enter_context(self.command("--watch", *arguments, **options))
        self.count += 1
        log, arguments = self.folder / f"{self.count}.log", ("-c", 1, "-Q", QUEUE, *arguments)
        worker = Worker(APP, f"w{self.count}", log, self.env(**options), *arguments, pool=kind)
        return self.cluster.enter_context(worker)

    def lines(self, kind):
        return [line for line in ledger.read(self.folder / "ledger") if line["kind"] == kind]

    def wait_for(self, count, kind):
        wait_until(lambda: len(self.lines(kind)) >= count, f'{count} "{kind}" lines', 30)

    @contextmanager
    def holding(self, what):
        (path := self.folder / f"hold-{what}").touch()
        yield
        path.unlink()


@pytest.fixture
def site(tmp_path):
    with Cluster("redis", tmp_path) as cluster:
        yield Site(cluster)


def start(event, count=1, payload=None, vice=""):
    with transaction.atomic():
        rows = [Chore.objects.create(vice=vice) for _ in range(count)]
        for row in rows:
            row.send(event, payload)
    return rows


def open_connections():
    """Other than this process's own."""
    sql = {
        "postgresql": "pg_stat_activity WHERE datname = current_database()",
        "mysql": "information_schema.processlist WHERE db = DATABASE()",
    }.get(connection.vendor)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT COUNT(*) - 1 FROM {sql}" if sql else "SELECT 0")
        return cursor.fetchone()[0]


def doctor():
    with pytest.raises(CommandError):
        call_command("statekit", "doctor", "--jobs-only", stdout=(said := StringIO()))
    return said.getvalue()


@pytest.mark.parametrize("kind", ["prefork", "threads", "solo", "gevent", "command"])
def test_a_full_worker_fires_timers_cancels_and_stops_cleanly(site, kind):
    worker = site.start(kind, CONCURRENCY=30, pool=kind in ("gevent", "prefork"))
    with site.holding("calls"):
        rows = [row for event in ("async", "wrapped", "sync") for row in start(event, 10)]
        site.wait_for(30, "start")
        extra = start("sync", 3)
        wait_until(is_in("done", *start("timer", payload=0.1)), "a timer")
        assert len(site.lines("start")) == 30
        assert open_connections() <= 8

        rows[0].send("cancel"), rows[10].send("cancel")
        site.wait_for(2, "cancelled")
        site.wait_for(32, "start")

        worker.child.send_signal(signal.SIGTERM)
        time.sleep(0.5)
    assert worker.child.wait(30) == 0, worker.output()

    assert Counter(map(state_of, rows + extra)) == {"done": 30, "cancelled": 2, "sync": 1}
    assert {line["attempt"] for line in site.lines("start")} == {1}
    assert "Could not" not in worker.output()


def test_by_default_a_pool_of_threads_runs_as_many_calls_as_it_has_threads(site):
    site.start("threads", "-c", 5)
    with site.holding("calls"):
        rows = start("sync", 6)
        site.wait_for(5, "start")
        assert Job.objects.filter(status="pending").count() == 1
    wait_until(is_in("done", *rows), "the calls")


def test_by_default_calls_starve_no_timer_and_a_hung_one_keeps_no_process(site):
    site.start("prefork", "--max-tasks-per-child", 1)
    with site.holding("calls"):
        rows = start("sync", 3)
        site.wait_for(1, "start")
        wait_until(is_in("done", *start("timer", payload=0.1)), "a timer")
        assert len(site.lines("start")) == 1
    rows += start("hang") + start("block")
    wait_until(is_in("done", *rows), "the calls")
    assert [line["attempt"] for line in site.lines("start")].count(2) == 2


def test_a_live_worker_keeps_its_lease_and_a_dead_ones_slots_come_back(site):
    first = site.start("command", CONCURRENCY=5, lease=2)
    with site.holding("calls"):
        rows = start("limited_wait", 3)
        site.wait_for(2, "start")
        site.start("command", CONCURRENCY=5, lease=2)
        time.sleep(3)
        assert len(site.lines("start")) == 2

        first.kill()
        site.wait_for(4, "start")
    wait_until(is_in("done", *rows), "the calls")
    assert sorted(line["attempt"] for line in site.lines("start")) == [1, 1, 1, 2, 2]


def test_a_limit_holds_across_workers_for_each_key(site):
    site.start("prefork", "-c", 2, CONCURRENCY=10), site.start("command", CONCURRENCY=10)
    wait_until(is_in("done", *start("limited", vice="warm")), "a worker")
    call_command("statekit", "pause", "pair", verbosity=0)
    many, few = start("limited", 40, vice="many"), start("limited", 2, vice="few")
    wait_until(lambda: Job.objects.filter(status="limited").count() == 42, "the calls to wait")
    assert len(site.lines("start")) == 1

    call_command("statekit", "resume", "pair", verbosity=0)

    wait_until(is_in("done", *many, *few), "the calls")
    keys, running, most = {row.pk for row in many}, 0, 0
    for line in sorted(site.lines("start") + site.lines("end"), key=lambda line: line["at"]):
        running += (line["row"] in keys) * (1 if line["kind"] == "start" else -1)
        most = max(most, running)
    assert most == 2
    order = [line["row"] for line in site.lines("start")]
    assert max(order.index(row.pk) for row in few) < 20
    assert set(Job.objects.values_list("attempts", flat=True)) == {1}


def test_a_result_waits_for_a_job_that_is_locked(site):
    site.start("command", lease=1)
    with ExitStack() as locks:
        with site.holding("calls"):
            (row,) = start("async")
            site.wait_for(1, "start")
            locks.enter_context(transaction.atomic())
            Chore.objects.update(vice=""), Job.objects.update(queue="")
        site.wait_for(1, "end")
        time.sleep(2)

    wait_until(is_in("done", row), "the result")
    assert len(site.lines("start")) == 1


def test_a_timer_that_kills_its_process_is_found_and_set_aside(site):
    with losing_messages():
        healthy = start("timer", 20, 0)
        (culprit,) = start("timer", 1, 0, vice="kill")
        healthy += start("timer", 20, 0)
    site.start("prefork", lease=1)

    site.cluster.sweep_until(Job.objects.filter(status="failed").exists, "the culprit to fail")

    assert is_in("done", *healthy)()
    assert len(site.lines("death")) == 3
    assert "worker died 3 times" in Job.objects.get().last_error
    assert f"failed on processes.chore.state (row {culprit.pk})" in doctor()
    assert culprit.send("cancel").target == "cancelled"


def test_a_timer_that_hangs_is_found_and_set_aside(site):
    with site.holding("steps"):
        healthy = start("timer", 20, 0)
        (culprit,) = start("timer", 1, 0, vice="hang")
        healthy += start("timer", 20, 0)
        worker = site.start("command", lease=1, STEP_TIMEOUT=1)

        wait_until(Job.objects.filter(status="failed").exists, "the culprit to fail")
        wait_until(is_in("done", *healthy), "the other timers")
        assert "STEP_TIMEOUT" in Job.objects.get().last_error

    # Its threads now wake, and must store nothing.
    wait_until(is_in("done", *start("timer", payload=0.3)), "a later timer")
    assert culprit.send("cancel").source == "timer"
    assert f"processes.chore.state {culprit.pk} has failed" in worker.output()


def test_a_call_that_kills_its_process_does_not_use_up_its_neighbours_attempts(site):
    with losing_messages(), site.holding("calls"):
        neighbours, (culprit,) = start("sync", 3), start("crash")
        site.start("prefork", lease=1, CONCURRENCY=10)
        site.cluster.sweep_until(lambda: len(site.lines("start")) >= 7, "the third attempts")

    site.cluster.sweep_until(is_in("failed", culprit), "the culprit to fail")
    assert is_in("done", *neighbours)()


def test_the_command_runs_what_is_due_in_its_queues_and_ends(site):
    here, there = start("limited", 5) + start("timer", payload=0), start("elsewhere", 2)

    assert 'Jobs run on "default": 2.' in site.command("--queue", OTHER_QUEUE).run()
    assert [is_in("done", *rows)() for rows in (here, there)] == [False, True]

    there = start("elsewhere")
    site.command("--queue", "", "--concurrency", 4).run()
    assert [is_in("done", *rows)() for rows in (here, there)] == [True, False]
