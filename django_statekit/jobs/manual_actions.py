"""Retrying or discarding a job by hand."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from typing import Any

from django.core.exceptions import ObjectDoesNotExist
from django.db import IntegrityError

from django_statekit.charts.errors import Stranded
from django_statekit.charts.nodes import INTERNAL
from django_statekit.charts.snapshot import Result, TimerState
from django_statekit.rows import job_changes
from django_statekit.rows.access import identify
from django_statekit.rows.bound_machine import machine_by_label
from django_statekit.rows.locked_row import LockedRow, locked
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.rows.send import checked_reason
from django_statekit.rows.write_step import Cause, write_step
from django_statekit.tables import Job

from . import ordering

RETRIED = f"{INTERNAL}retry"
DISCARDED = f"{INTERNAL}discard"


class JobRefused(Exception):
    """The job is not in a condition to be retried or discarded."""


def retry_job(job: Job, *, actor: Any = None, reason: str = "") -> None:
    """Give a failed, parked or backing-off job a fresh set of attempts, starting now."""
    _act_on(job, _retry, Cause(RETRIED, identify(actor), reason=checked_reason("retry", reason)))


def discard_job(job: Job, *, actor: Any = None, reason: str = "") -> None:
    """Drop a job. An invocation that may have taken effect is still compensated."""
    cause = Cause(DISCARDED, identify(actor), reason=checked_reason("discard", reason))
    _act_on(job, _discard, cause)


def _retry(writes: PendingWrites, job: Job, now: datetime) -> None:
    if job.kind == Job.Kind.TIMER and job.status == Job.Status.PENDING and not job.step_failures:
        now = max(now, job.due_at or now)
    changes: dict[str, Any] = {"step_failures": 0}
    if job.lane == Job.Lane.CALLS or job.kind == Job.Kind.TIMER:
        changes.update(attempts=0, started_at=None)
    if job.effect == Job.Effect.REFUSED:
        changes["effect"] = Job.Effect.NONE
    if job.kind == Job.Kind.INVOCATION and job.lane == Job.Lane.CALLS:
        changes["unique_key"] = job.data.get("unique_key")
    job_changes.schedule(writes, job, now, **changes)
    try:
        writes.flush()
    except IntegrityError:
        raise JobRefused(f"Another live job has the unique key of the {job}.") from None


def _discard(writes: PendingWrites, job: Job, now: datetime) -> None:
    if job.kind == Job.Kind.INVOCATION:
        job_changes.abandon(writes, job, now)
    elif job.kind == Job.Kind.COMPENSATION:
        job_changes.finish(writes, job, Job.Status.ABANDONED)
    else:
        writes.drop_job(job.id)


def _act_on(
    seen: Job, change: Callable[[PendingWrites, Job, datetime], None], cause: Cause
) -> None:
    db = seen._state.db or "default"
    with ExitStack() as locks:
        row = _lock_row_of(locks, db, seen)
        writes, found, now = locks.enter_context(job_changes.locked_jobs(db, [seen.id], "wait"))
        if not found or found[0].status in Job.FINISHED:
            raise JobRefused(f"The {seen} has already finished.")
        if (job := found[0]).token:
            raise JobRefused(f"The {job} is running. Wait for it to return or for its timeout.")
        change(row.writes if row else writes, job, now)
        if row:
            cause.stored_payload = {"kind": job.kind, "name": job.name, "job": job.id.hex}
            write_step(row, row.bound, _after(row, job, cause), cause)
    ordering.release_next(db, job)


def _lock_row_of(locks: ExitStack, db: str, job: Job) -> LockedRow | None:
    """The job's row, locked, if it still has a history to write in."""
    if (bound := machine_by_label(job.machine)) is None:
        return None
    try:
        model, key = bound.subclass(job.model), bound.key_from(job.object_id)
        row = locks.enter_context(locked(db, bound, model, key))
        return row if row.record(bound).run == job.run else None
    except (ObjectDoesNotExist, Stranded):
        return None


def _after(row: LockedRow, job: Job, cause: Cause) -> Result:
    current = row.record(row.bound)
    old = current.snapshot
    if cause.event != DISCARDED or current.jobs.get(job.name) != job.id.hex:
        return Result(old)
    timers = {
        n: TimerState(a.due, fired=True) if n == job.name else a for n, a in old.timers.items()
    }
    invocations = {name: asked for name, asked in old.invocations.items() if name != job.name}
    return Result(old.replace(timers=timers, invocations=invocations), [job.name])
