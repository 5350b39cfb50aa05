"""The two columns that hold a machine, and how they keep ordinary saves from moving it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partialmethod
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeVar

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.expressions import Col, RawSQL
from django.db.models.query_utils import DeferredAttribute
from pydantic_core import from_json

from django_statekit.changes.history import NO_HISTORY
from django_statekit.charts.names import plain
from django_statekit.charts.snapshot import known_path
from django_statekit.charts.values import conceal
from django_statekit.db.querysets import all_rows, write_database
from django_statekit.machine import Machine
from django_statekit.rows.bound_machine import BoundMachine
from django_statekit.rows.ordinary_saves import KEEP
from django_statekit.rows.save_row import step_save_of
from django_statekit.rows.state_data import fresh_data, subclass_label

from .handle import Handle
from .lookups import Matches

T = TypeVar("T")

if TYPE_CHECKING:
    _CharField = models.CharField[str, str]
    _Field = models.Field[T, T]
else:
    _CharField = models.CharField

    class _Field:
        # Not `Generic`, whose slots would stop Django from copying a field.
        __class_getitem__ = classmethod(GenericAlias)


_SUFFIX = "_data"


class _MachineColumn(_Field[T]):
    """On UPDATE, sets its column to itself, so that a stale instance cannot turn it back."""

    # True for the copy that an audit app puts on a model of its own, which is a plain column.
    is_copy = False

    def contribute_to_class(
        self, cls: type[models.Model], name: str, *args: Any, **kwargs: Any
    ) -> None:
        owner = getattr(self, "model", None)
        self.is_copy = owner is not None and not owner._meta.abstract
        super().contribute_to_class(cls, name, *args, **kwargs)

    def deconstruct(self) -> Any:
        name, path, args, kwargs = super().deconstruct()
        # Projects' migrations must import the public name, since this module may move.
        return name, path.replace(f"{__name__}.", "django_statekit.models."), args, kwargs

    def get_db_prep_save(self, value: Any, connection: BaseDatabaseWrapper) -> Any:
        if value is KEEP:
            return RawSQL(connection.ops.quote_name(str(self.column)), ())
        return super().get_db_prep_save(value, connection)


class StateDataField(_MachineColumn[Any], models.JSONField):
    """Added by `StateField`. It holds the version, context and pending work."""

    owner: BoundMachine | None = None
    chart_history = NO_HISTORY  # Operations set it on the field of a migration state.

    def from_db_value(self, value: Any, expression: Any, connection: BaseDatabaseWrapper) -> Any:
        if type(expression) is Col and value is not None:
            return from_json(value)  # Every row that is loaded pays for this.
        return super().from_db_value(value, expression, connection)

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        if self.is_copy:
            # An audit trail outlives the secret's use, so it gets a mask, as history does.
            return conceal(super().pre_save(model_instance, add))
        if add and not self.owner:
            return super().pre_save(model_instance, add)
        attributes = vars(model_instance)
        if self.owner and add:
            # Always a new run, so that a clone or a reused key inherits no history or jobs.
            data = fresh_data(subclass_label(self.owner, model_instance))
            log = self.owner.changes
            if context := log.row("", attributes.get(self.attname) or {})[1].get("context"):
                data["context"] = context
            data = log.marked(data) if log.mark else data
            attributes[self.attname] = data
            return data
        if _is_written_by_step(model_instance, self.owner):
            return attributes[self.attname]
        if not self.owner:
            self._refuse_edit(model_instance)
        return KEEP

    def _refuse_edit(self, instance: models.Model) -> None:
        """Raise if saving would silently drop a data migration's change to this column."""
        if not (edited := vars(instance).get(self.attname)):
            return
        stored = _stored(self, instance, write_database(instance))
        if any(
            data != edited and (data or edited).get("version") == edited.get("version")
            for data in stored
        ):
            raise ValueError(
                f'{type(instance).__name__} {instance.pk} has a changed "{self.name}", which '
                f"save() never writes. Use filter(pk=...).update({self.name}=...)."
            )


class _StateAttribute(DeferredAttribute):
    """Remembers what a stored row's state was before something assigned to it."""

    field: StateField

    def __set__(self, instance: models.Model, value: Any) -> None:
        attributes, field = instance.__dict__, self.field
        if not instance._state.adding:
            attributes.setdefault(field.loaded_key, attributes.get(field.attname, KEEP))
        attributes[field.attname] = value

    def __delete__(self, instance: models.Model) -> None:
        instance.__dict__.pop(self.field.attname, None)
        instance.__dict__.pop(self.field.loaded_key, None)

    def fetch_many(self, instances: Iterable[models.Model]) -> None:
        """Django 6.1 loads a deferred value by assigning it."""
        deferred = [i for i in instances if self.field.attname not in i.__dict__]
        super().fetch_many(deferred)
        for instance in deferred:
            instance.__dict__.pop(self.field.loaded_key, None)


class StateField(_MachineColumn[str], _CharField):
    """Holds the active states of `machine`. In migrations it has no machine."""

    descriptor_class = _StateAttribute
    bound: BoundMachine | None = None

    def __init__(self, machine: Machine | None = None, *args: Any, **kwargs: Any) -> None:
        if not (machine is None or isinstance(machine, Machine)):
            raise TypeError(f"StateField takes a Machine as its first argument, not {machine!r}.")
        self.machine = machine
        # Blank, so that adding the field to a table with rows asks for no default. An empty
        # value stands for the initial state.
        defaults: dict[str, Any] = {"max_length": 255, "db_index": True, "blank": True}
        kwargs["editable"] = False
        super().__init__(*args, **(defaults | kwargs))
        self._defaults_to_initial = machine is not None and not self.has_default()

    def deconstruct(self) -> Any:
        name, path, args, kwargs = super().deconstruct()
        kwargs["max_length"] = self.max_length
        if self._defaults_to_initial:
            kwargs.pop("default", None)
        if not self.db_index:  # type: ignore[attr-defined]
            kwargs["db_index"] = False
        if not self.blank:
            kwargs["blank"] = False
        return name, path, args, kwargs

    def contribute_to_class(
        self, cls: type[models.Model], name: str, *args: Any, **kwargs: Any
    ) -> None:
        display = getattr(cls, f"get_{name}_display", None) or partialmethod(_display, name)
        super().contribute_to_class(cls, name, *args, **kwargs)
        self.bound = None
        self.loaded_key = f"_{name}_loaded"
        if self.machine is None:
            return
        if self._defaults_to_initial:
            # A real default, since fixture libraries invent a value for a field that has none.
            self.default = self._initial_value
        setattr(cls, f"get_{name}_display", display)
        if self.is_copy or cls._meta.abstract:
            return
        # For a system check: nothing shows later that these attributes were replaced.
        self.hidden_names = [n for n in (name + _SUFFIX, f"{name}_machine") if hasattr(cls, n)]
        data = StateDataField(null=True, blank=True, editable=False)
        data.creation_counter = self.creation_counter + 0.5  # type: ignore[assignment]
        cls.add_to_class(name + _SUFFIX, data)
        bound = self.bound = data.owner = BoundMachine(self.machine, self, data)
        setattr(cls, f"{name}_machine", property(lambda instance: Handle(bound, instance)))

    def _initial_value(self) -> str:
        return self.machine.configurations.initial.value if self.machine else ""

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        attributes = vars(model_instance)
        if add or self.is_copy or _is_written_by_step(model_instance, self.bound):
            attributes.pop(self.loaded_key, None)
            value = plain(super().pre_save(model_instance, add))
            if add and self.bound and isinstance(value, str):
                for path in value.split("|"):
                    known_path(self.bound.machine.chart, path)
            return value
        self.refuse_assignment(model_instance, write_database(model_instance))
        return KEEP

    def refuse_assignment(self, instance: models.Model, db: str) -> None:
        """Raise if saving would silently drop a state that was assigned to a stored row."""
        attributes = vars(instance)
        assigned = attributes.get(self.attname)
        # An instance made with a key and no state may be saved over the row with that key.
        before = self.get_default() if instance._state.adding else assigned
        if attributes.get(self.loaded_key, before) == assigned:
            return
        if any(stored != assigned for stored in _stored(self, instance, db)):
            raise ValueError(
                f'{type(instance).__name__} {instance.pk} was assigned {self.name}="{assigned}", '
                f"but only events move a stored row. Use {self.name}_machine.send(event), or "
                f"{self.name}_machine.force(state, actor=..., reason=...) to repair it. In a "
                "migration, use RenameState or update()."
            )


def _is_written_by_step(instance: models.Model, bound: BoundMachine | None) -> bool:
    return bool((step_save := step_save_of(instance)) and step_save.bound is bound)


def _stored(field: models.Field[Any, Any], instance: models.Model, db: str) -> Iterable[Any]:
    """The column's value in the instance's row, or nothing if it has no row."""
    row = all_rows(field.model, db).filter(pk=getattr(instance, field.model._meta.pk.attname))
    return row.values_list(field.attname, flat=True)


def _display(instance: models.Model, name: str) -> str:
    field: Any = instance._meta.get_field(name)
    value = plain(getattr(instance, name)) or ""
    return str(dict(field.flatchoices).get(value) or field.machine.label(value))


StateField.register_lookup(Matches)
