"""Remove old history and finished jobs. Pruning an entry forgets its idempotency key."""

from argparse import ArgumentParser
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django.core.management.base import CommandError
from django.db import router

from django_statekit.db import clock
from django_statekit.maintenance.pruning import Pruning
from django_statekit.rows.bound_machine import machines_of

from . import Console, arguments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="app.Model", nargs="?", help="Default: every model.")
    parser.add_argument(
        "--older-than", metavar="DAYS", type=arguments.duration("days"), help="Keep what is newer."
    )
    parser.add_argument("--row", metavar="KEY", help="Only this row, even if it has been deleted.")
    parser.add_argument("--dry-run", action="store_true", help="Count, and remove nothing.")
    arguments.add_field(parser)
    arguments.add_database(parser)


def handle(console: Console, older_than: timedelta | float | None, **options: Any) -> None:
    if older_than is None and options["row"] is None:
        raise CommandError("Say what to remove: --older-than DAYS, or app.Model --row KEY.")
    # call_command() passes keyword options on unparsed.
    age = timedelta(days=older_than) if isinstance(older_than, int | float) else older_than
    machines, object_id = _scope(options["model"], options["field"], options["row"])
    dry_run = options["dry_run"]

    def total(db: str, what: str, counts: Iterable[int]) -> int:
        removed = 0
        for count in counts:
            removed += count
            console.progress(f'{what} on "{db}": {removed:,} so far')
        return removed

    def prune(db: str) -> None:
        before = None if age is None else clock.read(db) - age
        pruning = Pruning(db, before, machines, object_id, dry_run)
        entries = total(db, "History entries", pruning.entries())
        jobs = total(db, "Finished jobs", pruning.jobs())
        verb = "Would remove" if dry_run else "Removed"
        console.say(f'{verb} from "{db}": history entries {entries:,}, finished jobs {jobs:,}.')
        if entries:
            console.say("Pruning an entry forgets its idempotency key: a repeat counts as new.")

    arguments.on_databases(options["database"] or _row_database(options["model"], object_id), prune)


def _scope(
    label: str | None, field: str | None, row: str | None
) -> tuple[set[str] | None, str | None]:
    if label is None:
        if field is not None or row is not None:
            raise CommandError("--row and --field need a model: prune app.Model --row KEY.")
        return None, None
    model = arguments.find_model(label)
    machines = [arguments.find_machine(model, field)] if field else machines_of(model)
    object_id = None if row is None else str(arguments.parse_key(model, row))
    return {bound.label for bound in machines}, object_id


def _row_database(label: str, object_id: str | None) -> str | None:
    """`--row` uses one database, since the same key on another is a different row."""
    return None if object_id is None else router.db_for_write(arguments.find_model(label))
