"""Queries and bulk operations on rows with machines."""

from collections.abc import Callable, Collection, Iterable
from datetime import timedelta
from typing import Any, Self, TypeVar

from asgiref.sync import sync_to_async
from django.db import models, transaction
from django.db.models.fields.json import KeyTransform

from django_statekit.charts.snapshot import known_path
from django_statekit.retry import as_timedelta
from django_statekit.runtime import clock
from django_statekit.runtime.binding import Binding, all_rows, binding_of, bindings_of
from django_statekit.runtime.bulk import BulkResult, complete_all, send_to_all
from django_statekit.runtime.record import entered_key
from django_statekit.runtime.sending import Command

M = TypeVar("M", bound=models.Model)


class StateQuerySet(models.QuerySet[M]):
    def send(
        self,
        event: str,
        payload: Any = None,
        *,
        actor: Any = None,
        reason: str = "",
        field: str | None = None,
        progress: Callable[[BulkResult], object] | None = None,
        external: bool = False,
    ) -> BulkResult:
        """Send an event to every row. `progress` is given the totals so far after each chunk."""
        binding = binding_of(self.model, field)
        command = Command(binding, event, payload, actor, reason=reason, external=external)
        return send_to_all(self, command, progress)

    async def asend(self, event: str, payload: Any = None, **options: Any) -> BulkResult:
        return await sync_to_async(self.send)(event, payload, **options)

    send.alters_data = asend.alters_data = True  # type: ignore[attr-defined]
    send.queryset_only = asend.queryset_only = True  # type: ignore[attr-defined]

    def in_state(
        self, path: str, *, longer_than: timedelta | float | None = None, field: str | None = None
    ) -> Self:
        """Rows in a state, and optionally only those that entered it more than some time ago."""
        binding = binding_of(self.model, field)
        path = known_path(binding.machine.chart, path)
        rows = self.filter(**{f"{binding.name}__matches": path})
        if longer_than is None:
            return rows
        cutoff = (clock.estimate(self.db) - as_timedelta(longer_than)).timestamp()
        return rows.alias(statekit_entered=entered_at(binding, path)).filter(
            statekit_entered__lt=cutoff
        )

    def bulk_create(self, objs: Iterable[M], *args: Any, **kwargs: Any) -> list[M]:
        """Also starts the new rows, in the same transaction."""
        instances = list(objs)
        bindings = bindings_of(self.model)
        self._refuse_state_fields("bulk_create", kwargs.get("update_fields") or ())
        self._for_write = True
        everything = all_rows(self.model, self.db)
        with transaction.atomic(using=self.db):
            keyless = any(instance.pk is None for instance in instances)
            highest = everything.aggregate(highest=models.Max("pk"))["highest"] if keyless else None
            super().bulk_create(instances, *args, **kwargs)
            for binding in bindings:
                by_key = {binding.key_of(instance): instance for instance in instances}
                keys = [key for key in by_key if key is not None]
                if None in by_key:
                    # MySQL, and any database that is ignoring conflicts, returns no keys.
                    new = everything.filter(**{f"{binding.data_field.name}__version": 0})
                    new = new if highest is None else new.filter(pk__gt=highest)
                    keys += new.values_list("pk", flat=True)
                for key, row in complete_all(self.db, binding, self.model, keys):
                    if isinstance(row, Exception):
                        raise row
                    if key in by_key:
                        row.copy_to(by_key[key])
        return instances

    def bulk_update(
        self, objs: Iterable[M], fields: Iterable[str], *args: Any, **kwargs: Any
    ) -> int:
        fields = list(fields)
        self._refuse_state_fields("bulk_update", fields)
        return super().bulk_update(objs, fields, *args, **kwargs)

    def _refuse_state_fields(self, method: str, names: Collection[str]) -> None:
        for binding in bindings_of(self.model):
            if binding.name in names or binding.data_field.name in names:
                raise ValueError(
                    f'{method}() cannot write "{binding.name}": only events move a stored row. '
                    "Leave it out, and use send() on a queryset."
                )


def entered_at(binding: Binding, path: str) -> KeyTransform:
    """When each row entered an active state, in seconds since the epoch."""
    return KeyTransform(entered_key(path), KeyTransform("entered", binding.data_field.name))
