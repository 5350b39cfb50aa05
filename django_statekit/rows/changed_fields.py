"""Noticing which of a locked row's fields its actions change."""

from collections.abc import Collection
from functools import cache
from operator import is_
from typing import Any

from django.core.files import File
from django.db.models import Model

from django_statekit.charts.values import IMMUTABLE, fingerprint
from django_statekit.db.select_sql import AnyField

from .bound_machine import machines_of


@cache
def _ordinary_fields(model: type[Model]) -> tuple[list[AnyField], list[str]]:
    ours = {field for b in machines_of(model) for field in (b.field, b.data_field)}
    fields = [
        f for f in model._meta.concrete_fields if not (f in ours or f.primary_key or f.generated)
    ]
    return fields, [field.attname for field in fields]


class ChangedFields:
    def __init__(self, instance: Model) -> None:
        self.instance = instance
        self.fields, self.attnames = _ordinary_fields(type(instance))
        self.restart()

    def restart(self) -> None:
        self.values = list(map(vars(self.instance).get, self.attnames))
        self.prints = _prints(self.values)

    def note_stamps(self) -> None:
        """Cheaper than `restart`, if only times have been assigned since."""
        old, self.values = self.values, list(map(vars(self.instance).get, self.attnames))
        if self.prints:
            self.prints = {n: kept for n, kept in self.prints.items() if old[n] is self.values[n]}

    def changes(self) -> list[AnyField]:
        """The fields changed since the last call or restart."""
        values, prints = self.values, self.prints
        if not prints and all(map(is_, values, map(vars(self.instance).get, self.attnames))):
            return []
        self.restart()
        return [
            field
            for n, (field, old, new) in enumerate(
                zip(self.fields, values, self.values, strict=True)
            )
            if (n in prints and prints[n] != self.prints.get(n)) or _differs(old, new)
        ]

    def accept(self, names: Collection[str] | None) -> list[AnyField]:
        """Take changes to the named fields, or to all, as saved. Returns those fields."""
        values, prints = self.values, self.prints
        saved = [
            f for f in self.changes() if names is None or f.name in names or f.attname in names
        ]
        if computed := [f.attname for f in saved if is_expression(self.instance, f)]:
            self.instance.refresh_from_db(using=self.instance._state.db, fields=computed)
        self.restart()
        for n, field in enumerate(self.fields):
            if field not in saved:
                self.values[n] = values[n]
                self.prints.pop(n, None)
                self.prints |= {n: prints[n]} if n in prints else {}
        return saved


def is_expression(instance: Model, field: AnyField) -> bool:
    return hasattr(vars(instance).get(field.attname), "resolve_expression")


def _prints(values: list[Any]) -> dict[int, bytes | str]:
    if IMMUTABLE.issuperset(map(type, values)):
        return {}
    return {n: _print(value) for n, value in enumerate(values) if type(value) not in IMMUTABLE}


def _print(value: Any) -> bytes | str:
    # A file refers to its whole row, and an expression may hold a query that pickling would run.
    if isinstance(value, File) or hasattr(value, "resolve_expression"):
        return repr(value)
    return fingerprint(value) or repr(value)


def _differs(old: Any, new: Any) -> bool:
    if old is new:
        return False
    is_new_file = not getattr(new, "_committed", True)  # Files compare by name alone.
    return old != new or isinstance(old, bool) != isinstance(new, bool) or is_new_file
