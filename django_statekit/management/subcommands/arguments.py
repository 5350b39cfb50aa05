"""What several subcommands read from the command line."""

from argparse import ArgumentParser
from collections.abc import Callable

from django.core.management.base import CommandError
from django.db import DatabaseError, InterfaceError, connections

from django_statekit.runtime.databases import candidate_databases, is_served


def add_database(parser: ArgumentParser, default: str = "every one that holds machines") -> None:
    parser.add_argument(
        "--database", choices=tuple(connections), help=f"The database to use. Default: {default}."
    )


def on_databases(database: str | None, work: Callable[[str], object]) -> None:
    """One database that is down fails the command, after the others have had their turn."""
    failures = []
    for db in [database] if database else candidate_databases():
        try:
            if is_served(db):
                work(db)
            elif database:
                failures.append(f'The database "{db}" is read-only, or has not been migrated.')
        except (DatabaseError, InterfaceError) as error:
            failures.append(f'Could not work on the database "{db}": {error}')
    if failures:
        raise CommandError("\n".join(failures))
