"""The model side of a machine: starting new rows, following deadline fields, and shortcuts."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from django.db import models, transaction

from django_statekit.charts.errors import Stranded
from django_statekit.runtime.binding import Binding, binding_of, bindings_of, write_database
from django_statekit.runtime.commit import complete
from django_statekit.runtime.row import LockedRow, lock_row, row_in_step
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
        bindings = bindings_of(type(self))
        if raw:
            save()
            return
        written = None if update_fields is None else set(update_fields)
        may_insert = self._state.adding or self.pk is None or bool(force_insert)
        for binding in bindings:
            stepping = binding.writing_key in vars(self)
            if (
                not stepping
                and self.pk is not None
                and (written is None or binding.name in written)
            ):
                # Before Django's save begins, which an error would leave unusable.
                binding.field.refuse_assignment(self, db)  # type: ignore[attr-defined]
        followers = [
            b for b in bindings if b.followed and (written is None or b.followed & written)
        ]
        before = vars(self).copy(), self._state.adding
        try:
            with transaction.atomic(using=db) if may_insert or followers else nullcontext():
                save()
                for binding in bindings:
                    data = vars(self).get(binding.data_field.attname)
                    if data and data.get("version") == 0:
                        under_lock(db, binding, self, partial(complete, binding=binding))
                    elif binding in followers:
                        _follow(db, binding, self)
                before = vars(self).copy(), False
        except BaseException:
            if may_insert:
                # The INSERT was rolled back, so the instance must not think that it has a row.
                vars(self).update(before[0])
                self._state.adding = before[1]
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


def _follow(db: str, binding: Binding, instance: models.Model) -> None:
    """Set the row's `At` timers from the values that a save has just stored."""

    def rearm(row: LockedRow) -> None:
        with suppress(Stranded):
            complete(row, binding)

    def reread(row: LockedRow) -> None:
        row.reload()
        rearm(row)

    if (row := row_in_step(db, binding, instance)) is None:
        with lock_row(db, binding, type(instance), binding.key_of(instance)) as row:
            rearm(row)
        row.writes.flush()
    elif row.instance is not instance or binding is not row.binding:
        row.queued.append(reread)
