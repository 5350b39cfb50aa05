"""`save()` on a stored row, which never undoes a step.

The UPDATE applies only if no step has been taken since the instance was read. Otherwise just the
fields that its holder changed are written, which needs no lock, and the row is read again.
"""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from django.db import connections, transaction
from django.db.models import Model, QuerySet

from django_statekit.db import select_sql
from django_statekit.db.querysets import write_database
from django_statekit.db.save_hooks import Names, Save, Update, overrides, self_setting_fields
from django_statekit.db.select_sql import AnyField

from .baseline import (
    baseline_of,
    changed_fields,
    is_in,
    merge,
    note_saved,
    note_stored,
    set_baseline,
)
from .bound_machine import machines_of
from .locked_row import locked_row_of, run_or_queue
from .save_row import read_computed, step_save_of
from .state_data import STAMP
from .write_step import fit_unless_stranded

KEEP = object()
"""What a machine's columns give as their value when a save must leave them alone."""

_refreshed: ContextVar[Model | None] = ContextVar("statekit_refreshed", default=None)


def refresh_before_save(model: type[Model]) -> None:
    """An overridden `save()` may work a field out from others, so it must see today's row."""
    if not overrides(model, ["save"]):
        return

    def inherited(self: Model, *args: Any, **kwargs: Any) -> Any:
        return super(model, self).save(*args, **kwargs)  # type: ignore[misc]

    own = vars(model).get("save", inherited)

    @wraps(model.save)
    def save(self: Model, *args: Any, **kwargs: Any) -> Any:
        if (names := kwargs.get("update_fields")) is not None and iter(names) is names:
            names = kwargs["update_fields"] = list(names)
        db = kwargs.get("using") or write_database(self)
        return with_current_row(self, db, names, partial(own, self, *args, **kwargs))

    model.save = save  # type: ignore[method-assign]


def with_current_row(instance: Model, db: str, names: Names, save: Callable[[], Any]) -> Any:
    """Bring a stale instance up to date, for code that looks at it before the UPDATE does."""
    if _refreshed.get() is instance or not knows_row(instance, db) or locked_row_of(instance):
        return save()
    if not _is_current(instance, db):
        refuse_assigned_states(instance, db, names)
        _refresh(instance, db, keep=_named(instance, names))
    token = _refreshed.set(instance)
    try:
        return save()
    finally:
        _refreshed.reset(token)


def refuse_assigned_states(instance: Model, db: str, names: Names) -> None:
    for bound in machines_of(type(instance)):
        if names is None or bound.name in names:
            bound.field.refuse_assignment(instance, db)  # type: ignore[attr-defined]


def save_table(instance: Model, save: Save, table: type[Model], db: str, names: Names) -> bool:
    """Write one table. After the last, move deadlines and bring the instance up to date."""
    if not knows_row(instance, db):
        set_baseline(instance, None)
    if step_save := step_save_of(instance):
        names = step_save.with_changed(names).union(
            f.name for f in self_setting_fields(type(instance))
        )
    if table is not instance._meta.concrete_model:
        return save(names)
    if row := locked_row_of(instance):
        updated = save(names)
        note_stored(instance, names, is_whole=False)
        read_computed(row)
        return updated
    moved = [
        bound
        for bound in machines_of(type(instance))
        if bound.deadline_fields and _may_change(instance, bound.deadline_sources, names)
    ]
    with transaction.atomic(using=db, savepoint=False) if moved else nullcontext():
        updated, before = save(names), baseline_of(instance)
        note_saved(instance, db, names, is_whole=bool(before and before.is_whole))
        if updated and moved:
            for bound in moved:
                run_or_queue(db, bound, instance, partial(fit_unless_stranded, bound=bound))
        elif updated and not _is_known_current(instance, db):
            _refresh(instance, db)
    return updated


def update_table(
    instance: Model, update: Update, rows: QuerySet[Any], given: dict[AnyField, Any], names: Names
) -> Any:
    """Called by the `save` of `save_table`."""
    values = {field: value for field, value in given.items() if value is not KEEP}
    if step_save := step_save_of(instance):
        return step_save.update(update, rows, values)
    baseline = baseline_of(instance)
    if not baseline or locked_row_of(instance):
        return update(rows, values)
    # With several tables, the first would be written before the stamp in another was checked.
    if not instance._meta.concrete_model._meta.parents:  # type: ignore[union-attr]
        condition = _unstepped(instance, rows.db) if values else None
        if condition and (
            result := update(rows.extra(where=condition[0], params=condition[1]), values)
        ):
            return result
        note_stored(instance, (), is_whole=False)
    named, changed = _named(instance, names), changed_fields(instance, values)
    return update(
        rows, {f: value for f, value in values.items() if f in changed or is_in(f, named)}
    )


def knows_row(instance: Model, db: str) -> bool:
    """False for an instance that is new, or has been given another key or database."""
    baseline, state = baseline_of(instance), instance._state
    if not baseline or state.adding or (db != state.db and db != write_database(instance)):
        return False
    pk = instance._meta.pk
    return bool(pk.to_python(baseline.values.get(pk.attname)) == pk.to_python(instance.pk))


def _named(instance: Model, names: Names) -> Collection[str]:
    """The fields that the caller asks for by name. Django itself names all that are loaded."""
    if names is None:
        return ()
    loaded = (f for f in instance._meta.concrete_fields if f.attname in vars(instance))
    others = (f for f in loaded if not is_in(f, names))
    is_all = all(field.primary_key or field.generated for field in others)
    return () if is_all and instance.get_deferred_fields() else names


def _may_change(instance: Model, fields: Collection[AnyField], names: Names) -> bool:
    if names is not None:
        return any(is_in(field, names) for field in fields)
    self_setting = self_setting_fields(type(instance))
    is_stamped = any(getattr(field, "auto_now", False) or field in self_setting for field in fields)
    return is_stamped or bool(changed_fields(instance, fields))


def _unstepped(instance: Model, db: str) -> tuple[list[str], list[int]] | None:
    """SQL conditions and their parameters, which hold while the instance is current."""
    baseline, conditions, stamps = baseline_of(instance), [], []
    if not (baseline and baseline.is_whole):
        return None
    for bound in machines_of(type(instance)):
        if (stamp := (baseline.values.get(bound.data_field.attname) or {}).get(STAMP)) is None:
            return None
        conditions.append(select_sql.json_number_is(connections[db], bound.data_field, STAMP))
        stamps.append(stamp)
    return conditions, stamps


def _is_current(instance: Model, db: str) -> bool:
    if not (unstepped := _unstepped(instance, db)):
        return False
    checks = zip(machines_of(type(instance)), *unstepped, strict=True)
    return all(
        select_sql.holds(db, bound.model, bound.key_of(instance), condition, stamp)
        for bound, condition, stamp in checks
    )


def _is_known_current(instance: Model, db: str) -> bool:
    """Call after the UPDATE, which has checked this already for a model with one table."""
    if instance._meta.concrete_model._meta.parents:  # type: ignore[union-attr]
        return _is_current(instance, db)
    baseline = baseline_of(instance)
    return bool(baseline and baseline.is_whole)


def _refresh(instance: Model, db: str, keep: Collection[str] = ()) -> None:
    model = type(instance)
    for stored in select_sql.select(db, model, model._meta.pk, [instance.pk], "none")[0]:
        merge(instance, stored, is_whole=True, keep=keep)
