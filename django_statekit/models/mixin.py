"""The model side of a machine: starting new rows, following deadline fields, and shortcuts."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

from django.db import models, transaction

from django_statekit.runtime.binding import binding_of, bindings_of, write_database
from django_statekit.runtime.commit import complete
from django_statekit.runtime.following import follow_save
from django_statekit.runtime.row import row_in_step
from django_statekit.runtime.sending import under_lock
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
        bindings, attributes = bindings_of(type(self)), vars(self)
        written = None if update_fields is None else set(update_fields)
        for binding in bindings if self.pk is not None and force_insert is not True else ():
            if binding.writing_key not in attributes and (not written or binding.name in written):
                # Before Django's save begins, which an error would leave unusable.
                binding.field.refuse_assignment(self, db)  # type: ignore[attr-defined]
        followers = [b for b in bindings if b.followed and (not written or b.followed & written)]
        may_insert = bool(force_insert) or (not written and _may_be_new(self, db))
        before = (attributes.copy(), self._state.adding, self._state.db) if may_insert else None
        try:
            with transaction.atomic(using=db) if may_insert or followers else nullcontext():
                save()
                for binding in bindings:
                    data, row = (
                        attributes.get(binding.data_field.attname),
                        row_in_step(db, binding, self),
                    )
                    if row and row.instance is self and binding.writing_key not in attributes:
                        row.note_save(written)
                    # An entry action may save the row that it is starting.
                    if data and data.get("version") == 0 and not row:
                        under_lock(db, binding, self, partial(complete, binding=binding))
                    elif binding in followers:
                        follow_save(db, binding, self)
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
        bindings = bindings_of(type(self))
        if fields is not None:
            # The two columns only make sense together.
            fields = list(fields)
            bindings = [b for b in bindings if b.name in fields or b.data_field.name in fields]
            fields += [field.name for b in bindings for field in (b.field, b.data_field)]
        super().refresh_from_db(using, fields, *args, **kwargs)
        for binding in bindings:
            vars(self).pop(binding.loaded_key, None)

    def send(self, event: str, payload: Any = None, **options: Any) -> Entry | None:
        return _first(self).send(event, payload, **options)

    async def asend(self, event: str, payload: Any = None, **options: Any) -> Entry | None:
        return await _first(self).asend(event, payload, **options)

    send.alters_data = asend.alters_data = True  # type: ignore[attr-defined]

    def can(self, event: str, payload: Any = None, **options: Any) -> bool:
        return _first(self).can(event, payload, **options)


def _first(instance: models.Model) -> Handle:
    return Handle(binding_of(type(instance)), instance)


def _may_be_new(instance: models.Model, db: str) -> bool:
    """False only for an instance that still has the key and database that it was loaded with."""
    if instance._state.adding or instance.pk is None or instance._state.db != db:
        return True
    return any(
        (vars(instance).get(b.data_field.attname) or {}).get("row") != b.object_id(instance)
        for b in bindings_of(type(instance))
    )
