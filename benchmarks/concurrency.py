"""Many calls at once in one process, on PostgreSQL, through Celery and through `statekit run`.

Each backlog is stored before its worker starts. A rate leaves out the first and last fifth of the
calls, going by the times that the worker stored.
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from statistics import quantiles

from django.conf import settings
from django.db import connection
from django.db.models import F
from django.utils import timezone
from redis import Redis

from .app import fsm, queue
from .app.models import FsmOrder, Order
from .harness import analyze, empty_tables, require, scaled
from .sends import make

DRIVERS = ("Celery", "statekit run")
_QUIET = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=ERROR"]
_COMMANDS = {
    "Celery": ["celery", "-q", "-A", "benchmarks.app.fsm", "worker", "-c1", *_QUIET],
    "statekit run": ["django", "statekit", "run", "--watch", "--skip-checks"],
    "procrastinate": ["procrastinate", "--app=benchmarks.app.queue.app", "--log-level=error"],
}


@contextmanager
def worker(driver, concurrency):
    command = [sys.executable, "-m", *_COMMANDS[driver]]
    if driver == "procrastinate":
        command += ["worker", f"--concurrency={concurrency}"]
    environment = os.environ | {
        "BENCH_CONCURRENCY": str(concurrency),
        "BENCH_IS_WORKER": "1",
        "C_FORCE_ROOT": "1",
        "PYTHONWARNINGS": "ignore",
    }
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()
        redis = Redis.from_url(settings.CELERY_BROKER_URL)
        redis.delete(f"{settings.RUN}:celery")


def column(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return [value for (value,) in cursor.fetchall()]


def wait_while(process, is_busy):
    """Returns the most connections that the worker had."""
    most, give_up = 0, time.monotonic() + 300
    while is_busy():
        require(process.poll() is None and time.monotonic() < give_up, "Calls are stuck.")
        others = "datname = current_database() AND backend_type = 'client backend'"
        most = max(most, *column(f"SELECT COUNT(*) - 1 FROM pg_stat_activity WHERE {others}"))
        time.sleep(0.2)
    return most


def rate(times):
    times, cut = sorted(times), len(times) // 5
    return (len(times) - 1 - 2 * cut) / (times[-1 - cut] - times[cut]).total_seconds()


def store_calls(event, calls):
    empty_tables()
    make(Order, calls)
    Order.objects.all().send(event)
    analyze()


def ours(driver, event, calls, concurrency):
    store_calls(event, calls)
    with worker(driver, concurrency) as process:
        connections = wait_while(process, Order.objects.exclude(state="done").exists)
    return rate(Order.objects.values_list("updated_at", flat=True)), connections


@cache
def install_procrastinate():
    with queue.app.open():
        queue.app.schema_manager.apply_schema()


def procrastinate(task, calls, concurrency):
    install_procrastinate()
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE procrastinate_jobs CASCADE")
    with queue.app.open():
        queue.app.tasks[task].batch_defer(*[{}] * calls)
    analyze()
    left = "SELECT 1 FROM procrastinate_jobs WHERE status <> 'succeeded' LIMIT 1"
    with worker("procrastinate", concurrency) as process:
        connections = wait_while(process, lambda: column(left))
    return rate(column("SELECT at FROM procrastinate_events WHERE type = 'succeeded'")), connections


def celery_tasks(calls):
    empty_tables()
    for order in FsmOrder.objects.bulk_create(FsmOrder(state="working") for _ in range(calls)):
        fsm.work.delay(order.pk)
    with worker("Celery", 1) as process:
        connections = wait_while(process, FsmOrder.objects.filter(state="working").exists)
    return rate(FsmOrder.objects.values_list("updated_at", flat=True)), connections


def show(work, who, concurrency, figures):
    per_second, connections = figures
    line = f"{work:20} {who:22} concurrency {concurrency:5,} {per_second:7,.0f} a second"
    print(f"{line} {connections:3} connections", flush=True)


def compare(work, event, calls, own_settings, peer_settings):
    for concurrency in own_settings:
        for driver in DRIVERS:
            show(work, driver, concurrency, ours(driver, event, calls(concurrency), concurrency))
    for concurrency in peer_settings:
        figures = procrastinate(event, min(calls(concurrency), scaled(4000)), concurrency)
        show(work, "procrastinate", concurrency, figures)


def async_calls():
    compare("200 ms async calls", "await", lambda _: scaled(2500), [100], [100])


def many_async_calls():
    compare("200 ms async calls", "await", lambda _: scaled(14_000), [2000], [300, 2000])


def sync_calls():
    compare("200 ms sync calls", "sleep", lambda _: scaled(750), [50], [50])


def no_op_calls():
    def calls(concurrency):
        return scaled(600 if concurrency == 1 else 3000)

    compare("No-op calls", "work", calls, [1, 100], [1, 100])
    show("No-op calls", "fsm and a Celery task", 1, celery_tasks(calls(1)))


def lateness_when_full():
    """procrastinate has no timers of its own, so its figure is for scheduled jobs."""
    timers, slots = scaled(150), 10

    def dues():
        first = timezone.now() + timedelta(seconds=1)
        return [first + timedelta(seconds=n / 50) for n in range(timers)]

    def show_lateness(who, late):
        require(len(late) == timers, "Timers were lost.")
        worst = quantiles([each.total_seconds() * 1000 for each in late], n=100)[98]
        print(f"Timers while every slot is busy, {who:14} 99th percentile {worst:6,.0f} ms late")

    for driver in DRIVERS:
        store_calls("dawdle", 2 * slots)
        with worker(driver, slots) as process:
            running = "SELECT 1 FROM django_statekit_job WHERE status = 'running'"
            wait_while(process, lambda: not column(running))  # noqa: B023
            for due in dues():
                Order.objects.create(due_at=due).send("wait")
            wait_while(process, Order.objects.filter(state="waiting").exists)
        fired = Order.objects.filter(state="expired")
        show_lateness(driver, list(fired.values_list(F("updated_at") - F("due_at"), flat=True)))

    install_procrastinate()
    with queue.app.open(), worker("procrastinate", slots) as process:
        queue.dawdle.batch_defer(*[{}] * 2 * slots)
        jobs = "SELECT 1 FROM procrastinate_jobs WHERE status"
        wait_while(process, lambda: not column(f"{jobs} = 'doing'"))
        for due in dues():
            queue.work.configure(schedule_at=due, priority=1).defer()
        wait_while(process, lambda: column(f"{jobs} <> 'succeeded' AND task_name = 'work'"))
    late = column(
        "SELECT at - scheduled_at FROM procrastinate_events JOIN procrastinate_jobs AS job "
        "ON job.id = job_id WHERE type = 'succeeded' AND task_name = 'work'"
    )
    show_lateness("procrastinate", late)


def peak_memory(pid):
    """In MiB, of the process or of its largest child."""
    status = Path(f"/proc/{pid}/status").read_text()
    own = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return max(map(peak_memory, children), default=own)


def backlog_memory():
    """Each worker runs 1,000 no-op calls of its backlog."""
    some = scaled(1000)

    def measure(who, due, count_done):
        before = count_done()
        with worker(who, 100) as process:
            wait_while(process, lambda: count_done() < before + some)
            print(f"{due:7,} calls due, {who:14} {peak_memory(process.pid):5.0f} MiB", flush=True)

    def succeeded():
        return column("SELECT COUNT(*) FROM procrastinate_jobs WHERE status = 'succeeded'")[0]

    install_procrastinate()
    for due in (scaled(8000), scaled(100_000)):
        store_calls("work", due)
        for driver in DRIVERS:
            measure(driver, due, Order.objects.filter(state="done").count)
        with connection.cursor() as cursor:
            cursor.execute("TRUNCATE procrastinate_jobs CASCADE")
            cursor.execute(
                "INSERT INTO procrastinate_jobs (queue_name, task_name) "
                "SELECT 'default', 'work' FROM generate_series(1, %s)",
                [due],
            )
        analyze()
        measure("procrastinate", due, succeeded)
