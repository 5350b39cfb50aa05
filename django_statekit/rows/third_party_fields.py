"""What other apps keep beside a field's column, which must stay in step with it."""

from collections.abc import Collection
from functools import cache
from typing import Any

from django.db.models import Model

from django_statekit.db.select_sql import AnyField


@cache
def field_pairs(model: type[Model]) -> list[tuple[AnyField, AnyField]]:
    """Two columns that hold one value: a generic foreign key, or django-money's amount."""
    meta: Any = model._meta
    names = [(f.ct_field, f.fk_field) for f in meta.private_fields if hasattr(f, "ct_field")]
    for field in meta.fields:
        if currency := getattr(field, "_currency_field", None):
            names.append((field.name, currency.name))
    return [(meta.get_field(first), meta.get_field(second)) for first, second in names]


def tell_trackers(instance: Model, loaded: Collection[AnyField]) -> None:
    """Or else django-model-utils would take values that came from the row for unsaved edits."""
    monitors, trackers = _watchers(type(instance))
    if not (monitors or trackers):
        return
    names = {name for field in loaded for name in (field.name, field.attname)}
    for field in monitors:
        if field.monitor in names:
            setattr(instance, field.monitor_attname, field.get_monitored_value(instance))
    for tracker in trackers:
        getattr(instance, tracker.attname).set_saved_fields(names.intersection(tracker.fields))


@cache
def _watchers(model: type[Model]) -> tuple[list[Any], list[Any]]:
    """The model's `MonitorField`s and `FieldTracker`s."""
    attributes = (value for base in model.__mro__ for value in vars(base).values())
    return (
        [field for field in model._meta.fields if hasattr(field, "monitor_attname")],
        [value for value in attributes if hasattr(type(value), "tracker_class")],
    )
