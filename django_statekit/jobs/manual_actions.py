"""Retrying or discarding a job by hand."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from typing import Any
from uuid import UUID

from django.core.exceptions import ObjectDoesNotExist
from django.db import IntegrityError

from django_statekit.charts.errors import Stranded
from django_statekit.charts.nodes import INTERNAL
from django_statekit.charts.snapshot import Result
from django_statekit.columns import digest
from django_statekit.db.querysets import all_rows
from django_statekit.lifecycle import rules
from django_statekit.lifecycle.phases import JobState, Phase
from django_statekit.lifecycle.steps import DISCARDED, without_job
from django_statekit.rows import job_changes
from django_statekit.rows.access import identify
from django_statekit.rows.bound_machine import machine_by_label
from django_statekit.rows.history_entries import Cause
from django_statekit.rows.locked_row import LockedRow, locked
from django_statekit.rows.send import checked_reason
from django_statekit.rows.write_step import write_step
from django_statekit.tables import Entry, Job

from . import ordering

RETRIED = f"{INTERNAL}retry"


class JobRefused(Exception):
    """The job is not in a condition to be retried or discarded."""


def retry_job(job: Job, *, actor: Any = None, reason: str = "") -> None:
    """Give a failed, parked or backing-off job a fresh set of attempts, starting now."""
    cause = Cause(RETRIED, identify(actor), reason=checked_reason("retry", reason))
    _act_on(job, rules.retry, cause)


def discard_job(job: Job, *, actor: Any = None, reason: str = "") -> None:
    """Drop a job. An invocation that may have taken effect is still compensated."""
    cause = Cause(DISCARDED, identify(actor), reason=checked_reason("discard", reason))
    _act_on(job, rules.discard, cause)


def manual_entries(db: str, job_id: UUID, job: Job | None) -> list[Entry]:
    """A job's retries and its discard, oldest first. `job` is None if it has been removed."""
    entries = all_rows(Entry, db)
    if not (of_row := job or entries.filter(key_hash=_entry_key(job_id)).first()):
        return []
    manual = entries.filter(
        object_id=of_row.object_id, run=of_row.run, event__in=(RETRIED, DISCARDED)
    )
    return [entry for entry in manual.order_by("version") if job_id_of(entry) == job_id]


def job_id_of(entry: Entry) -> UUID | None:
    """The job that a retry or a discard was for."""
    is_manual = entry.event in (RETRIED, DISCARDED)
    return UUID(entry.payload["job"]) if is_manual and entry.payload else None


def _entry_key(job_id: UUID) -> str:
    return digest("job", job_id.hex)


def _act_on(seen: Job, rule: Callable[[JobState, datetime], JobState], cause: Cause) -> None:
    db = seen._state.db or "default"
    with ExitStack() as locks:
        row = _lock_row_of(locks, db, seen)
        writes, found, now = locks.enter_context(job_changes.locked_jobs(db, [seen.id], "wait"))
        if not found or found[0].status in Job.FINISHED:
            raise JobRefused(f"The {seen} has already finished.")
        _refuse_if_under_way(job := found[0])
        if cause.event == DISCARDED and job.kind != seen.kind:
            raise JobRefused(f"The {seen} has become a compensation. Look again before you decide.")
        writes = row.writes if row else writes
        job_changes.store(writes, job, state := rule(job.state, now))
        if state.phase is Phase.DELETED and ordering.is_first(db, job):
            ordering.release_next(writes, [job], now)
        try:
            writes.flush()
        except IntegrityError:
            raise JobRefused(f"Another live job has the unique key of the {job}.") from None
        if row:
            cause.stored_payload = {"kind": job.kind, "name": job.name, "job": job.id.hex}
            # The first entry can be found by this key after the job has been removed.
            if not all_rows(Entry, db).filter(key_hash=_entry_key(job.id)).exists():
                cause.key_hash = _entry_key(job.id)
            write_step(row, row.bound, _step_result(row, job, cause), cause)


def _refuse_if_under_way(job: Job) -> None:
    if job.token:
        raise JobRefused(f"The {job} is running. Wait for it to return or for its timeout.")
    has_ended = job.abandoned and job.state.phase is Phase.STEP_DUE
    if has_ended and not job.step_failures:
        raise JobRefused(f"The {job} has just ended. Wait for its history entry.")


def _lock_row_of(locks: ExitStack, db: str, job: Job) -> LockedRow | None:
    """The job's row, locked, if it still has a history to write in."""
    if (bound := machine_by_label(job.machine)) is None:
        return None
    try:
        model, key = bound.subclass(job.model), bound.key_from(job.object_id)
        row = locks.enter_context(locked(db, bound, model, key))
        return row if row.state(bound).run == job.run else None
    except (ObjectDoesNotExist, Stranded):
        return None


def _step_result(row: LockedRow, job: Job, cause: Cause) -> Result:
    current = row.state(row.bound)
    if cause.event != DISCARDED or current.jobs.get(job.name) != job.id.hex:
        return Result(current.snapshot)
    return without_job(row.bound.machine, current.snapshot, job.name, row.instance, row.now)
