"""A machine as it sits on a model."""

from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

from django.apps import apps
from django.db.models import Field, Model

from django_statekit.changes.loader import load_changes
from django_statekit.changes.log import ChangeLog
from django_statekit.db.querysets import sources_of
from django_statekit.machine import Machine


class BoundMachine:
    """`model` is the concrete model that declares the field, however a row is reached."""

    def __init__(
        self, machine: Machine, field: "Field[Any, Any]", data_field: "Field[Any, Any]"
    ) -> None:
        self.machine = machine
        self.field = field
        self.data_field = data_field
        self.model: type[Model] = field.model
        self.name: str = field.name
        self.label = f"{self.model._meta.label_lower}.{self.name}"
        timers = machine.chart.timers.values()
        self.deadline_fields = frozenset(timer.field for timer in timers if timer.field)
        # Of `Relation`: this chart's `Children` by name, and those that wait for this machine.
        self.relations: dict[str, Any] = {}
        self.parents: tuple[Any, ...] = ()
        # A key in an instance's __dict__.
        self.loaded_key: str = field.loaded_key  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> "BoundMachine":
        return self

    @cached_property
    def changes(self) -> ChangeLog:
        """What this code's migrations do to stored rows."""
        return load_changes(*self.label.split("."))

    @cached_property
    def root(self) -> type[Model]:
        """The topmost table that shares the row's key, which is the first that save() locks."""
        model = self.model
        while (link := model._meta.pk.remote_field) and link.parent_link:
            model = link.model._meta.concrete_model or link.model
        return model

    @property
    def deadline_sources(self) -> "set[Field[Any, Any]]":
        """The fields whose values move an `At` or an `Every`, through a generated field or not."""
        return _sources(self.model, self.deadline_fields)

    def key_of(self, instance: Model) -> Any:
        """The row's primary key in the table that holds the state."""
        pk = self.model._meta.pk
        return pk.to_python(getattr(instance, pk.attname))

    def object_id(self, instance: Model) -> str:
        return str(self.key_of(instance))

    def key_from(self, object_id: str) -> Any:
        return self.model._meta.pk.to_python(object_id)

    def subclass(self, label: str) -> type[Model]:
        """The class that a row was created as, while that still exists."""
        try:
            model = apps.get_model(label) if label else self.model
        except LookupError:
            return self.model
        return model if issubclass(model, self.model) else self.model


@cache
def _sources(model: type[Model], names: frozenset[str]) -> "set[Field[Any, Any]]":
    fields = (field for field in model._meta.concrete_fields if field.name in names)
    return {source for field in fields for source in sources_of(field)}


@cache
def machines_of(model: type[Model]) -> list[BoundMachine]:
    found = (getattr(field, "bound", None) for field in model._meta.concrete_fields)
    return [bound for bound in found if isinstance(bound, BoundMachine)]


def machine_of(model: type[Model], field: str | None = None) -> BoundMachine:
    """The machine on the named field, or on the model's first."""
    found = machines_of(model)
    for bound in found:
        if field in (None, bound.name):
            return bound
    named = f' named "{field}"' if field else ""
    others = f" It has: {', '.join(b.name for b in found)}." if found else ""
    raise LookupError(f"{model.__name__} has no StateField{named}.{others}")


def machines_on(model: type[Model], field: str | None = None) -> list[BoundMachine]:
    """The machine on the named field, or all of the model's. Raises if there is none."""
    named = machine_of(model, field)
    return [named] if field else machines_of(model)


def all_machines() -> Iterator[BoundMachine]:
    for model in apps.get_models():
        yield from (bound for bound in machines_of(model) if bound.model is model)


def machine_by_label(label: str) -> BoundMachine | None:
    """The machine that stored history or jobs name, unless it has been renamed or removed."""
    model, _, field = label.rpartition(".")
    try:
        return machine_of(apps.get_model(model), field)
    except (LookupError, ValueError):
        return None


def no_such_machine(label: str) -> str:
    return f'No model has the field "{label}". If it was renamed, use RenameMachine.'
