"""Queries and bulk operations on rows with machines."""

from collections.abc import Callable, Collection, Iterable
from datetime import timedelta
from typing import Any, Self, TypeVar

from asgiref.sync import sync_to_async
from django.db import connections, models, transaction
from django.db.models.fields.json import KeyTransform

from django_statekit.charts.snapshot import known_path
from django_statekit.db import clock, select_sql
from django_statekit.db.querysets import all_rows
from django_statekit.retry import as_timedelta
from django_statekit.rows.bound_machine import BoundMachine, machine_of, machines_of
from django_statekit.rows.bulk import BulkResult, fit_all, send_to_all
from django_statekit.rows.deadline_fields import follow_update
from django_statekit.rows.send import SendRequest
from django_statekit.rows.state_data import entered_key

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
        bound = machine_of(self.model, field)
        send_request = SendRequest(bound, event, payload, actor, reason=reason, external=external)
        return send_to_all(self, send_request, progress)

    async def asend(self, event: str, payload: Any = None, **options: Any) -> BulkResult:
        return await sync_to_async(self.send)(event, payload, **options)

    send.alters_data = asend.alters_data = True  # type: ignore[attr-defined]
    send.queryset_only = asend.queryset_only = True  # type: ignore[attr-defined]

    def in_state(
        self, path: str, *, longer_than: timedelta | float | None = None, field: str | None = None
    ) -> Self:
        """Rows in a state, and optionally only those that entered it more than some time ago."""
        bound = machine_of(self.model, field)
        path = known_path(bound.machine.chart, path)
        rows = self.filter(**{f"{bound.name}__matches": path})
        if longer_than is None:
            return rows
        cutoff = (clock.estimate(self.db) - as_timedelta(longer_than)).timestamp()
        return rows.alias(statekit_entered=entered_at(bound, path)).filter(
            statekit_entered__lt=cutoff
        )

    def update(self, **kwargs: Any) -> int:
        """Also moves the timers that follow an updated field, in the same transaction."""
        followers = [b for b in machines_of(self.model) if not b.deadline_fields.isdisjoint(kwargs)]
        if not followers or self.query.is_sliced or self.query.combinator:
            return super().update(**kwargs)
        self._for_write = True
        rows = self.using(self.db).order_by()
        keys = {b: rows.values_list(b.model._meta.pk.attname, flat=True) for b in followers}
        with transaction.atomic(using=self.db):
            if connections[self.db].vendor == "sqlite":
                # It waits for its write lock only in a transaction that has not read yet.
                select_sql.select(self.db, self.model, self.model._meta.pk, [None], "wait")
            # The update may take rows out of the filter, and others may join it meanwhile.
            before = {bound: set(found.all()) for bound, found in keys.items()}
            count = super().update(**kwargs)
            for bound, found in keys.items():
                follow_update(self.db, bound, self.model, sorted(before[bound].union(found)))
        return count

    def bulk_create(
        self,
        objs: Iterable[M],
        batch_size: int | None = None,
        ignore_conflicts: bool = False,
        update_conflicts: bool = False,
        update_fields: Collection[str] | None = None,
        unique_fields: Collection[str] | None = None,
    ) -> list[M]:
        """Also starts the new rows, in the same transaction."""
        instances = list(objs)
        self._refuse_state_fields("bulk_create", update_fields or ())
        self._for_write = True
        returns_keys = connections[self.db].features.can_return_rows_from_bulk_insert
        hides_keys = (ignore_conflicts or not returns_keys) and not all(map(_has_key, instances))
        newer = _rows_after_now(self.model, self.db) if hides_keys else None
        with transaction.atomic(using=self.db):
            super().bulk_create(
                instances,
                batch_size,
                ignore_conflicts,
                update_conflicts,
                update_fields,
                unique_fields,
            )
            for bound in machines_of(self.model):
                by_key = {bound.key_of(i): i for i in filter(_has_key, instances)}
                keys = list(by_key)
                if newer is not None and len(keys) < len(instances):
                    unstarted = newer.filter(**{f"{bound.data_field.name}__version": 0})
                    keys += unstarted.values_list("pk", flat=True)
                for key, row in fit_all(self.db, bound, self.model, keys):
                    if isinstance(row, Exception):
                        raise row
                    if row and key in by_key:
                        row.copy_to(by_key[key])
        return instances

    def bulk_update(
        self, objs: Iterable[M], fields: Iterable[str], *args: Any, **kwargs: Any
    ) -> int:
        fields = list(fields)
        self._refuse_state_fields("bulk_update", fields)
        return super().bulk_update(objs, fields, *args, **kwargs)

    def _refuse_state_fields(self, method: str, names: Collection[str]) -> None:
        for bound in machines_of(self.model):
            if bound.name in names or bound.data_field.name in names:
                raise ValueError(
                    f'{method}() cannot write "{bound.name}": only events move a stored row. '
                    "Leave it out, and use send() on a queryset."
                )


def _has_key(instance: models.Model) -> bool:
    return instance.pk is not None and not hasattr(instance.pk, "resolve_expression")


def _rows_after_now(model: type[models.Model], db: str) -> models.QuerySet[Any]:
    """Narrows the search for rows that are about to be inserted without returning their keys."""
    rows, pk, connection = all_rows(model, db), model._meta.pk, connections[db]
    if not isinstance(pk, models.AutoField):
        return rows
    if connection.vendor == "postgresql":
        # A sequence can be behind the highest key, unlike the counters of other databases.
        with connection.cursor() as cursor:
            table = connection.ops.quote_name(model._meta.db_table)
            cursor.execute("SELECT nextval(pg_get_serial_sequence(%s, %s))", [table, pk.column])
            floor = cursor.fetchone()[0]
    else:
        floor = rows.aggregate(highest=models.Max("pk"))["highest"]
    return rows if floor is None else rows.filter(pk__gt=floor)


class _EnteredAt(KeyTransform):
    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        # Its JSON paths cannot name a key that holds a quotation mark.
        sql, params = compiler.compile(self.lhs)
        return f"(SELECT value FROM json_each({sql}) WHERE key = %s)", (*params, self.key_name)


def entered_at(bound: BoundMachine, path: str) -> KeyTransform:
    """When each row entered an active state, in seconds since the epoch."""
    return _EnteredAt(entered_key(path), KeyTransform("entered", bound.data_field.name))
