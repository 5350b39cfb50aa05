"""Explaining to a caller why the model or the database would not store a row."""

import re
from collections.abc import Iterator

from django.apps import apps
from django.core.exceptions import NON_FIELD_ERRORS, ValidationError
from django.db import DataError, IntegrityError
from django.db.models import BaseConstraint, Model, UniqueConstraint

from .charts.errors import Unstorable
from .models import Handle

BROKEN_RULE = (ValidationError, IntegrityError)
BAD_VALUE = (Unstorable, DataError, OverflowError)
REJECTIONS = (*BROKEN_RULE, *BAD_VALUE)


def explain(error: Exception) -> str:
    return " ".join(
        message if field == NON_FIELD_ERRORS else f"{field}: {message}"
        for field, messages in messages_by_field(error).items()
        for message in messages
    )


def messages_by_field(error: Exception) -> dict[str, list[str]]:
    """Never the database's own text, which can quote the whole row."""
    if isinstance(error, ValidationError):
        by_field = error.update_error_dict({})
        return {name: list(map(_without_value, found)) for name, found in by_field.items()}
    if isinstance(error, IntegrityError):
        return {NON_FIELD_ERRORS: [_violation(str(error).partition("\n")[0])]}
    return {NON_FIELD_ERRORS: ["A value does not fit where it is stored."]}


def was_applied(handle: Handle, event: str, version_before: int) -> bool:
    """Whether `send` committed its step, so that its error came from an `on_commit` callback."""
    steps = handle.history().filter(version__gt=version_before, version__lte=handle.version)
    return steps.filter(event=event).exists()


def _without_value(error: ValidationError) -> str:
    """Django's "invalid" messages quote the value, which may be of a field that is not shown."""
    message = error.message
    if (error.code or "").startswith("invalid"):
        message = re.sub(r"%\(value\)[rs]", "…", str(message))
    return str(message % error.params if error.params else message)


def _violation(text: str) -> str:
    found = [rule for model in apps.get_models() for rule in _constraints_named(model, text)]
    if len(found) == 1:
        return str(found[0].get_violation_error_message())
    if "unique" in text.lower() or "Duplicate entry" in text:
        return "Another row has the same value where it must be unique."
    return "A required value is missing, or a constraint of the database is violated."


def _constraints_named(model: type[Model], text: str) -> Iterator[BaseConstraint]:
    meta = model._meta
    for constraint in meta.constraints:
        names = [constraint.name, f"{meta.db_table}.{constraint.name}"]
        endings = [f": {constraint.name}"]
        if isinstance(constraint, UniqueConstraint) and constraint.fields:
            # SQLite names a unique constraint by its columns.
            columns = (getattr(meta.get_field(name), "column", "") for name in constraint.fields)
            endings.append("failed: " + ", ".join(f"{meta.db_table}.{c}" for c in columns))
        is_quoted = any(f"{quote}{name}{quote}" in text for name in names for quote in "\"'`")
        if is_quoted or text.endswith(tuple(endings)):
            yield constraint
