"""Writing a step to its row, so that the rest of the project sees an ordinary save."""

from collections.abc import KeysView
from functools import cache
from itertools import chain
from operator import methodcaller
from typing import Any

from django.db.models import DateTimeField, Model
from django.db.models.signals import post_save, pre_save

from django_statekit.db.select_sql import AnyField

from .bound_machine import BoundMachine
from .changed_fields import ChangedFields, is_expression
from .pending_writes import PendingWrites
from .raw_saves import set_aside_later_history

_SAVE_METHODS = frozenset({"save", "save_base", "_save_table", "_do_update"})


@cache
def _stamped_fields(model: type[Model]) -> list[AnyField]:
    return [field for field in model._meta.concrete_fields if getattr(field, "auto_now", False)]


def _is_watched(model: type[Model]) -> bool:
    """Whether anything could tell a compiled UPDATE from a call to save()."""
    receivers = chain(*pre_save._live_receivers(model), *post_save._live_receivers(model))
    if any(receiver is not set_aside_later_history for receiver in receivers):
        return True
    return not all(map(methodcaller("isdisjoint", _SAVE_METHODS), _namespaces(model)))


@cache
def _namespaces(model: type[Model]) -> list[KeysView[str]]:
    """Live views, so that a save() which is patched in later is noticed."""
    bases = (vars(base) for base in model.__mro__ if base is not Model)
    return [names.keys() for names in bases if "_save_is_transparent" not in names]


@cache
def _plain_fields(model: type[Model]) -> frozenset[AnyField]:
    """The fields in a model's own table that a bare placeholder can write."""
    return frozenset(
        field
        for field in model._meta.local_concrete_fields
        if not hasattr(field, "get_placeholder") and not hasattr(field, "get_placeholder_sql")
    )


def save_step(
    bound: BoundMachine,
    watch: ChangedFields,
    writes: PendingWrites,
    value: str,
    data: Any,
    *,
    quiet: bool,
) -> list[str]:
    """Write the state and the fields that actions changed, and return those fields' attributes.

    A `quiet` step is no save at all, unless it changes something that the project can see.
    """
    instance = watch.instance
    model, attributes = type(instance), vars(instance)
    if vars(instance._state).get("fields_cache"):
        # Picks up the key of a related object that was saved after it was assigned.
        instance._prepare_related_fields_for_save("save")  # type: ignore[attr-defined]
    changed = watch.changes()
    quiet = quiet and not changed and attributes[bound.field.attname] == value
    attributes[bound.field.attname], attributes[bound.data_field.attname] = value, data
    attributes.pop(bound.loaded_key, None)
    columns = {bound.field.name: value, bound.data_field.name: data}
    key = bound.key_of(instance)
    if quiet:
        writes.change(bound.model, key, columns)
        return []

    fields, computed = _stamped_fields(model), []
    if changed:
        fields = list(dict.fromkeys(changed + fields))
        computed = [f for f in changed if is_expression(instance, f)]
    if (watched := writes.watched.get(model)) is None:
        watched = writes.watched[model] = _is_watched(model)
    if watched or computed or not _plain_fields(bound.model).issuperset(fields):
        if not _save(bound, instance, writes, [*columns, *(field.name for field in fields)]):
            # The project's save() left the state out, and history must not outrun the row.
            writes.change(bound.model, key, columns)
        fields = fields + watch.changes()
    else:
        for field in fields:
            columns[field.name] = _value_to_save(field, instance, writes)
        writes.change(bound.model, key, columns)
    if changed:
        computed += [f for f in model._meta.concrete_fields if f.generated]
        computed += [field for field in changed if field.name in bound.deadline_fields]
    if computed:
        writes.flush()
        instance.refresh_from_db(using=writes.db, fields=[field.attname for field in computed])
    if changed or computed:
        watch.restart()
    else:
        watch.note_stamps()
    return [field.attname for field in fields + computed]


def _value_to_save(field: AnyField, instance: Model, writes: PendingWrites) -> Any:
    if type(field) is not DateTimeField or not field.auto_now:
        return field.pre_save(instance, False)
    # Rows that are written together share a time, which is then converted and sent once.
    if (stamp := writes.stamp) is None:
        stamp = writes.stamp = field.pre_save(instance, False)
    setattr(instance, field.attname, stamp)
    return stamp


def _save(bound: BoundMachine, instance: Model, writes: PendingWrites, names: list[str]) -> bool:
    """Call save() with the state columns unguarded, and say whether it wrote them."""
    writes.flush()
    attributes = vars(instance)
    attributes[bound.writing_key] = "asked"
    try:
        instance.save(using=writes.db, update_fields=names)
        return bool(attributes[bound.writing_key] == "written")
    finally:
        del attributes[bound.writing_key]
