"""What people do when a row is stuck: force its state, or retry or discard a job."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from django.core.exceptions import ObjectDoesNotExist
from django.db import IntegrityError, transaction

from django_statekit.charts import placing
from django_statekit.charts.errors import Stranded
from django_statekit.charts.names import plain
from django_statekit.charts.nodes import INTERNAL
from django_statekit.charts.snapshot import Alarm, Result, Snapshot, known_path
from django_statekit.tables import Entry, Job

from . import lifecycle, record, statements, turns
from .access import identify
from .binding import Binding, find_binding
from .commit import Cause, commit, complete
from .row import LockedRow, lock_row
from .sending import checked_reason
from .writes import Writes

RETRIED = f"{INTERNAL}retry"
DISCARDED = f"{INTERNAL}discard"


class JobRefused(Exception):
    """The job is not in a condition to be retried or discarded."""


def force(
    row: LockedRow,
    binding: Binding,
    state: str,
    actor: Any,
    reason: str,
    *,
    settle: bool = True,
    context: Any = None,
) -> Entry:
    machine = binding.machine
    value = "|".join(known_path(machine.chart, path) for path in str(plain(state)).split("|"))
    try:
        row.record(binding)
    except Stranded:
        # Its old state is gone, so treat it as already standing in the new one.
        stranded = getattr(row.instance, binding.field.attname)
        row.records[binding] = replace(record.read(binding, row.instance, value), value=stranded)
    else:
        complete(row, binding)
    old = row.record(binding).snapshot
    if context is not None:
        context = machine.context_shape.parse(context)[0]
        old = Snapshot(old.configuration, context, old.history, old.timers, old.invocations)
    result = placing.force(
        machine, old, value, settle=settle, instance=row.instance, actor=actor, now=row.now
    )
    cause = Cause(placing.FORCED, identify(actor), reason=checked_reason("force", reason))
    entry = commit(row, binding, result, cause)
    complete(row, binding)
    return entry


def retry_job(job: Job, *, actor: Any = None, reason: str = "") -> None:
    """Give a failed, parked or backing-off job a fresh set of attempts, starting now."""
    _act_on(job, _retry, Cause(RETRIED, identify(actor), reason=checked_reason("retry", reason)))


def discard_job(job: Job, *, actor: Any = None, reason: str = "") -> None:
    """Drop a job. An invocation that may have taken effect is still compensated."""
    cause = Cause(DISCARDED, identify(actor), reason=checked_reason("discard", reason))
    _act_on(job, _discard, cause)


def _retry(writes: Writes, job: Job, now: datetime) -> None:
    if job.kind == Job.Kind.TIMER and job.status == Job.Status.PENDING and not job.step_failures:
        now = max(now, job.due_at or now)
    changes: dict[str, Any] = {"step_failures": 0}
    if job.lane == Job.Lane.CALLS or job.kind == Job.Kind.TIMER:
        changes.update(attempts=0, started_at=None)
    if job.effect == Job.Effect.REFUSED:
        changes["effect"] = Job.Effect.NONE
    if job.kind == Job.Kind.INVOCATION and job.lane == Job.Lane.CALLS:
        changes["unique_key"] = job.data.get("unique_key")
    lifecycle.schedule(writes, job, now, **changes)
    try:
        writes.flush()
    except IntegrityError:
        raise JobRefused(f"Another live job has the unique key of the {job}.") from None


def _discard(writes: Writes, job: Job, now: datetime) -> None:
    if job.kind == Job.Kind.INVOCATION:
        lifecycle.abandon(writes, job, now)
    elif job.kind == Job.Kind.COMPENSATION:
        lifecycle.finish(writes, job, Job.Status.ABANDONED)
    else:
        writes.drop_job(job.id)


def _act_on(seen: Job, change: Callable[[Writes, Job, datetime], None], cause: Cause) -> None:
    db = seen._state.db or "default"
    with transaction.atomic(using=db):
        row = _row_of(db, seen)
        writes = row.writes if row else Writes(db)
        found, now = statements.select(db, Job, Job._meta.pk, [seen.id], "wait")
        if not found or found[0].status in Job.FINISHED:
            raise JobRefused(f"The {seen} has already finished.")
        if (job := found[0]).token:
            raise JobRefused(f"The {job} is running. Wait for it to return or for its timeout.")
        change(writes, job, now)
        if row:
            cause.stored_payload = {"kind": job.kind, "name": job.name, "job": job.id.hex}
            with row:
                commit(row, row.binding, _after(row, job, cause), cause)
        writes.flush()
    turns.release_next(db, job)


def _row_of(db: str, job: Job) -> LockedRow | None:
    """The job's row, locked, if it still has a history to write in."""
    if (binding := find_binding(job.machine)) is None:
        return None
    try:
        row = lock_row(db, binding, binding.subclass(job.model), binding.key_from(job.object_id))
        return row if row.record(binding).run == job.run else None
    except (ObjectDoesNotExist, Stranded):
        return None


def _after(row: LockedRow, job: Job, cause: Cause) -> Result:
    current = row.record(row.binding)
    old = current.snapshot
    if cause.event != DISCARDED or current.jobs.get(job.name) != job.id.hex:
        return Result(old)
    timers = {n: Alarm(a.due, fired=True) if n == job.name else a for n, a in old.timers.items()}
    invocations = {name: asked for name, asked in old.invocations.items() if name != job.name}
    return Result(
        Snapshot(old.configuration, old.context, old.history, timers, invocations), [job.name]
    )
