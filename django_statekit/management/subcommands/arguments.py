"""What several subcommands read from the command line."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.apps import apps
from django.core.exceptions import ValidationError
from django.core.management.base import CommandError
from django.db import DatabaseError, InterfaceError, connections, router
from django.db.models import Model

from django_statekit.charts.errors import suggestion
from django_statekit.db.querysets import all_rows
from django_statekit.jobs.databases import candidate_databases, is_served
from django_statekit.rows.bound_machine import BoundMachine, machine_of, machines_of

_POSITIONAL = {"model": "The model's name", "row": "The row's key", "event": "The event's name"}


def require_text(options: dict[str, Any]) -> None:
    """Python reads bytes of argv that are not in the locale's encoding as lone surrogates."""
    for name, value in options.items():
        if isinstance(value, str) and (found := re.search("[\0\ud800-\udfff]", value)):
            raise CommandError(
                f"{_POSITIONAL.get(name, f'--{name}')} is not valid text: it has {found[0]!a} at "
                f"position {found.start() + 1}. Check the encoding of your terminal or script."
            )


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


def add_field(parser: ArgumentParser) -> None:
    parser.add_argument("--field", help="The StateField's name, if the model has several.")


def duration(unit: str) -> Callable[[str], timedelta]:
    def parse(text: str) -> timedelta:
        try:
            if 0 <= (length := timedelta(**{unit: float(text)})).days < 36500:
                return length
        except (ValueError, OverflowError):
            pass
        raise ArgumentTypeError(f'"{text}" is not a number of {unit} between 0 and a century.')

    return parse


def find_model(label: str) -> type[Model]:
    known = {model._meta.label: model for model in apps.get_models() if machines_of(model)}
    for name, model in known.items():
        if name.lower() == label.lower():
            return model
    hint = suggestion(label, known) or f" Choose from: {', '.join(known) or '(none)'}."
    raise CommandError(f'"{label}" is not a model with a StateField.{hint}')


def find_machine(model: type[Model], field: str | None) -> BoundMachine:
    try:
        return machine_of(model, field)
    except LookupError as error:
        raise CommandError(error) from None


def parse_key(model: type[Model], text: str) -> Any:
    try:
        return model._meta.pk.to_python(text)
    except ValidationError:
        raise CommandError(f'"{text}" is not a primary key of {model._meta.label}.') from None


def find_row(model: type[Model], key: str, database: str | None) -> Model:
    db = database or router.db_for_write(model)
    row: Model | None = all_rows(model, db).filter(pk=parse_key(model, key)).first()
    if row is None:
        raise CommandError(f'There is no {model.__name__} {key} in the database "{db}".')
    return row
