"""Run the jobs that are due, with no broker."""

import signal
import threading
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django_statekit.db import clock
from django_statekit.jobs.databases import candidate_databases
from django_statekit.jobs.polling import watch as watch_databases
from django_statekit.jobs.worker import record_heartbeat, run_due

from . import Console
from .arguments import add_database, on_databases


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="Keep running jobs as they fall due.")
    add_database(parser)


def handle(console: Console, database: str | None, watch: bool, **options: Any) -> None:
    def run_once(db: str) -> None:
        console.say(f'Jobs run on "{db}": {run_due(db):,}.')
        record_heartbeat(db, clock.read(db))

    if not watch:
        on_databases(database, run_once)
        return
    databases = [database] if database else candidate_databases()
    with _stopped_by_signals() as stop:
        console.say(f"Watching for due jobs on: {', '.join(databases)}. Ctrl-C stops.")
        console.stdout.flush()
        watch_databases(databases, stop)
    console.say("Stopped.")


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
