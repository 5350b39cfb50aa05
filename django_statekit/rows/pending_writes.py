"""What a transaction has yet to write, and what it does after its commit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django.db import connections
from django.db.models import Model
from django.dispatch import Signal

from django_statekit import tracing
from django_statekit.db import write_sql
from django_statekit.db.save_hooks import save_observers
from django_statekit.logs import log_error
from django_statekit.query_caches import invalidate_tables
from django_statekit.tables import Entry, FittedChart, Job


class Wake(NamedTuple):
    """Asks a worker to look at a lane and queue at a certain time."""

    lane: str
    queue: str
    due: datetime


jobs_scheduled = Signal()
"""Sent after a commit that scheduled jobs, with `db` and `wakes`. Workers are woken from it."""


class PendingWrites:
    """Collects the changes of one step or a whole batch, to send in few statements."""

    def __init__(self, db: str) -> None:
        self.db = db
        self.connection = connections[db]
        self.is_traced = tracing.is_on()
        self.is_own_query = False  # as against one of a guard, action or receiver
        self.charts: dict[str, FittedChart] = {}  # see `last_migrate`
        self.project_queries = 0
        self._observers: dict[type[Model], str] = {}
        self.clear()

    def clear(self) -> None:
        self._changes: dict[tuple[type[Model], Any], dict[str, Any]] = {}
        self._entries: list[Entry] = []
        self._jobs: dict[UUID, Job] = {}
        self._notices: dict[tuple[str, str, str], Job] = {}
        self._dropped: set[UUID] = set()
        self._wakes: set[Wake] = set()
        self._callbacks: list[Callable[[], object]] = []

    def save_observers(self, model: type[Model]) -> str:
        """Asked once for a whole batch."""
        if model not in self._observers:
            self._observers[model] = save_observers(model)
        return self._observers[model]

    def change(self, model: type[Model], key: Any, values: dict[str, Any]) -> None:
        self._changes.setdefault((model, key), {}).update(values)

    def add_entry(self, entry: Entry) -> None:
        self._entries.append(entry)

    def add_job(self, job: Job) -> None:
        self._jobs[job.id] = job
        self.wake_for(job)

    def add_notice(self, notice: Job) -> None:
        """Children that are written together share one notice, with the time of the last."""
        first = self._notices.setdefault((notice.machine, notice.object_id, notice.name), notice)
        if first is notice:
            self.add_job(notice)
        first.created_at = notice.created_at

    def change_job(self, job: Job, **values: Any) -> None:
        """Call with the job locked."""
        vars(job).update(values)
        if job.id not in self._jobs:
            self.change(Job, job.id, values)

    def drop_job(self, job_id: UUID) -> None:
        self._changes.pop((Job, job_id), None)
        if self._jobs.pop(job_id, None) is None:
            self._dropped.add(job_id)

    def wake_for(self, job: Job) -> None:
        if job.due_at:
            queue = job.queue if job.lane == Job.Lane.CALLS else ""
            self.wake(Wake(job.lane, queue, job.due_at))

    def wake(self, wake: Wake) -> None:
        self._wakes.add(wake)

    def after_commit(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)

    def flushing_first(self) -> AbstractContextManager[None]:
        """Inside this, a query of the project's sees every step so far, and is counted."""
        if self._flush_and_execute in self.connection.execute_wrappers:
            return nullcontext()
        return self.connection.execute_wrapper(self._flush_and_execute)

    def _flush_and_execute(self, execute: Callable[..., Any], *query: Any) -> Any:
        if not self.is_own_query:
            self.flush()
            self.project_queries += 1
        return execute(*query)

    @contextmanager
    def own_queries(self) -> Iterator[None]:
        """For queries of the library's, which see every step so far and change no other row."""
        self.flush()
        self.is_own_query = True
        try:
            yield
        finally:
            self.is_own_query = False

    def flush(self, *, last: bool = False) -> None:
        """Pass `last` just before leaving a `Transaction`, which this may then commit."""
        if not (
            self._changes
            or self._entries
            or self._jobs
            or self._dropped
            or self._wakes
            or self._callbacks
        ):
            return
        self.is_own_query = True
        try:
            write_sql.execute(self.connection, self._statements(), last=last)
        finally:
            self.is_own_query = False
        invalidate_tables(self.db, (model for model, _ in self._changes))
        callbacks, wakes = self._callbacks, self._wakes
        if wakes:
            callbacks.append(lambda: jobs_scheduled.send(None, db=self.db, wakes=wakes))
        if callbacks:
            self.connection.on_commit(lambda: _run_all(callbacks))
        self.clear()

    def _statements(self) -> Iterable[write_sql.TableWrite]:
        alike: dict[Any, list[Sequence[Any]]] = defaultdict(list)
        for (model, key), values in self._changes.items():
            alike[model, tuple(values)].append((*values.values(), key))
        for (model, names), rows in alike.items():
            yield write_sql.update(model, names, rows)
        if self._dropped:
            yield write_sql.delete(Job, self._dropped)
        if self._jobs:
            yield write_sql.insert(list(self._jobs.values()))
        if self._entries:
            yield write_sql.insert(self._entries)


def _run_all(callbacks: Iterable[Callable[[], object]]) -> None:
    # The step is committed, so nothing here may make it look as if it had failed.
    for callback in callbacks:
        try:
            callback()
        except Exception as error:
            log_error("Work after a commit failed", error)
