"""A row under its lock."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, TypeVar
from uuid import UUID

from django.db import connections, transaction
from django.db.models import Model

from django_statekit import tracing
from django_statekit.charts.refusals import subject
from django_statekit.db import select_sql
from django_statekit.db.transaction import Transaction, is_callback_pending, needs_rollback
from django_statekit.tables import Job

from . import baseline, state_data
from .bound_machine import BoundMachine, machines_of
from .job_conversion import convert_job
from .pending_writes import PendingWrites
from .state_data import StateData

T = TypeVar("T")
_ErrorClass = type[Exception]

_stepping: ContextVar[tuple[LockedRow, ...]] = ContextVar("statekit_stepping", default=())


class LastStepUndone(Exception):
    """A step raised `error`, but the steps before it, under the same lock, are to be committed."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def lock_rows(
    db: str, bound: BoundMachine, model: type[Model], keys: Sequence[Any], lock: select_sql.Lock
) -> tuple[list[Model], datetime]:
    pk = bound.model._meta.pk
    if model._meta.concrete_model is not bound.root:
        # The parent's table first, in the order in which save() locks them.
        parents, now = select_sql.select(db, bound.root, bound.root._meta.pk, keys, lock)
        if not (keys := [parent.pk for parent in parents]):
            return [], now
    return select_sql.select(db, model, pk, keys, lock)


def lock_keys(db: str, model: type[Model], keys: Sequence[Any]) -> None:
    """Lock rows of any model until the caller's transaction ends. A key may be given as text."""
    # The parent's table first, in the order in which save() locks them.
    root = next(iter(model._meta.all_parents[-1:]), model)
    pk = root._meta.pk
    if keys:
        with transaction.atomic(using=db, savepoint=False):
            select_sql.select(db, root, pk, [pk.to_python(key) for key in keys], "wait")


def _lock_one(
    db: str, bound: BoundMachine, model: type[Model], key: Any, missing: _ErrorClass | None = None
) -> tuple[Model, datetime]:
    found, now = lock_rows(db, bound, model, [key], "wait")
    if not found:
        error = missing or model.DoesNotExist  # type: ignore[attr-defined]
        raise error(f'{model.__name__} {key} is no longer in the database "{db}".')
    return found[0], now


@contextmanager
def locked(
    db: str,
    bound: BoundMachine,
    model: type[Model],
    key: Any,
    *,
    caller: Model | None = None,
    missing: _ErrorClass | None = None,
) -> Iterator[LockedRow]:
    """Lock a row, let the block take steps, and write them, all in one transaction.

    `caller` is then brought up to date. `missing` is raised in place of `DoesNotExist`.
    """
    writes, failure = PendingWrites(db), None
    block = Transaction(writes.connection)
    with tracing.holding_spans(block, writes.connection.on_commit):
        instance, now = _lock_one(db, bound, model, key, missing)
        row = LockedRow(bound, bound.key_of(instance), instance, now, writes)
        if caller is not None and block.is_outermost:
            # Ahead of the project's own callbacks, which may read the instance or raise.
            writes.connection.on_commit(lambda: row.copy_to(caller))
        try:
            with row:
                yield row
        except LastStepUndone as undone:
            failure = undone.error
        writes.flush(last=True)
    if caller is not None and not block.is_outermost:
        row.copy_to(caller)
    if failure:
        raise failure


def run_or_queue(
    db: str, bound: BoundMachine, caller: Model, work: Callable[[LockedRow], T]
) -> T | None:
    """Do `work` on the caller's row, or queue it if one of that row's steps is running."""
    if row := row_in_step(db, bound, caller):
        row.queue(work)
        return None
    with locked(db, bound, type(caller), require_saved(bound, caller), caller=caller) as row:
        return work(row)


def is_in_step() -> bool:
    return bool(_stepping.get())


def rows_in_step() -> tuple[LockedRow, ...]:
    return _stepping.get()


def row_in_step(db: str, bound: BoundMachine, instance: Model) -> LockedRow | None:
    """This instance's `LockedRow`, if the caller is inside one of that row's steps."""
    for row in _stepping.get():
        same_table = isinstance(row.instance, bound.model)
        if same_table and row.db == db and bound.key_of(row.instance) == bound.key_of(instance):
            return row
    return None


def locked_row_of(instance: Model) -> LockedRow | None:
    """The row whose step has this very object as `step.instance`."""
    for row in _stepping.get():
        if row.instance is instance:
            return row
    return None


def require_saved(bound: BoundMachine, instance: Model) -> Any:
    """The row's key."""
    key = bound.key_of(instance)
    if key is None or instance._state.adding:
        raise ValueError(
            f"This {type(instance).__name__} is not in the database: it has not been saved, or "
            "it has been deleted. Events go to stored rows."
        )
    return key


class LockedRow:
    """A row that this transaction has locked. Use it as a context manager around its steps."""

    releasing: tuple[BoundMachine, ...] = ()  # the machines whose deferred events are being applied
    open_span: tracing.Span | None = None
    latest_job: UUID | None = None  # the last timer or result whose step has begun

    def __init__(
        self, bound: BoundMachine, key: Any, instance: Model, now: datetime, writes: PendingWrites
    ) -> None:
        self.bound = bound
        self.key = key
        self.now = now
        self.writes = writes
        self.db = writes.db
        self.queued: list[tuple[object, Callable[[LockedRow], object]]] = []
        self.draining = False
        self.stepped = False
        self._take(instance)
        self.first_read = baseline.baseline_of(instance)

    def _take(self, instance: Model) -> None:
        self.instance = instance
        self.is_stale = False  # whether the project's code may have written the row by a queryset
        baseline.note_locked(instance)
        self.states: dict[BoundMachine, StateData] = {}
        self.jobs: dict[UUID, Job | None] = {}
        self.created: set[tuple[BoundMachine, Any]] = set()  # children that this step has made

    def __enter__(self) -> LockedRow:
        self._token = _stepping.set((*_stepping.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _stepping.reset(self._token)

    def __str__(self) -> str:
        return subject(self.bound.machine.name, self.instance)

    def state(self, bound: BoundMachine) -> StateData:
        if bound not in self.states:
            self.states[bound] = state_data.read(bound, self.instance)
        return self.states[bound]

    def job(self, job_id: UUID) -> Job | None:
        """One of this row's jobs, locked. The order is always row, then job."""
        if job_id not in self.jobs:
            with self.writes.own_queries():
                found, _ = select_sql.select(self.db, Job, Job._meta.pk, [job_id], "wait")
            self.jobs[job_id] = found[0] if found else None
        job = self.jobs[job_id]
        if job and any(bound.changes.mark for bound in machines_of(type(self.instance))):
            convert_job(self.writes, job)
        return job

    def queue(self, work: Callable[[LockedRow], object]) -> None:
        """Do `work` after the running step, unless the savepoint that it was queued in is undone.

        The empty callback tells which: Django drops it along with its savepoint.
        """
        connection = connections[self.db]
        connection.on_commit(marker := lambda: None)
        self.queued.append((marker, work))

    def run_next(self) -> None:
        marker, work = self.queued.pop(0)
        if is_callback_pending(connections[self.db], marker):
            self.reload()
            try:
                work(self)
            except LastStepUndone as undone:
                raise undone.error from undone.error.__cause__  # Queued work fails with its step.

    def reload_if_stale(self) -> None:
        """Call before a step."""
        if self.is_stale:
            self.reload()

    def reload(self) -> None:
        with self.writes.own_queries():
            instance, self.now = _lock_one(self.db, self.bound, type(self.instance), self.key)
        self._take(instance)

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """If the block raises, undo it and keep the steps before it."""
        self.writes.flush()
        try:
            block = transaction.atomic(using=self.db)
            with tracing.holding_spans(block, self.writes.connection.on_commit):
                yield
                self.writes.flush()
        except Exception:
            self.writes.clear()
            if not self.is_lost():
                self.reload()
            raise

    def is_lost(self) -> bool:
        """Whether the database has ended the whole transaction, as MySQL does on a deadlock."""
        return needs_rollback(connections[self.db])

    def copy_to(self, caller: Model) -> None:
        """Bring the caller's instance up to date. Its own edits stay, where no step has written."""
        written = baseline.changed_fields(self.instance, since=self.first_read)
        baseline.merge(caller, self.instance, is_whole=not self.is_stale, overwrite=written)
