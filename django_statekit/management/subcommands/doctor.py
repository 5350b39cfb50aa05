"""Report stuck jobs and rows, and exit with status 1 if there are any."""

from argparse import ArgumentParser
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django.core.management.base import CommandError

from django_statekit.conf import options as settings
from django_statekit.maintenance.doctor import (
    RowScan,
    job_problems,
    limit_notes,
    schedule_problems,
    sweep_problems,
)
from django_statekit.maintenance.rewriting import StoredMachine, has_table
from django_statekit.maintenance.stranded import Diagnosis, stranded_jobs, stranded_rows
from django_statekit.maintenance.unserved import unserved_machine, unserved_schemas
from django_statekit.rows.bound_machine import all_machines

from . import Console
from .arguments import add_database, duration, on_databases


def add_arguments(parser: ArgumentParser) -> None:
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--fix", action="store_true", help="Start rows and restore their timers.")
    depth.add_argument(
        "--jobs-only", action="store_true", help="Read only stuck jobs, which is quick."
    )
    parser.add_argument(
        "--overdue",
        metavar="SECONDS",
        type=duration("seconds"),
        help="How late a job or the sweep may be. Default: the longer of a minute and 3 sweeps.",
    )
    add_database(parser)


def handle(console: Console, overdue: timedelta | float | None, **options: Any) -> None:
    overdue = max(60, 3 * settings().SWEEP_INTERVAL) if overdue is None else overdue
    grace = overdue if isinstance(overdue, timedelta) else timedelta(seconds=overdue)
    found = 0

    def report(where: str, problems: Iterable[Diagnosis]) -> None:
        nonlocal found
        for problem in problems:
            found += 1
            console.stdout.write(f"{where}: {problem.message}\n    {problem.hint}")

    def progress(scan: RowScan) -> None:
        console.progress(f'{scan.bound.label} on "{scan.db}": {scan.seen:,} rows so far')

    def check_database(db: str) -> None:
        report(db, unserved_schemas(db))
        report(db, sweep_problems(db, grace))
        # Before the fix, which may bring back timers that are long overdue.
        report(db, job_problems(db, grace))
        for note in limit_notes(db):
            console.say(f"{db}: {note}")
        if options["jobs_only"]:
            return
        report(db, stranded_jobs(db))
        for bound in all_machines():
            if has_table(db, bound.model):
                report(db, stranded_rows(bound, StoredMachine(db, bound.field).count_by_value()))
                scan = RowScan(db, bound, options["fix"])
                report(db, scan.run(progress))
                if scan.fixed:
                    console.say(f"{db}: rows of {bound.label} fixed: {scan.fixed:,}.")

    for bound in all_machines():
        report("settings", unserved_machine(bound))
    on_databases(options["database"], check_database)
    report("beat", schedule_problems())
    if found:
        raise CommandError(f"Problems found: {found}.")
    console.say("No problems found.")
