"""Doing the same work on many locked rows, a transaction for each chunk, as a loop would."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from uuid import UUID

from django.db import DatabaseError, OperationalError, connections
from django.db.models import Model

from django_statekit import tracing
from django_statekit.charts.errors import EventRefused
from django_statekit.db import clock, select_sql
from django_statekit.db.querysets import chunks
from django_statekit.db.save_hooks import may_cache_queries
from django_statekit.db.transaction import (
    Transaction,
    callback_count,
    check_as_commit_would,
    is_in_savepoint,
    needs_rollback,
)
from django_statekit.tables import Job

from .bound_machine import BoundMachine
from .locked_row import LastStepUndone, LockedRow, lock_rows, row_in_step
from .pending_writes import PendingWrites

LONGEST_HOLD = 0.8  # seconds of work, after which a chunk commits and lets go of its rows


class Watcher:
    """Is told when a chunk has its locks, and when it has let go of them."""

    def locked(self, keys: Sequence[Any]) -> None:
        pass

    def unlocked(self) -> None:
        pass


@dataclass
class _Progress:
    started: list[Any] = field(default_factory=list)  # if work raises, the last is its row
    put_off: Sequence[Any] = ()
    stage: str = "working"


@dataclass
class Batch:
    """Runs `work` on each row. A chunk that raises is rolled back and redone in parts.

    `prepare` is given a chunk's keys once its rows are locked, and returns those to work on.
    `job_ids` names the jobs that a row's work needs, which are then locked in one query.
    `checks_deferred` blames a deferred constraint on its row, even inside a longer transaction.
    """

    db: str
    bound: BoundMachine
    model: type[Model]
    work: Callable[[LockedRow], object]
    prepare: Callable[[list[Any]], list[Any]] = list
    job_ids: Callable[[Any], Sequence[UUID] | None] | None = None
    lock: select_sql.Lock = "wait"
    watcher: Watcher = field(default_factory=Watcher)
    alone: bool = field(default=False, init=False)
    refused_at_commit: set[Any] = field(default_factory=set, init=False)
    checks_deferred: bool = field(default=False, kw_only=True)

    def run_in_chunks(self, keys: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        for chunk in chunks(keys):
            yield from self.run(chunk).items()

    def run(self, keys: Sequence[Any]) -> dict[Any, object]:
        """What `work` returned or raised for each row that it was given, by key."""
        outcomes: dict[Any, object] = {}
        parts: list[Sequence[Any]] = [list(dict.fromkeys(keys))]
        while parts:
            if part := parts.pop():
                parts += reversed(self._try(part, outcomes))
        return outcomes

    def _try(self, keys: Sequence[Any], outcomes: dict[Any, object]) -> list[Sequence[Any]]:
        """One transaction. Returns the parts that are left to do."""
        connection, progress = connections[self.db], _Progress()
        self.alone = len(keys) == 1

        def note_commit() -> None:
            progress.stage = "committed"
            self.watcher.unlocked()

        try:
            with tracing.holding_spans(Transaction(connection), connection.on_commit):
                connection.on_commit(note_commit)
                found = self._run_locked(keys, progress)
                progress.stage = "committing"
        except Exception as error:
            self.watcher.unlocked()
            is_answer = isinstance(error, DatabaseError) and not isinstance(error, OperationalError)
            is_deferred_check = progress.stage == "committing" and is_answer
            if progress.stage != "working" and not is_deferred_check:
                raise  # The chunk may be committed, so it must not be redone.
            if needs_rollback(connection):
                raise  # The database has ended the caller's transaction, earlier chunks and all.
            if self.alone:
                outcomes[keys[0]] = error
                if is_deferred_check:
                    self.refused_at_commit.add(keys[0])
                return []
            return _parts(keys, progress.started, singly=isinstance(error, EventRefused))
        outcomes |= found
        return [progress.put_off]

    def _run_locked(self, keys: Sequence[Any], progress: _Progress) -> dict[Any, object]:
        writes = PendingWrites(self.db)
        found, locked_at = lock_rows(self.db, self.bound, self.model, keys, self.lock)
        self.watcher.locked(keys)
        now = clock.running_from(locked_at)
        instances = dict(zip(map(self.bound.key_of, found), found, strict=True))
        del found  # Each row is let go after its turn, which spares the garbage collector.
        keys = self.prepare(list(instances)) if instances else []
        jobs = self._lock_jobs(keys)

        outcomes, is_cached = {}, may_cache_queries()
        stop_at = time.monotonic() + LONGEST_HOLD
        with writes.flushing_first():
            for number, key in enumerate(keys):
                if number and time.monotonic() > stop_at:
                    progress.put_off = keys[number:]
                    break
                progress.started.append(key)
                row = LockedRow(self.bound, key, instances.pop(key), now(), writes)
                row.jobs = jobs.pop(key, {})
                if is_cached:
                    writes.flush()  # A cached answer would not cause a flush.
                if writes.project_queries and not self._read_again(row):
                    continue
                before = _side_effects(writes)
                try:
                    outcomes[key] = self._work_or_queue(row)
                except LastStepUndone as undone:
                    outcomes[key] = undone.error
                except EventRefused as refusal:
                    if row.stepped or before != _side_effects(writes):
                        raise
                    outcomes[key] = refusal.with_traceback(None)
        progress.started.clear()
        writes.flush()
        if self.checks_deferred and is_in_savepoint(writes.connection):
            check_as_commit_would(self.db)
        return outcomes

    def _read_again(self, row: LockedRow) -> bool:
        """Any query of the project's may have changed this row. False if it is now to be left."""
        try:
            row.reload()
        except self.model.DoesNotExist:  # type: ignore[attr-defined]
            return False
        with row.writes.own_queries():
            return bool(self.prepare([row.key]))

    def _lock_jobs(self, keys: Sequence[Any]) -> dict[Any, dict[UUID, Job | None]]:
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


def _side_effects(writes: PendingWrites) -> tuple[int, int]:
    """Changes when the project's code does something that only a rollback would undo."""
    return writes.project_queries, callback_count(writes.connection)


def _parts(keys: Sequence[Any], started: list[Any], *, singly: bool) -> list[Sequence[Any]]:
    """The rows that went well, the one that raised, and the rest in halves in case more do.

    One refusal makes more likely, so after it each row gets a transaction of its own.
    """
    if not started:
        return [[key] for key in keys]
    *passed, culprit = started
    seen = set(started)
    rest = [key for key in keys if key not in seen]
    half = len(rest) // 2
    return [passed, [culprit], *([[key] for key in rest] if singly else [rest[:half], rest[half:]])]
