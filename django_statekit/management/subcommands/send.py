"""Send an event to a row."""

import json
from argparse import ArgumentParser
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ObjectDoesNotExist, ValidationError
from django.core.management.base import CommandError

from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.errors import EventRefused
from django_statekit.db.querysets import write_database
from django_statekit.models import Handle
from django_statekit.rejections import REJECTIONS, explain, was_applied

from . import Console
from .arguments import add_database, add_field, find_machine, find_model, find_row


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="app.Model")
    parser.add_argument("row", metavar="KEY", help="The row's primary key.")
    parser.add_argument("event")
    parser.add_argument("--payload", metavar="JSON", default="null")
    parser.add_argument("--reason", default="", help="Recorded in the row's history.")
    parser.add_argument("--key", help="An idempotency key: a repeat changes nothing.")
    parser.add_argument("--user", help="Send as this user, with their permissions, not as SYSTEM.")
    add_field(parser)
    add_database(parser, "the one that the model is written to")


def handle(console: Console, **options: Any) -> None:
    model = find_model(options["model"])
    bound = find_machine(model, options["field"])
    try:
        payload = json.loads(options["payload"])
    except (ValueError, RecursionError) as error:
        raise CommandError(f"""--payload must be JSON, such as '{{"a": 1}}': {error}""") from None
    row = find_row(model, options["row"], options["database"])
    if (db := write_database(row)) != row._state.db:
        raise CommandError(f'The router writes this row to "{db}", not to "{row._state.db}".')
    details = {"actor": _actor(options["user"]), "key": options["key"], "reason": options["reason"]}
    handle, event = Handle(bound, row), options["event"]
    version = handle.version
    try:
        entry = handle.send(event, payload, **details)
    except EventRefused as refusal:
        raise CommandError(refusal) from None
    except REJECTIONS as error:
        if was_applied(handle, event, version):
            raise
        raise CommandError(f'"{event}" was not applied. {explain(error)}') from error
    assert entry
    again = " This key had already been sent, so nothing changed." if entry.replayed else ""
    what = f'went from "{entry.source}" to "{entry.target}"'
    if entry.deferred:
        what = f'deferred "{event}" in "{entry.source}"'
    console.say(f"{model.__name__} {row.pk} {what} (version {entry.version}).{again}")


def _actor(username: str | None) -> Any:
    if username is None:
        return SYSTEM
    try:
        return get_user_model()._default_manager.get_by_natural_key(username)
    except (ObjectDoesNotExist, ValidationError, ValueError):  # A username need not be text.
        raise CommandError(f'There is no user "{username}".') from None
