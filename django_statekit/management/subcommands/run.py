"""Run the jobs that are due, with no broker."""

import signal
import threading
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import current_app
from django.db import connections

from django_statekit.conf import options as settings
from django_statekit.db import clock
from django_statekit.jobs import command_worker
from django_statekit.jobs.databases import candidate_databases
from django_statekit.jobs.inline_worker import run_due
from django_statekit.jobs.sweeps import housekeeping
from django_statekit.jobs.worker_loops import Duty

from . import Console
from .arguments import add_database, on_databases


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="Keep running jobs as they fall due.")
    parser.add_argument(
        "--concurrency",
        metavar="N",
        type=_count,
        help='How many calls may run at once. Default: STATEKIT["CONCURRENCY"], or 1.',
    )
    parser.add_argument(
        "--queue",
        metavar="NAME",
        action="append",
        help="Run only this queue. Repeat it for several. Timers, and calls with no queue, are "
        'in STATEKIT["QUEUE"] or else in Celery\'s default queue. Default: all.',
    )
    add_database(parser)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise ArgumentTypeError(f'"{text}" is not a whole number from 1 up.')
    return int(text)


def handle(console: Console, database: str | None, watch: bool, **options: Any) -> None:
    duty = _duty(options["queue"])
    concurrency = options["concurrency"] or settings().CONCURRENCY or 1

    def run_once(db: str) -> None:
        if duty.steps:
            housekeeping(db, clock.read(db))  # first, since fitting rows may make jobs due
        if _is_hidden_from_threads(db):
            count = run_due(db, duty.steps, duty.queues)
        else:
            count = command_worker.run_until_quiet(db, duty, concurrency, stop.is_set)
        console.say(f'Jobs run on "{db}": {count:,}.')

    with _stopped_by_signals() as stop:
        if not watch:
            on_databases(database, run_once)
            return
        databases = [database] if database else candidate_databases()
        console.say(f"Watching for due jobs on: {', '.join(databases)}. Ctrl-C stops.")
        console.stdout.flush()
        command_worker.watch(dict.fromkeys(databases, duty), concurrency, stop.is_set)
    console.say("Stopped.")


def _duty(queues: list[str] | None) -> Duty:
    if queues is None:
        return Duty(True, None)
    default = {"", settings().QUEUE or current_app.conf.task_default_queue}
    has_default = not default.isdisjoint(queues)
    return Duty(has_default, {*queues, *default} if has_default else set(queues))


def _is_hidden_from_threads(db: str) -> bool:
    """As a test's rows and clock are."""
    connection: Any = connections[db]
    is_in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
    return bool(connection.in_atomic_block or is_in_memory or clock.virtual)


@contextmanager
def _stopped_by_signals() -> Iterator[threading.Event]:
    """The first signal lets the work in hand finish. A second has its usual effect."""
    stop = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}

    def finish(*args: object) -> None:
        stop.set()
        for number, handler in usual.items():
            signal.signal(number, handler)

    for number in usual:
        signal.signal(number, finish)
    try:
        yield stop
    finally:
        finish()
