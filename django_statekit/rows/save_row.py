"""Writing a step to its row, so that the rest of the project sees an ordinary save."""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

from django.db.models import Model, QuerySet

from django_statekit.charts.values import IMMUTABLE
from django_statekit.db.querysets import sources_of
from django_statekit.db.save_hooks import UPDATED, Names, Update, take_related_keys
from django_statekit.db.select_sql import AnyField

from .baseline import changed_fields, is_expression, is_in, note_stored
from .bound_machine import BoundMachine, machines_of
from .locked_row import LockedRow


@dataclass
class StepSave:
    """A step's call to `save()`, which alone may write its machine's columns."""

    row: LockedRow
    bound: BoundMachine
    names: frozenset[str]
    has_written_state: bool = False

    def with_changed(self, names: Names) -> frozenset[str]:
        """Add what the project's `save()` and receivers have worked out from the new state."""
        self.names = self.names.union(
            names or (), (f.name for f in changed_fields(self.row.instance))
        )
        return self.names

    def update(self, update: Update, rows: QuerySet[Any], values: dict[AnyField, Any]) -> Any:
        instance, writes, bound = self.row.instance, self.row.writes, self.bound
        changed = changed_fields(instance)
        wanted = {f: v for f, v in values.items() if f in changed or is_in(f, self.names)}
        self.has_written_state |= bound.data_field in wanted
        if self._can_wait(wanted):
            writes.change(
                bound.model, bound.key_of(instance), {f.name: v for f, v in wanted.items()}
            )
            return UPDATED
        with writes.own_queries():
            return update(rows, wanted)

    def _can_wait(self, values: dict[AnyField, Any]) -> bool:
        """Whether the UPDATE can wait for the step's other writes, or for a receiver's query."""
        model, data_field = type(self.row.instance), self.bound.data_field
        return (
            self.row.writes.save_observers(model) == "receivers"
            and data_field in values
            and _plain_fields(self.bound.model).issuperset(values)
            and not _generated_fields(model)
            # A receiver could go on to edit any other value in place.
            and all(type(v) in IMMUTABLE or f is data_field for f, v in values.items())
        )


_saving: ContextVar[tuple[StepSave, ...]] = ContextVar("statekit_saving", default=())


def step_save_of(instance: Model) -> StepSave | None:
    for step_save in _saving.get():
        if step_save.row.instance is instance:
            return step_save
    return None


@cache
def _stamped_fields(model: type[Model]) -> list[AnyField]:
    return [field for field in model._meta.concrete_fields if getattr(field, "auto_now", False)]


@cache
def _plain_fields(model: type[Model]) -> frozenset[AnyField]:
    """The fields in a model's own table that a bare placeholder can write."""
    return frozenset(
        field
        for field in model._meta.local_concrete_fields
        if not hasattr(field, "get_placeholder") and not hasattr(field, "get_placeholder_sql")
    )


def save_step(
    row: LockedRow, bound: BoundMachine, value: str, data: Any, is_transition: bool
) -> None:
    """Write the machine's columns, and the fields that actions changed.

    Anything but a transition is no save at all, unless it changes what the project can see.
    """
    instance, writes = row.instance, row.writes
    model, attributes = type(instance), vars(instance)
    take_related_keys(instance)
    changed = changed_fields(instance)
    is_save = is_transition or changed or attributes[bound.field.attname] != value
    attributes[bound.field.attname], attributes[bound.data_field.attname] = value, data
    attributes.pop(bound.loaded_key, None)
    columns = {bound.field.name: value, bound.data_field.name: data}
    fields = list(dict.fromkeys(changed + _stamped_fields(model))) if is_save else []
    needs_orm = any(is_expression(attributes.get(field.attname)) for field in changed)
    needs_orm |= not _plain_fields(bound.model).issuperset(fields)
    if is_save and (needs_orm or writes.save_observers(model) != "none"):
        row.is_stale = True
        is_written = _save(row, bound, [*columns, *(field.name for field in fields)])
    else:
        is_written = False
        for field in fields:
            columns[field.name] = field.pre_save(instance, False)
    # Also if the project's save() never called Django's: history must not outrun the row.
    if not is_written:
        writes.change(bound.model, bound.key_of(instance), columns)
        note_stored(instance, columns, is_whole=False)
        if changed or _generated_fields(model):
            read_computed(row)


def read_computed(row: LockedRow) -> None:
    """After a write, load the values that only the database knows, or that it may have rounded."""
    instance, attributes = row.instance, vars(row.instance)
    machines, generated = machines_of(type(instance)), _generated_fields(type(instance))
    fields = [f for f in instance._meta.concrete_fields if is_expression(attributes.get(f.attname))]
    if generated or any(bound.deadline_fields for bound in machines):
        changed = changed_fields(instance, since=row.first_read)
        fields += [f for f in changed if any(f.name in b.deadline_fields for b in machines)]
        changed += [bound.field for bound in machines] + _stamped_fields(type(instance))
        fields += [field for field in generated if not sources_of(field).isdisjoint(changed)]
    if fields:
        with row.writes.own_queries():
            instance.refresh_from_db(using=row.db, fields=[field.attname for field in fields])


@cache
def _generated_fields(model: type[Model]) -> list[AnyField]:
    return [field for field in model._meta.concrete_fields if field.generated]


def _save(row: LockedRow, bound: BoundMachine, names: list[str]) -> bool:
    """Call save(), and say whether it wrote the machine's columns."""
    if row.writes.save_observers(type(row.instance)) == "wrappers":
        row.writes.flush()  # A cached answer would not cause a flush.
    step_save = StepSave(row, bound, frozenset(names))
    token = _saving.set((step_save, *_saving.get()))
    try:
        with row.writes.flushing_first():
            row.instance.save(using=row.db, update_fields=names)
    finally:
        _saving.reset(token)
    return step_save.has_written_state
