"""Doing the same work on many locked rows in one transaction."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from uuid import UUID

from django.db import IntegrityError, connections
from django.db.models import Model

from django_statekit.charts.errors import EventRefused
from django_statekit.db import select_sql
from django_statekit.db.querysets import chunks
from django_statekit.db.transaction import Transaction
from django_statekit.tables import Job

from .bound_machine import BoundMachine
from .locked_row import LastStepUndone, LockedRow, lock_rows, row_in_step
from .pending_writes import PendingWrites


@dataclass
class Batch:
    """Runs `work` on each row. A chunk that raises is rolled back and redone in parts.

    `prepare` is given a chunk's keys once its rows are locked, and returns those to work on.
    `job_ids` names the jobs that a row's work needs, which are then locked in one query.
    """

    db: str
    bound: BoundMachine
    model: type[Model]
    work: Callable[[LockedRow], object]
    prepare: Callable[[list[Any]], list[Any]] = list
    job_ids: Callable[[Any], Sequence[UUID] | None] | None = None
    lock: select_sql.Lock = "wait"
    alone: bool = field(default=False, init=False)

    def run_in_chunks(self, keys: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        for chunk in chunks(keys):
            yield from self.run(chunk).items()

    def run(self, keys: Sequence[Any]) -> dict[Any, object]:
        """What `work` returned or raised for each row that it was given, by key."""
        keys = list(dict.fromkeys(keys))
        self.alone = len(keys) == 1
        started: list[Any] = []
        progress = "working"

        def note_commit() -> None:
            nonlocal progress
            progress = "committed"

        try:
            with Transaction(connections[self.db]):
                connections[self.db].on_commit(note_commit)
                outcomes = self._run_locked(keys, started)
                progress = "committing"
        except Exception as error:
            is_deferred_check = progress == "committing" and isinstance(error, IntegrityError)
            if progress != "working" and not is_deferred_check:
                raise  # The chunk may be committed, so it must not be redone.
            if connections[self.db].needs_rollback:
                raise  # The database has ended the caller's transaction, earlier chunks and all.
            if len(keys) == 1:
                return {keys[0]: error}
        else:
            return outcomes
        # Out here, so that each row's error does not keep the whole chunk alive as its context.
        parts = _around_last(keys, started) if started else [[key] for key in keys]
        return {key: outcome for part in parts if part for key, outcome in self.run(part).items()}

    def _run_locked(self, keys: Sequence[Any], started: list[Any]) -> dict[Any, object]:
        """If a row's work raises, `started` ends with its key. Otherwise it is left empty."""
        connection, writes = connections[self.db], PendingWrites(self.db)
        found, now = lock_rows(self.db, self.bound, self.model, keys, self.lock)
        instances = dict(zip(map(self.bound.key_of, found), found, strict=True))
        del found  # Each row is let go after its turn, which spares the garbage collector.
        keys = self.prepare(list(instances)) if instances else []
        jobs = self._lock_jobs(keys)
        changes = 0

        def flush_first(execute: Callable[..., Any], sql: str, *args: Any) -> Any:
            # A guard or action that queries must see the rows before its own as they now are.
            nonlocal changes
            if not writes.is_own_query:
                writes.flush()
                changes += not str(sql).startswith(("SELECT", "SAVEPOINT", "RELEASE"))
            return execute(sql, *args)

        outcomes = {}
        with connection.execute_wrapper(flush_first):
            for key in keys:
                started.append(key)
                row = LockedRow(self.bound, key, instances.pop(key), now, writes)
                row.jobs = jobs.pop(key, {})
                if changes:
                    row.reload()  # The change may have been to this row.
                    if not self.prepare([key]):
                        continue
                before = (changes, len(connection.run_on_commit))
                try:
                    outcome = self._work_or_queue(row)
                except LastStepUndone as undone:
                    outcome = undone.error
                except EventRefused as refusal:
                    is_clean = before == (changes, len(connection.run_on_commit))
                    if row.stepped or not is_clean:
                        raise
                    outcome = refusal.with_traceback(None)
                outcomes[key] = outcome
        started.clear()
        writes.flush()
        return outcomes

    def _lock_jobs(self, keys: list[Any]) -> dict[Any, dict[UUID, Job | None]]:
        named = {key: self.job_ids(key) or () for key in keys} if self.job_ids else {}
        ids = list(chain.from_iterable(named.values()))
        found = select_sql.select(self.db, Job, Job._meta.pk, ids, "wait")[0] if ids else []
        jobs = {job.id: job for job in found}
        return {key: {job_id: jobs.get(job_id) for job_id in own} for key, own in named.items()}

    def _work_or_queue(self, row: LockedRow) -> object:
        if stepping := row_in_step(self.db, self.bound, row.instance):
            stepping.queue(self.work)
            return None
        with row:
            return self.work(row)


def _around_last(keys: Sequence[Any], started: list[Any]) -> list[list[Any]]:
    """The rows that went well, the one that raised, and the rest in halves in case more do."""
    culprit, passed = started[-1], set(started[:-1])
    before = [key for key in keys if key in passed]
    rest = [key for key in keys if key not in passed and key != culprit]
    half = len(rest) // 2
    return [before, [key for key in keys if key == culprit], rest[:half], rest[half:]]
