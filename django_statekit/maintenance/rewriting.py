"""Rewriting one machine's stored rows and jobs, a chunk to a transaction.

SQL only narrows the search. Names are compared here, as MySQL ignores case, accents and spaces.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from datetime import datetime
from functools import cache, cached_property
from typing import Any
from uuid import UUID

from django.db import connections, router, transaction
from django.db.models import CharField, Count, Field, Func, Model, Q, QuerySet

from django_statekit.changes.base import PAYLOAD, Change, Data, StoredJob
from django_statekit.changes.history import NO_HISTORY, ChartHistory
from django_statekit.changes.log import APPLIED, applied_to, convert_row, marked
from django_statekit.changes.paths import active_paths
from django_statekit.changes.states import MoveState
from django_statekit.charts.nodes import owner_of
from django_statekit.db import select_sql
from django_statekit.db.querysets import all_rows, among, chunks, pages
from django_statekit.lifecycle import rules
from django_statekit.rows import job_changes
from django_statekit.rows.job_conversion import chart_of
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.rows.state_data import STAMP, new_stamp
from django_statekit.tables import Entry, FittedChart, Job, RenamedState

from .history_names import note_rename

Progress = Callable[[str], object]
RowEdit = Callable[[PendingWrites, Any, str, Data], tuple[str, Data]]
RowFunction = Callable[[str, Data], tuple[str, Data]]


def has_table(db: str, model: type[Model]) -> bool:
    tables = connections[db].introspection.table_names(include_views=True)
    return router.allow_migrate_model(db, model) and model._meta.db_table in tables


def has_columns(db: str, model: type[Model], fields: Iterable["Field[Any, Any]"]) -> bool:
    if not has_table(db, model):
        return False
    with connections[db].cursor() as cursor:
        found = connections[db].introspection.get_table_description(cursor, model._meta.db_table)
    return {field.column for field in fields} <= {column.name for column in found}


def unfinished_jobs(db: str) -> QuerySet[Job]:
    return all_rows(Job, db).filter(lane__in=Job.Lane.values)


def change_job(writes: PendingWrites, job: Job, now: datetime, **changes: Any) -> None:
    """A parked job becomes runnable. The sweep finds it: a migration leaves the broker alone."""
    if job.status == Job.Status.PARKED:
        changes.update(status=Job.Status.PENDING, due_at=now, last_error="")
    writes.change_job(job, **changes)


def cancel_job(writes: PendingWrites, job: Job, now: datetime) -> None:
    """A compensation is still owed, and a timer's job goes when its row is fitted."""
    if job.kind in (Job.Kind.INVOCATION, Job.Kind.JOIN):
        job_changes.store(writes, job, rules.discard(job.state, now))


class StoredMachine:
    """One `StateField` on one database. Its model may be a migration's."""

    def __init__(self, db: str, field: "Field[Any, Any]", progress: Progress | None = None) -> None:
        self.db, self.field, self.model, self.progress = db, field, field.model, progress
        self.pk = self.model._meta.pk
        self.label = f"{self.model._meta.label_lower}.{field.name}"
        self.rows = all_rows(self.model, db)

    @cached_property
    def data(self) -> Any:
        return self.model._meta.get_field(f"{self.field.name}_data")

    @cached_property
    def has_rows(self) -> bool:
        return has_columns(self.db, self.model, [self.field, self.data])

    @cached_property
    def has_jobs(self) -> bool:
        # On a new database, the project's migrations may run before the library's.
        return has_table(self.db, Job)

    def count_by_value(self) -> Counter[str]:
        return self._count(self.rows, self.field.attname)

    def _count(self, rows: QuerySet[Any], name: str) -> Counter[str]:
        columns: list[str | Func] = [name]
        if connections[self.db].vendor == "mysql":
            # Otherwise "Paid" is counted with "paid".
            columns.append(Func(name, function="HEX", output_field=CharField()))
        counts: Counter[str] = Counter()
        for value, *_, count in rows.order_by().values_list(*columns).annotate(n=Count("*")):
            # A column that is about to be converted still holds numbers.
            counts["" if value is None else str(value)] += count
        return counts

    def rows_where(self, is_wanted: Callable[[str], bool]) -> Iterator[QuerySet[Any]]:
        """The rows whose state column passes the test."""
        name = self.field.attname
        for values in chunks(list(filter(is_wanted, self.count_by_value()))):
            is_null = Q(**{f"{name}__isnull": True}) if "" in values and self.field.null else Q()
            yield self.rows.filter(Q(**{f"{name}__in": values}) | is_null)

    def read(self, doing: str, groups: Iterable[QuerySet[Any]], *columns: Any) -> Iterator[Any]:
        """Pages of each row's key and `columns`, with progress."""
        done = 0
        for rows in groups:
            for page in pages(rows, [rows.model._meta.pk.attname], *columns):
                yield page
                done += len(page)
                if self.progress:
                    self.progress(f"{self.label}: {doing}, {done:,} so far")

    def jobs(self) -> QuerySet[Job]:
        """Its unfinished jobs, and all messages, since any of them may be addressed to it."""
        own = Q(machine=self.label) if self.has_rows else Q()
        return unfinished_jobs(self.db).filter(own | Q(kind=Job.Kind.MESSAGE))

    def rewrite_rows(self, keys: Sequence[Any], convert: RowFunction) -> None:
        self.edit_rows(keys, lambda writes, key, value, data: convert(value, data))

    def edit_rows(self, keys: Sequence[Any], edit: RowEdit) -> None:
        """`edit` returns the row's state and data: the same objects if they are to stay."""

        def write(writes: PendingWrites, key: Any, old_value: Any, old_data: Any) -> None:
            old_value, old_data = old_value or "", old_data or {}
            try:
                value, data = edit(writes, key, old_value, old_data)
            except Exception as error:
                error.add_note(f"While converting {self.label} {key}.")
                raise
            columns: dict[str, Any] = {} if value == old_value else {self.field.name: value}
            if data and (columns or data is not old_data):
                columns[self.data.name] = data | {STAMP: new_stamp()}
            if columns:
                writes.change(self.model, key, columns)

        self._each_locked(self.rows, keys, [self.field.attname, self.data.attname], write)

    def _each_locked(
        self,
        rows: QuerySet[Any],
        keys: Sequence[Any],
        columns: Sequence[str],
        work: Callable[..., None],
        skip_locked: bool = False,
    ) -> None:
        """Calls `work` with the pending writes, each row's key and its columns."""
        features, pk = connections[self.db].features, rows.model._meta.pk
        locked = rows.order_by(pk.attname).select_for_update(
            skip_locked=skip_locked and features.has_select_for_update_skip_locked,
            no_key=features.has_select_for_no_key_update,
        )
        for chunk in chunks(keys):
            with transaction.atomic(using=self.db):
                select_sql.lock_database(self.db, rows.model)
                writes = PendingWrites(self.db)
                for found in among(locked, pk, chunk).values_list(pk.attname, *columns):
                    work(writes, *found)
                writes.flush()

    def rewrite_jobs(
        self, jobs: QuerySet[Job], change: Callable[[PendingWrites, Job, datetime], object]
    ) -> None:
        def rewrite(ids: Sequence[UUID], lock: select_sql.Lock) -> set[UUID]:
            with job_changes.locked_jobs(self.db, ids, lock) as (writes, locked, now):
                for job in locked:
                    change(writes, job, now)
            return {job.id for job in locked}

        for page in self.read("converting jobs", [jobs] if self.has_jobs else []):
            for ids in chunks([job_id for (job_id,) in page]):
                # Waiting for one job while holding others could deadlock with a batch of steps.
                for busy in set(ids) - rewrite(ids, "skip"):
                    rewrite([busy], "wait")

    def _rename_timers(self, name: str, convert: Callable[[StoredJob], StoredJob]) -> None:
        """Most jobs are timers that are alike, and need no instance. It leaves any that is busy."""
        timers = all_rows(Job, self.db).filter(
            machine=self.label, kind=Job.Kind.TIMER, status=Job.Status.PENDING, name=name
        )

        @cache
        def columns(stored_name: str, mark: str) -> dict[str, Any]:
            job = convert(StoredJob(Job.Kind.TIMER, stored_name, {APPLIED: mark} if mark else {}))
            return {"name": job.name, "data": job.data}

        def write(writes: PendingWrites, job_id: UUID, stored_name: str, data: Data) -> None:
            if data.keys() <= {APPLIED}:
                writes.change(Job, job_id, columns(stored_name, data.get(APPLIED, "")))

        for page in self.read("converting timers", [timers]):
            ids = [job_id for (job_id,) in page]
            self._each_locked(
                all_rows(Job, self.db), ids, ["name", "data"], write, skip_locked=True
            )

    def apply(self, change: Change, history: ChartHistory = NO_HISTORY) -> None:
        """`history` ends with the change, unless it is too early for rows to keep a record."""
        log = history.log if history.outline else None

        def row(value: str, data: Data) -> tuple[str, Data]:
            missing = log.missing(data) if log and data.keys() & {"format", APPLIED} else [change]
            # A row with no data has had every earlier change that could apply to it.
            moved, converted = convert_row(missing, value, data)
            if moved == value and converted == data:
                return value, data
            return moved, log.marked(converted) if log and converted else converted

        # Without a record, an interrupted conversion could not be taken up again.
        with nullcontext() if log or change.is_repeatable else transaction.atomic(using=self.db):
            self._convert(change, history, row, log.job if log else change.job)

    def unapply(self, change: Change, history: ChartHistory) -> None:
        undo, ids = change.reverse(), set(list(history.log.changes)[-1:])

        def is_due(data: Data) -> bool:
            return undo.is_repeatable or ids <= applied_to(data)

        def unmarked(data: Data) -> Data:
            return marked(data, applied_to(data) - ids) if ids & applied_to(data) else data

        def row(value: str, data: Data) -> tuple[str, Data]:
            moved, undone = convert_row([undo] if is_due(data) else [], value, data)
            return moved, unmarked(data if undone == data else undone)

        def job(stored: StoredJob) -> StoredJob:
            undone = undo.job(stored) if is_due(stored.data) else stored
            return undone._replace(data=unmarked(undone.data))

        # So that rows are fitted if the change is applied again.
        if has_table(self.db, FittedChart):
            for chart in all_rows(FittedChart, self.db).filter(pk=self.label):
                chart.details = unmarked(chart.details)
                chart.save(update_fields=["details"])
        # Old code refuses whatever still names a change to values, even one with no reverse.
        is_blank = change.scope and not undo.scope
        self._convert(undo, history, row, job, searched=change if is_blank else undo)

    def _convert(
        self,
        change: Change,
        history: ChartHistory,
        row: RowFunction,
        job: Callable[[StoredJob], StoredJob],
        searched: Change | None = None,
    ) -> None:
        def convert_job(writes: PendingWrites, found: Job, now: datetime) -> None:
            if chart_of(found.kind, found.machine, found.data) != self.label:
                return
            stored = StoredJob(found.kind, found.name, found.data)
            if (converted := job(stored)) != stored:
                change_job(writes, found, now, name=converted.name, data=converted.data)
            if change.cancels(found.name):
                cancel_job(writes, found, now)

        searched = searched or change
        if self.has_rows:
            groups = [*self.rows_where(searched.affects), *self._elsewhere(searched, history)]
            for page in self.read("converting rows", groups):
                self.rewrite_rows([key for (key,) in page], row)
        if searched.scope:
            self.rewrite_jobs(self.jobs().exclude(kind=Job.Kind.TIMER), convert_job)
        elif self.has_jobs:
            jobs = self.jobs()
            names = self._count(jobs.exclude(kind=Job.Kind.MESSAGE), "name")
            touched = [n for n in names if change.work_name(n) != n or change.cancels(n)]
            for name in touched:
                self._rename_timers(name, job)
            for chunk in chunks(touched):
                self.rewrite_jobs(jobs.filter(name__in=chunk), convert_job)
        # If the table is missing, the migration that makes it catches up.
        if isinstance(change, MoveState) and has_table(self.db, RenamedState):
            tables = all_rows(Entry, self.db), all_rows(RenamedState, self.db)
            note_rename(*tables, self.label, change)

    def holding(self, *keys: str) -> QuerySet[Any]:
        return self.rows.filter(**{f"{self.data.name}__has_any_keys": keys})

    def _elsewhere(self, change: Change, history: ChartHistory) -> list[QuerySet[Any]]:
        """The rows that a change may affect whichever state they are in."""
        outline = history.outline
        if isinstance(change, MoveState) and (not outline or outline.has_memory()):
            return [self.holding("history", "ticks")]
        if change.scope != PAYLOAD:
            return []
        if not outline or outline.defers():
            return [self.holding("deferred", "invocations")]
        calling = set(map(owner_of, outline.invocations()))
        return list(self.rows_where(lambda value: not calling.isdisjoint(active_paths(value))))

    def mark(self, add: set[str], remove: set[str]) -> None:
        """Say that changes have or have not been made, without making them."""

        def remarked(data: Data) -> Data:
            ids = (applied_to(data) | add) - remove
            return marked(data, ids) if data and ids != applied_to(data) else data

        def job(writes: PendingWrites, found: Job, now: datetime) -> None:
            is_ours = chart_of(found.kind, found.machine, found.data) == self.label
            if is_ours and (data := remarked(found.data)) is not found.data:
                change_job(writes, found, now, data=data)

        for page in self.read("marking rows", [self.rows] if self.has_rows else []):
            self.rewrite_rows([key for (key,) in page], lambda value, data: (value, remarked(data)))
        self.rewrite_jobs(self.jobs(), job)
