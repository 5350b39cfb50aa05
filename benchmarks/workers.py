"""Timers and invocations, on a real Celery worker with two processes and Redis."""

import logging
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from statistics import median, quantiles

from django.conf import settings
from django.db import connection
from django.db.models import F
from django.utils import timezone

from django_statekit.models import Entry

from . import concurrency
from .app import fsm
from .app.models import FsmOrder, Order
from .harness import analyze, empty_tables, interleave, report, require, scaled, timed
from .sends import make


@contextmanager
def worker(slots=1):
    command = [sys.executable, "-m", "celery", "-q", "-A", "benchmarks.app.fsm", "worker", "-c2"]
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=ERROR"]
    environment = os.environ | {
        "BENCH_CONCURRENCY": str(slots),
        "BENCH_IS_WORKER": "1",
        "C_FORCE_ROOT": "1",
        "PYTHONWARNINGS": "ignore",
    }
    process = subprocess.Popen([*command, *quiet], env=environment, stdout=subprocess.DEVNULL)
    try:
        [row] = make(Order, 1)
        row.send("work")
        wait_until_none(Order, "working")
        yield
    finally:
        process.terminate()
        process.wait()


def wait_until_none(model, state):
    give_up = time.monotonic() + 600
    while model.objects.filter(state=state).exists():
        require(time.monotonic() < give_up, f"Rows are stuck in {state}.")
        time.sleep(0.05)


def timers():
    rows = scaled(20_000)

    def drain(model, due):
        analyze()
        require(timezone.now() < due, "The timers fell due while they were being set.")
        time.sleep((due - timezone.now()).total_seconds())
        seconds = timed(wait_until_none, model, "waiting")
        require(model.objects.filter(state="expired").count() == rows, "Timers were lost.")
        return seconds

    def ours():
        empty_tables()
        make(Order, rows)
        due = timezone.now() + timedelta(seconds=3 + rows / 2000)
        Order.objects.update(due_at=due)
        Order.objects.all().send("wait")
        return drain(Order, due)

    def theirs():
        empty_tables()
        orders = FsmOrder.objects.bulk_create(FsmOrder(state="waiting") for _ in range(rows))
        due = timezone.now() + timedelta(seconds=3 + rows / 700)
        for order in orders:
            fsm.expire.apply_async([order.pk], eta=due)
        return drain(FsmOrder, due)

    with worker():
        times = interleave({"ours": ours, "fsm": theirs}, 3)
    report(f"{rows:,} timers due at once", times["ours"], "fsm, an ETA each", times["fsm"], "s ")


def lateness():
    empty_tables()
    rows, seeded = scaled(500), random.Random(1)
    with worker():
        for _ in range(rows):
            due = timezone.now() + timedelta(seconds=seeded.uniform(3, 3 + rows / 25))
            Order.objects.create(due_at=due).send("wait")
        wait_until_none(Order, "waiting")
    # updated_at is stamped just before the step is written, and created_at when it was locked.
    fired = Order.objects.filter(state="expired")
    late = [
        d.total_seconds() * 1000
        for d in fired.values_list(F("updated_at") - F("due_at"), flat=True)
    ]
    entries = dict(Entry.objects.filter(target="expired").values_list("object_id", "created_at"))
    early = sum(entries[str(row.pk)] < row.due_at for row in fired)
    worst = quantiles(late, n=100)[98]
    print(
        f"Lateness of {len(late)} timers: median {median(late):.0f} ms, 99th percentile "
        f"{worst:.0f} ms, {early} early",
        flush=True,
    )


def fsm_start(order):
    fsm.send(order.pk, "work", then=partial(fsm.work.delay, order.pk))


def latency():
    def sample(model, start, rows, gap):
        empty_tables()
        started = {}
        for order in make(model, rows):
            started[order.pk] = timezone.now()
            start(order)
            time.sleep(gap)
        wait_until_none(model, "working")
        done = model.objects.filter(state="done").values_list("pk", "updated_at")
        return median((at - started[pk]).total_seconds() for pk, at in done) * 1000

    def ours(*pace):
        return sample(Order, lambda order: order.send("work"), *pace)

    burst = (scaled(500), 0)
    for slots, load, *pace in [
        (1, "one every 20 ms", scaled(100), 0.02),
        (1, "a burst of 500", *burst),
        (100, "that burst at concurrency 100", *burst),
    ]:
        with worker(slots):
            theirs = partial(sample, FsmOrder, fsm_start, *pace)
            times = interleave({"ours": partial(ours, *pace), "fsm": theirs}, 3)
        report(f"Latency of a call, {load}", times["ours"], "fsm and a task", times["fsm"])
    with concurrency.worker("statekit run", 100):
        ours(1, 0)
        watched = interleave({"ours": partial(ours, *burst)}, 3)["ours"]
    report("The same through statekit run", watched, "fsm and a task", times["fsm"])


def invocations():
    rows = scaled(2000)

    def sample(model, start):
        empty_tables()
        orders = make(model, rows)

        def run():
            for order in orders:
                start(order)
            wait_until_none(model, "working")

        seconds = timed(run)
        require(model.objects.filter(state="done").count() == rows, "Calls were lost.")
        return seconds / rows * 1000

    with worker(), dbos_starter() as dbos_start:
        samplers = {
            "ours": partial(sample, Order, lambda order: order.send("work")),
            "fsm": partial(sample, FsmOrder, fsm_start),
            "dbos": partial(sample, FsmOrder, dbos_start),
        }
        times = interleave(samplers, 7)
    work = f"{rows:,} no-op invocations, start to on_done, each"
    report(work, times["ours"], "fsm and a task", times["fsm"])
    report(work, times["ours"], "fsm and DBOS", times["dbos"])


@contextmanager
def dbos_starter():
    """DBOS runs its workflows on threads of the process that starts them."""
    from dbos import DBOS

    server = settings.URLS["postgresql"].replace("postgres://", "postgresql://").rpartition("/")[0]
    url = f"{server}/{connection.settings_dict['NAME']}"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    logging.getLogger("dbos").setLevel(logging.ERROR)

    @DBOS.step()
    def finish(pk):
        fsm.send(pk, "finish")

    @DBOS.workflow()
    def work(pk):
        finish(pk)

    DBOS.launch()
    try:
        yield lambda order: fsm.send(
            order.pk, "work", then=partial(DBOS.start_workflow, work, order.pk)
        )
    finally:
        DBOS.destroy()
