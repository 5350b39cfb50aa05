"""The model side of a machine: starting new rows, following deadline fields, and shortcuts."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

from django.db import models, transaction

from django_statekit.db.querysets import write_database
from django_statekit.rows.bound_machine import machine_of, machines_of
from django_statekit.rows.deadline_fields import follow_save
from django_statekit.rows.locked_row import row_in_step, run_or_queue
from django_statekit.rows.write_step import fit_to_chart
from django_statekit.tables import Entry

from .handle import Handle
from .queryset import StateQuerySet


class StateMachineMixin(models.Model):
    """For any model with a `StateField`. The shortcuts go to the first one."""

    objects = StateQuerySet.as_manager()

    # A step may skip this class's save_base(), which has nothing to do inside one.
    _save_is_transparent = True

    class Meta:
        abstract = True

    def save_base(
        self,
        raw: bool = False,
        force_insert: Any = False,
        force_update: bool = False,
        using: str | None = None,
        update_fields: Iterable[str] | None = None,
    ) -> None:
        db = using or write_database(self)
        save = partial(super().save_base, raw, force_insert, force_update, db, update_fields)
        if raw:
            save()
            return
        machines, attributes = machines_of(type(self)), vars(self)
        written = None if update_fields is None else set(update_fields)
        for bound in machines if self.pk is not None and force_insert is not True else ():
            if bound.writing_key not in attributes and (not written or bound.name in written):
                # Before Django's save begins, which an error would leave unusable.
                bound.field.refuse_assignment(self, db)  # type: ignore[attr-defined]
        followers = [
            b
            for b in machines
            if b.deadline_fields and (not written or b.deadline_fields & written)
        ]
        may_insert = bool(force_insert) or (not written and _may_be_new(self, db))
        before = (attributes.copy(), self._state.adding, self._state.db) if may_insert else None
        try:
            with transaction.atomic(using=db) if may_insert or followers else nullcontext():
                save()
                for bound in machines:
                    data, row = (
                        attributes.get(bound.data_field.attname),
                        row_in_step(db, bound, self),
                    )
                    if row and row.instance is self and bound.writing_key not in attributes:
                        row.note_save(written)
                    # An entry action may save the row that it is starting.
                    if data and data.get("version") == 0 and not row:
                        run_or_queue(db, bound, self, partial(fit_to_chart, bound=bound))
                    elif bound in followers:
                        follow_save(db, bound, self)
                before = None
        except BaseException:
            if before:
                # The INSERT was rolled back, so the instance must not think that it has a row.
                values, self._state.adding, self._state.db = before
                attributes.update(values)
            raise

    save_base.alters_data = True  # type: ignore[attr-defined]

    def refresh_from_db(
        self,
        using: str | None = None,
        fields: Iterable[str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        machines = machines_of(type(self))
        if fields is not None:
            # The two columns only make sense together.
            fields = list(fields)
            machines = [b for b in machines if b.name in fields or b.data_field.name in fields]
            fields += [field.name for b in machines for field in (b.field, b.data_field)]
        super().refresh_from_db(using, fields, *args, **kwargs)
        for bound in machines:
            vars(self).pop(bound.loaded_key, None)

    def send(self, event: str, payload: Any = None, **options: Any) -> Entry | None:
        return _first(self).send(event, payload, **options)

    async def asend(self, event: str, payload: Any = None, **options: Any) -> Entry | None:
        return await _first(self).asend(event, payload, **options)

    send.alters_data = asend.alters_data = True  # type: ignore[attr-defined]

    def can(self, event: str, payload: Any = None, **options: Any) -> bool:
        return _first(self).can(event, payload, **options)


def _first(instance: models.Model) -> Handle:
    return Handle(machine_of(type(instance)), instance)


def _may_be_new(instance: models.Model, db: str) -> bool:
    """False only for an instance that still has the key and database that it was loaded with."""
    if instance._state.adding or instance.pk is None or instance._state.db != db:
        return True
    return any(
        (vars(instance).get(b.data_field.attname) or {}).get("row") != b.object_id(instance)
        for b in machines_of(type(instance))
    )
