"""The model side of a machine: starting new rows, safe saves, and shortcuts."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self, Unpack

from django.apps import apps
from django.db import models, transaction
from django.db.models.signals import class_prepared, pre_save
from django.dispatch import receiver

from django_statekit.db.querysets import write_database
from django_statekit.db.save_hooks import HookedModel, Names, Save, self_setting_fields
from django_statekit.rows import baseline, ordinary_saves, raw_saves
from django_statekit.rows.bound_machine import machine_of, machines_of
from django_statekit.rows.locked_row import row_in_step, run_or_queue
from django_statekit.rows.notify_parents import may_leave_parent, notifying_save
from django_statekit.rows.save_row import step_save_of
from django_statekit.rows.write_step import fit_to_chart

from .children import link_children
from .handle import AdviceOptions, EntryUnlessQueued, EventT, Handle, SendOptions
from .managers import add_state_methods

if TYPE_CHECKING:
    from .managers import DefaultManager


class _Takes(Protocol[EventT]):
    """Gives the shortcuts the event names with which a model annotates its handle."""

    @property
    def state_machine(self) -> Handle[EventT, Any]: ...


class StateMachineMixin(HookedModel):
    """For any model with a `StateField`. The shortcuts go to the first one."""

    if TYPE_CHECKING:
        # Declared for real, it would displace the manager of any base that comes later.
        objects = DefaultManager()
        state_machine: Handle[Any, Any]
    else:
        # Pyright would reject every `Meta` that does not extend this one.
        class Meta:
            abstract = True

    @classmethod
    def from_db(
        cls, db: str | None, field_names: Collection[str], values: Collection[Any], **options: Any
    ) -> Self:
        instance = super().from_db(db, field_names, values, **options)
        baseline.note_loaded(instance, field_names, values)
        return instance

    def save_base(
        self,
        raw: bool = False,
        force_insert: Any = False,
        force_update: bool = False,
        using: str | None = None,
        update_fields: Iterable[str] | None = None,
    ) -> None:
        db = using or write_database(self)
        names = None if update_fields is None else frozenset(update_fields)
        if step_save := step_save_of(self):
            names = step_save.with_changed(names)
        elif not raw and self.pk is not None and force_insert is not True:
            # Before Django's save begins, which an error would leave unusable.
            ordinary_saves.refuse_assigned_states(self, db, names)
        save = partial(super().save_base, raw, force_insert, force_update, db, names)
        if raw or step_save:
            save()
        elif force_insert or (names is None and not ordinary_saves.knows_row(self, db)):
            _insert(self, db, save)
        else:
            if pre_save.has_listeners(type(self)) or self_setting_fields(type(self)):
                ordinary_saves.with_current_row(self, db, names, save)
            else:
                save()
            _start(self, db)  # If the row had been deleted, Django has inserted it again.

    save_base.alters_data = True  # type: ignore[attr-defined]

    def _around_table(
        self, save: Save, table: type[models.Model], db: str, names: Names, raw: bool
    ) -> bool:
        save_table = raw_saves.save_table if raw else ordinary_saves.save_table
        if not may_leave_parent(self, table, names):
            return save_table(self, save, table, db, names)
        with notifying_save(self, table, db, raw):
            return save_table(self, save, table, db, names)

    _around_update = ordinary_saves.update_table  # type: ignore[assignment]

    def refresh_from_db(
        self,
        using: str | None = None,
        fields: Iterable[str] | None = None,
        from_queryset: models.QuerySet[Any] | None = None,
        **options: Any,
    ) -> None:
        machines = machines_of(type(self))
        if fields is not None:
            # The two columns only make sense together.
            fields = list(fields)
            machines = [b for b in machines if b.name in fields or b.data_field.name in fields]
            fields += [field.name for b in machines for field in (b.field, b.data_field)]
        if from_queryset is not None:  # An override in a later base may not take it.
            options["from_queryset"] = from_queryset
        super().refresh_from_db(using, fields, **options)
        for bound in machines:
            vars(self).pop(bound.loaded_key, None)
        baseline.note_refreshed(self, fields, from_queryset)

    def validate_unique(self, exclude: Collection[str] | None = None) -> None:
        super().validate_unique(_without_states(self, exclude))

    def validate_constraints(self, exclude: Collection[str] | None = None) -> None:
        super().validate_constraints(_without_states(self, exclude))

    def send(
        self: _Takes[EventT], event: EventT, payload: Any = None, **options: Unpack[SendOptions]
    ) -> EntryUnlessQueued:
        return _first(self).send(event, payload, **options)

    async def asend(
        self: _Takes[EventT], event: EventT, payload: Any = None, **options: Unpack[SendOptions]
    ) -> EntryUnlessQueued:
        return await _first(self).asend(event, payload, **options)

    send.alters_data = asend.alters_data = True  # type: ignore[attr-defined]

    def can(
        self: _Takes[EventT], event: EventT, payload: Any = None, **options: Unpack[AdviceOptions]
    ) -> bool:
        return _first(self).can(event, payload, **options)

    async def acan(
        self: _Takes[EventT], event: EventT, payload: Any = None, **options: Unpack[AdviceOptions]
    ) -> bool:
        return await _first(self).acan(event, payload, **options)


@receiver(class_prepared)
def _prepare(sender: type[models.Model], **kwargs: Any) -> None:
    if issubclass(sender, StateMachineMixin):
        add_state_methods(sender)
        ordinary_saves.refresh_before_save(sender)
        if apps.ready and sender._meta.apps is apps:
            key = (sender._meta.app_label, sender.__name__.lower())
            apps.lazy_model_operation(link_children, key)


def _first(instance: Any) -> Handle:
    return Handle(machine_of(type(instance)), instance)


def _without_states(instance: models.Model, exclude: Collection[str] | None) -> set[str]:
    """A form excludes the fields that it lacks, which would skip every constraint on a state."""
    return set(exclude or ()).difference(bound.name for bound in machines_of(type(instance)))


def _insert(instance: models.Model, db: str, save: partial[None]) -> None:
    """Save what may be a new row, and start its machines in the same transaction."""
    before = vars(instance).copy(), vars(instance._state).copy()
    try:
        with transaction.atomic(using=db):
            save()
            _start(instance, db)
            before = ({}, {})  # An error from here on is that of a callback, after the commit.
    except BaseException:
        if before[0]:
            # The INSERT was rolled back, so the instance must not think that it has a row.
            vars(instance).update(before[0])
            instance._state.__dict__ = before[1]
        raise


def _start(instance: models.Model, db: str) -> None:
    for bound in machines_of(type(instance)):
        data = vars(instance).get(bound.data_field.attname)
        # An entry action may save the row that it is starting.
        if data and data.get("version") == 0 and not row_in_step(db, bound, instance):
            run_or_queue(db, bound, instance, partial(fit_to_chart, bound=bound))
