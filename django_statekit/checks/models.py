"""How a machine sits on its model."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.core.checks import CheckMessage
from django.db.models import Model

from django_statekit.models import StateField, StateMachineMixin
from django_statekit.rows.bound_machine import machines_of

from .messages import Apps, message


def check_models(app_configs: Apps = None, **kwargs: Any) -> list[CheckMessage]:
    found: list[CheckMessage] = []
    for config in apps.get_app_configs() if app_configs is None else app_configs:
        for model in config.get_models():
            for field in model._meta.local_fields:
                if isinstance(field, StateField) and not _is_plain_column(model, field):
                    found += _field(model, field)
            if machines_of(model):
                found += _clashes(model)
    return found


def _is_plain_column(model: type[Model], field: StateField) -> bool:
    """An audit app copies the field, or as django-pghistory does, rebuilds it with no machine."""
    return field.is_copy or (field.machine is None and not issubclass(model, StateMachineMixin))


def _field(model: type[Model], field: StateField) -> Iterator[CheckMessage]:
    if model._meta.is_composite_pk:
        yield message(
            "E001",
            "A model with a composite primary key cannot hold a machine.",
            "Give it a primary key of one column, and make the others a UniqueConstraint.",
            field,
        )
    if not issubclass(model, StateMachineMixin):
        yield message(
            "E002",
            f"{model.__name__} lacks StateMachineMixin, so new rows would not start their machine.",
            f"Write `class {model.__name__}(StateMachineMixin, models.Model)`.",
            field,
        )
    if field.machine is None:
        yield message("E003", "The field has no machine.", "Write StateField(machine).", field)


def _clashes(model: type[Model]) -> Iterator[CheckMessage]:
    names = [field.name for field in (*model._meta.fields, *model._meta.many_to_many)]
    for bound in machines_of(model):
        field: Any = bound.field
        for name, expected in ((bound.data_field.name, 1), (f"{bound.name}_machine", 0)):
            if model is bound.model:
                clashes = name in field.hidden_names or names.count(name) > expected
            else:
                clashes = getattr(model, name) is not getattr(bound.model, name)
            if clashes:
                yield message(
                    "E004",
                    f'{model.__name__} has its own "{name}", a name that the StateField '
                    f'"{bound.name}" needs.',
                    "Rename one of them. With db_column, a field keeps its column.",
                    model,
                )
