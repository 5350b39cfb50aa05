"""Hold every call under a limit, until it is resumed. Attempts that are running carry on."""

from argparse import ArgumentParser
from typing import Any

from django.core.management.base import CommandError

from django_statekit.charts.errors import suggestion
from django_statekit.jobs import limits

from . import Console
from .arguments import add_database, on_databases


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", help="The name of a Limit.")
    add_database(parser)


def handle(console: Console, name: str, database: str | None, **options: Any) -> None:
    def pause(db: str) -> None:
        limits.pause(db, name)
        console.say(f'Paused "{name}" on "{db}".')

    require_declared(name)
    on_databases(database, pause)


def require_declared(name: str) -> None:
    if name not in (known := sorted(limits.declared_names())):
        hint = suggestion(name, known) or f" Choose from: {', '.join(known) or '(none)'}."
        raise CommandError(f'No Limit is named "{name}".{hint}')
