"""Queries and bulk operations on rows with machines."""

from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import date, timedelta
from itertools import product
from typing import Any, Self, TypedDict, TypeVar, Unpack

from asgiref.sync import sync_to_async
from django.db import connections, models, transaction
from django.db.models.fields.json import KeyTransform

from django_statekit.changes.paths import entered_key
from django_statekit.charts.names import plain
from django_statekit.charts.snapshot import known_path
from django_statekit.db import clock, select_sql
from django_statekit.db.querysets import all_rows, among, chunks, distinct_values, mark_for_writing
from django_statekit.retry import as_timedelta
from django_statekit.rows.assignments import assigned_to
from django_statekit.rows.baseline import is_in, note_saved, note_stored, set_baseline
from django_statekit.rows.bound_machine import BoundMachine, machine_of, machines_of, machines_on
from django_statekit.rows.bulk import BulkResult, fit_all, send_to_all
from django_statekit.rows.child_relations import Relation
from django_statekit.rows.notify_parents import notify_old_parents, relations_of_child
from django_statekit.rows.send import SendRequest

from .history import state_of_each_row_at

M = TypeVar("M", bound=models.Model)


class _SendOptions(TypedDict, total=False):
    actor: Any
    reason: str
    field: str | None
    progress: Callable[[BulkResult], object] | None
    external: bool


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

    async def asend(
        self, event: str, payload: Any = None, **options: Unpack[_SendOptions]
    ) -> BulkResult:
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

    def assigned_to(self, user: Any, *, event: str | None = None, field: str | None = None) -> Self:
        """Rows whose state handles an event that is assigned to the user, in any machine."""
        return assigned_to(self, machines_on(self.model, field), user, plain(event))

    def with_state_at(self, moment: date | models.F, *, field: str | None = None) -> Self:
        """Annotate `state_at`: each row's value at a moment, or None before its history begins."""
        return self.annotate(state_at=state_of_each_row_at(machine_of(self.model, field), moment))

    def update(self, **kwargs: Any) -> int:
        """Also adopts an updated state, moves deadlines and tells parents, in one transaction."""
        affected, left = _affected_by(self.model, kwargs), _parents_in(self.model, kwargs)
        if not (affected or left) or self.query.is_sliced or self.query.combinator:
            return super().update(**kwargs)
        mark_for_writing(self)
        db, pk = self.db, self.model._meta.pk
        own_keys = [bound.model._meta.pk.attname for bound in affected]
        columns = list(dict.fromkeys([pk.attname, *own_keys]))  # Django 5.2.0 drops repeats.
        with transaction.atomic(using=db):
            select_sql.lock_database(db, self.model)
            found = distinct_values(self.using(db), *columns)
            rows = self
            if connections[db].features.has_select_for_update:
                # A row that joins the filter meanwhile would be updated and not noticed.
                rows = among(self.using(db), pk, [keys[0] for keys in found])  # type: ignore[assignment]
            notify_old_parents(db, left, [keys[0] for keys in found])
            count = super(StateQuerySet, rows).update(**kwargs)
            for bound, number in zip(affected, map(columns.index, own_keys), strict=True):
                for _ in fit_all(db, bound, self.model, sorted(keys[number] for keys in found)):
                    pass
        self._result_cache = None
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
        mark_for_writing(self)
        returns_keys = connections[self.db].features.can_return_rows_from_bulk_insert
        hides_keys = (ignore_conflicts or not returns_keys) and not all(map(_has_key, instances))
        newer = _rows_after_now(self.model, self.db) if hides_keys else None
        with transaction.atomic(using=self.db):
            if update_conflicts and (left := _parents_in(self.model, update_fields or ())):
                select_sql.lock_database(self.db, self.model)
                moving = _conflicting_keys(self.model, self.db, instances, unique_fields)
                notify_old_parents(self.db, left, list(moving))
            super().bulk_create(
                instances,
                batch_size,
                ignore_conflicts,
                update_conflicts,
                update_fields,
                unique_fields,
            )
            for instance in instances:
                note_stored(instance, None, is_whole=False)
            for bound in machines_of(self.model):
                by_key = {bound.key_of(i): i for i in filter(_has_key, instances)}
                keys = list(by_key)
                if newer is not None and len(keys) < len(instances):
                    unstarted = newer.filter(**{f"{bound.data_field.name}__version": 0})
                    keys += unstarted.values_list("pk", flat=True)
                if update_conflicts and bound in _affected_by(self.model, update_fields or ()):
                    keys += _conflicting_keys(self.model, self.db, instances, unique_fields)
                for key, row in fit_all(self.db, bound, self.model, keys):
                    if key in by_key:
                        instance = by_key[key]
                        if ignore_conflicts or update_conflicts:
                            set_baseline(instance, row.first_read)  # Its values may be unsaved.
                        row.copy_to(instance)
        return instances

    def bulk_update(
        self, objs: Iterable[M], fields: Iterable[str], *args: Any, **kwargs: Any
    ) -> int:
        fields = list(fields)
        self._refuse_state_fields("bulk_update", fields)
        instances = list(objs)
        count = super().bulk_update(instances, fields, *args, **kwargs)
        for instance in instances:
            note_saved(instance, self.db, fields, is_whole=False)
        return count

    def _refuse_state_fields(self, method: str, names: Collection[str]) -> None:
        for bound in machines_of(self.model):
            if bound.name in names or bound.data_field.name in names:
                raise ValueError(
                    f'{method}() cannot write "{bound.name}": only events move a stored row. '
                    "Leave it out, and use send() on a queryset."
                )


def _affected_by(model: type[models.Model], names: Collection[str]) -> list[BoundMachine]:
    """The machines whose state or deadlines change with these fields."""
    return [
        bound
        for bound in machines_of(model)
        if any(is_in(field, names) for field in (bound.field, *bound.deadline_sources))
    ]


def _parents_in(model: type[models.Model], names: Collection[str]) -> list[Relation]:
    """The `Children` that a row can leave through a change to these fields."""
    relations = (each for each in relations_of_child(model) if issubclass(model, each.model))
    return [relation for relation in relations if is_in(relation.foreign_key, names)]


def _conflicting_keys(
    model: type[models.Model], db: str, instances: list[Any], unique_fields: Collection[str] | None
) -> Iterator[Any]:
    """The rows that an upsert may have updated. An instance's own key need not be its row's."""
    meta = model._meta
    groups: list[Any] = [unique_fields]
    if not unique_fields:  # MySQL takes a conflict on any unique index.
        groups = [[field.name] for field in meta.concrete_fields if field.unique]
        groups += [*meta.unique_together, *(each.fields for each in meta.total_unique_constraints)]
    for names, chunk in product(groups, chunks(instances)):
        columns = ("pk" if name == "pk" else meta.get_field(name).attname for name in names)  # type: ignore[union-attr]
        values = {f"{column}__in": [getattr(each, column) for each in chunk] for column in columns}
        yield from all_rows(model, db).filter(**values).values_list("pk", flat=True)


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
