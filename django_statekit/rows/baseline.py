"""What an instance last knew its row to hold, and so which fields have been changed on it since."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from inspect import getattr_static
from typing import Any

from django.core.files import File
from django.db import transaction
from django.db.models import BinaryField, FileField, JSONField, Model, QuerySet

from django_statekit.charts.values import IMMUTABLE
from django_statekit.db.querysets import only_loaded
from django_statekit.db.save_hooks import overrides
from django_statekit.db.select_sql import AnyField

from .bound_machine import machines_of
from .third_party_fields import field_pairs, tell_trackers

_ABSENT = object()


class _Fields:
    """A model's fields, apart from its key and its machines' columns."""

    def __init__(self, model: type[Model]) -> None:
        ours = {field for bound in machines_of(model) for field in (bound.field, bound.data_field)}
        self.all = [f for f in model._meta.concrete_fields if not (f in ours or f.primary_key)]
        self.writable = [field for field in self.all if not field.generated]
        self.attnames: dict[str, Any] = {
            name: field.attname
            for field in model._meta.concrete_fields
            for name in (field.name, field.attname)
        }
        self.pairs = [pair for pair in field_pairs(model) if set(pair) <= set(self.writable)]
        self.is_rebuilt_on_load = overrides(model, ["from_db"])
        # These may keep their value outside `__dict__`.
        self.described = {
            f.attname for f in self.all if not _is_djangos(getattr_static(model, f.attname))
        }
        self.mutable = [
            f.attname
            for f in self.writable
            if isinstance(f, JSONField | FileField | BinaryField) or not _is_djangos(f)
        ]
        self.copied = self.described.union(self.mutable)


def _is_djangos(thing: object) -> bool:
    return type(thing).__module__.startswith("django.db.")


_fields_of = cache(_Fields)


class _Save:
    """A save inside a transaction. Django lets go of the callback if it is rolled back."""

    def __init__(self, db: str) -> None:
        self.is_committed = False
        transaction.on_commit(callback := lambda: setattr(self, "is_committed", True), db)
        self._callback = weakref.ref(callback)

    def __bool__(self) -> bool:
        """Whether it still stands."""
        return self.is_committed or self._callback() is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, (bool(self),)


@dataclass(slots=True)
class Baseline:
    """Copies of an instance share it, so it is replaced and never changed."""

    values: dict[str, Any]
    copies: dict[str, Any]  # of the values that can be edited in place
    # All were read together with the machines' data, whose stamps then tell if they are current.
    is_whole: bool
    saves: dict[str, _Save] | None = None  # the last save of each field, if it may be rolled back


_NOTHING_KNOWN = Baseline({}, {}, False)


def baseline_of(instance: Model) -> Baseline | None:
    return getattr(instance._state, "statekit_baseline", None)


def set_baseline(instance: Model, baseline: Baseline | None) -> None:
    instance._state.statekit_baseline = baseline  # type: ignore[attr-defined]


def note_loaded(instance: Model, names: Collection[str], loaded: Collection[Any]) -> None:
    """Every row that is loaded pays for this, so it asks no descriptor for a value."""
    fields, values = _fields_of(type(instance)), instance.__dict__.copy()
    state = values.pop("_state")
    if fields.described:
        values.update(
            pair for pair in zip(names, loaded, strict=True) if pair[0] in fields.described
        )
    copies = _copies(values, fields.mutable) if fields.mutable else {}
    state.statekit_baseline = Baseline(values, copies, True)


def note_locked(instance: Model) -> None:
    """A step's changes are those made from here on, whatever loading did to the instance."""
    fields = _fields_of(type(instance))
    if fields.described or fields.is_rebuilt_on_load:
        note_stored(instance, None, is_whole=False)


def note_stored(instance: Model, names: Collection[str] | None, *, is_whole: bool) -> None:
    """The row holds what the instance has in the named fields, or in all that it has loaded."""
    old, attributes = baseline_of(instance) or _NOTHING_KNOWN, vars(instance)
    fields = _fields_of(type(instance))
    values, copies, saves = old.values.copy(), old.copies.copy(), old.saves and old.saves.copy()
    for name in set(map(fields.attnames.get, fields.attnames if names is None else names)):
        if name in fields.described and (names is not None or name in attributes or name in values):
            values[name] = getattr(instance, name)
        elif name in attributes:
            values[name] = attributes[name]
        else:
            continue
        if name in fields.copied:
            copies.pop(name, None)
            copies |= _copies(values, [name])
        if saves:
            saves.pop(name, None)
    set_baseline(instance, Baseline(values, copies, is_whole, saves))


def note_refreshed(
    instance: Model, names: Collection[str] | None, rows: QuerySet[Any] | None
) -> None:
    """Takes what `refresh_from_db()` was given."""
    if names is None and rows is not None:
        names = only_loaded(rows)
    if names is None:
        # Django takes a field that is not in `__dict__` for deferred, and leaves it as it is.
        note_stored(instance, list(vars(instance)), is_whole=True)
    else:
        note_stored(instance, names, is_whole=False)


def note_saved(instance: Model, db: str, names: Collection[str] | None, *, is_whole: bool) -> None:
    """As `note_stored`, but the edits count as unsaved again if the transaction is rolled back."""
    may_roll_back = baseline_of(instance) and transaction.get_connection(db).in_atomic_block
    edited = changed_fields(instance) if may_roll_back else []
    before = (baseline_of(instance) or _NOTHING_KNOWN).saves
    note_stored(instance, names, is_whole=is_whole)
    saved = [field.attname for field in edited if names is None or is_in(field, names)]
    if baseline := (saved or before) and baseline_of(instance):
        baseline.saves = (before or {}) | (dict.fromkeys(saved, _Save(db)) if saved else {})


def is_in(field: AnyField, names: Collection[str]) -> bool:
    return field.name in names or field.attname in names


def changed_fields(
    instance: Model, among: Iterable[AnyField] | None = None, since: Baseline | None = None
) -> list[AnyField]:
    """Those assigned another value or edited in place. Without a baseline, all that are loaded."""
    fields, attributes = _fields_of(type(instance)), vars(instance)
    baseline = since or baseline_of(instance) or _NOTHING_KNOWN
    values, copies, saves = baseline.values, baseline.copies, baseline.saves
    changed = []
    for field in fields.writable if among is None or fields.pairs else among:
        name = field.attname
        old, new = values.get(name, _ABSENT), attributes.get(name, _ABSENT)
        if name in fields.described and old is not _ABSENT:
            new = getattr(instance, name)
        if new is _ABSENT or (old is new and not saves and name not in copies):
            continue
        if old is _ABSENT or (saves and not saves.get(name, True)):
            is_changed = True
        elif name in copies:
            is_changed = _copy(new) != copies[name] and _differs(field, _restore(copies[name]), new)
        else:
            is_changed = old is not new and _differs(field, old, new)
        if is_changed:
            changed.append(field)
    return _with_partners(changed, fields.pairs, among) if fields.pairs else changed


def _with_partners(
    changed: list[AnyField], pairs: Iterable[Collection[AnyField]], among: Iterable[AnyField] | None
) -> list[AnyField]:
    """Half of one writer's value with half of another's would be a value that neither gave."""
    for pair in pairs:
        if any(field in changed for field in pair):
            changed += [field for field in pair if field not in changed]
    return changed if among is None else [field for field in among if field in changed]


def merge(
    instance: Model,
    stored: Model,
    *,
    is_whole: bool,
    keep: Collection[str] = (),
    overwrite: Collection[AnyField] = (),
) -> None:
    """Give an instance the values of a newer one of its row, apart from its own unsaved edits."""
    attributes, described = vars(instance), _fields_of(type(instance)).described
    old, new = baseline_of(instance) or _NOTHING_KNOWN, baseline_of(stored)
    assert new
    edited, saves = changed_fields(instance), old.saves and old.saves.copy()
    taken = []
    for field in _fields_of(type(instance)).all:
        name = field.attname
        is_loaded = name in attributes or (name in described and name in old.values)
        if field not in overwrite and (not is_loaded or field in edited or is_in(field, keep)):
            continue
        value = getattr(stored, name)
        # An equal value stays, since its holder may refer to it and go on to edit it in place.
        if not is_loaded or _differs(field, getattr(instance, name), value):
            setattr(instance, name, value.name if isinstance(value, File) else value)
            taken.append(field)
            if saves:
                saves.pop(name, None)
    for bound in machines_of(type(instance)):
        for field in (bound.field, bound.data_field):
            attributes[field.attname] = getattr(stored, field.attname)
            taken.append(field)
        attributes.pop(bound.loaded_key, None)
    set_baseline(instance, Baseline(new.values, new.copies, is_whole, saves))
    tell_trackers(instance, taken)


def is_expression(value: Any) -> bool:
    return hasattr(value, "resolve_expression")


def _copies(values: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: _copy(values[name]) for name in names if type(values.get(name)) not in IMMUTABLE}


def _copy(value: Any) -> bytes | list[Any]:
    """A pickle, which shows even edits that `==` hides, or else a list of what stands for it."""
    if type(value) is not dict:
        if isinstance(value, File):  # It refers to its whole row.
            return [value.name if getattr(value, "_committed", False) else object()]
        if is_expression(value):  # It may hold a query, which pickling would run.
            return [value]
    try:
        return pickle.dumps(value)
    except Exception:
        return [_ABSENT, repr(value)]


def _restore(copy: bytes | list[Any]) -> Any:
    return pickle.loads(copy) if isinstance(copy, bytes) else copy[0]


def _differs(field: AnyField, old: Any, new: Any) -> bool:
    if old is new:
        return False
    if type(old) is type(new) and type(old) in IMMUTABLE:
        return bool(old != new)
    if old is _ABSENT or is_expression(old) or is_expression(new):
        return True
    if isinstance(old, File) or isinstance(new, File):
        old, new = (_restore(_copy(value)) for value in (old, new))
    if _is_same(old, new):
        return False
    with suppress(Exception):
        equals: object = type(old).__eq__
        if type(old) is type(new) and equals is not object.__eq__ and old != new:
            return True  # The column may hold only a part of it, such as Money's amount.
        # One may be another form of the other, as when reading turns a Decimal into Money.
        return not _is_same(field.get_prep_value(old), field.get_prep_value(new))
    return True


def _is_same(old: Any, new: Any) -> bool:
    """Stricter than `==`, to which 1 is True, but blind to the order of keys."""
    kind = type(old)
    if kind is not type(new):
        return False
    if kind is dict:
        return old.keys() == new.keys() and all(_is_same(old[key], new[key]) for key in old)
    if kind is list:
        return len(old) == len(new) and all(map(_is_same, old, new))
    return bool(old == new if kind in IMMUTABLE else _copy(old) == _copy(new))
