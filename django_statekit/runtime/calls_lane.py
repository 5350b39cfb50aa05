"""Running a job outside any lock: claim it under a lease, call it, and store how it ended."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from django.db import Error
from django.db.models import Model
from pydantic import ValidationError

from django_statekit import metrics
from django_statekit.charts.attempts import attempt
from django_statekit.charts.errors import Stranded
from django_statekit.charts.nodes import owner_of
from django_statekit.middleware import Call, Failed, Outcome, Postponed, Succeeded, run_attempt
from django_statekit.tables import Job

from . import lifecycle, record, statements, turns
from .batches import Batch
from .binding import Binding, find_binding, no_such_machine
from .callables import Missing, Work, invocation_callable, listener_callable
from .commit import complete
from .databases import reset_if_broken
from .firing import fire_overdue
from .logs import error_text, log_error
from .messages import Undeliverable, message_callable
from .row import LockedRow
from .steps_lane import Candidate, is_due
from .writes import Writes

_CALLABLES = {
    Job.Kind.INVOCATION: invocation_callable,
    Job.Kind.COMPENSATION: invocation_callable,
    Job.Kind.OUTPUT: listener_callable,
    Job.Kind.MESSAGE: message_callable,
}


class LeaseExpired(Exception):
    """An attempt did not report back within its timeout: its worker died, or it is too slow."""


class _RowIsBehind(Exception):
    """The row has a step to take first, which may cancel the call."""

    def __init__(self, binding: Binding, instance: Model) -> None:
        self.binding = binding
        self.instance = instance


@dataclass
class _Claim:
    job: Job
    work: Work
    call: Call


def run_call(db: str, ids: Sequence[UUID], now: datetime, results: list[Candidate]) -> UUID | None:
    """Run the first of these jobs that is still due and free, and say which it was.

    An invocation that has ended is added to `results`, for the caller to apply.
    """
    job_id = None
    try:
        try:
            with lifecycle.locked_jobs(db, ids, "skip", first_due=now) as (writes, found, now):
                if not found:
                    return None
                job_id = found[0].id
                claim = _claim(writes, found[0], now, check_row=True)
        except _RowIsBehind as behind:
            _catch_up(db, behind.binding, behind.instance)
            with lifecycle.locked_jobs(db, [found[0].id], "skip") as (writes, found, now):
                claim = _claim(writes, found[0], now, check_row=False) if found else None
    except Exception as error:
        if job_id is None:
            raise
        # Such as a row that its model cannot load. It must not hold up the jobs behind it.
        _put_off(db, job_id, error)
    else:
        if claim:
            _attempt(db, claim, results)
    return job_id


def _attempt(db: str, claim: _Claim, results: list[Candidate]) -> None:
    run = attempt if claim.job.kind == Job.Kind.INVOCATION else run_attempt
    outcome = run(claim.work.fn, claim.call, claim.work.middleware)
    try:
        job = _store(db, claim, outcome)
    except Error:
        # The connection may have been lost during a long call. Its outcome is worth another try.
        reset_if_broken(db)
        job = _store(db, claim, outcome)
    turns.release_next(db, claim.job)
    if job and job.due_at:
        results.append(Candidate(job.id, job.due_at, job.machine, job.model, job.object_id))


def _put_off(db: str, job_id: UUID, error: Exception) -> None:
    with lifecycle.locked_jobs(db, [job_id], "skip") as (writes, found, now):
        if found and is_due(job := found[0], Job.Lane.CALLS, now):
            if job.token:
                _expire_lease(writes, job)
            lifecycle.step_raised(writes, job, now, error)


def _catch_up(db: str, binding: Binding, instance: Model) -> None:
    def work(row: LockedRow) -> None:
        complete(row, binding)
        fire_overdue(row, binding)

    Batch(db, binding, type(instance), work).run([binding.key_of(instance)])


def _claim(writes: Writes, job: Job, now: datetime, check_row: bool) -> _Claim | None:
    if not is_due(job, Job.Lane.CALLS, now):
        return None
    if job.token:
        _expire_lease(writes, job)
    try:
        return _take(writes, job, now, check_row)
    except (Missing, Stranded) as problem:
        lifecycle.park(writes, job, now, str(problem))
        return None


def _expire_lease(writes: Writes, job: Job) -> None:
    error = LeaseExpired(f"Attempt {job.attempts} did not report back within its timeout.")
    log_error(f"The {job} lost attempt {job.attempts}", error, logging.WARNING)
    writes.change_job(job, token="", last_error=error_text(error))
    if job.kind == Job.Kind.INVOCATION and not job.effect:
        writes.change_job(job, effect=Job.Effect.UNKNOWN)


def _take(writes: Writes, job: Job, now: datetime, check_row: bool) -> _Claim | None:
    """Start an attempt, or do whatever the job needs instead."""
    db, is_invocation = writes.db, job.kind == Job.Kind.INVOCATION
    binding = find_binding(job.machine)
    if binding is None:
        raise Missing(no_such_machine(job.machine))
    instance = None if job.kind == Job.Kind.MESSAGE else _read_row(db, binding, job)
    if is_invocation and (job.abandoned or not _is_wanted(binding, instance, job, now, check_row)):
        writes.change_job(job, abandoned=True)
        lifecycle.wind_up(writes, job, now)
        return None
    if turns.must_wait(db, job):
        writes.change_job(job, status=Job.Status.WAITING, due_at=now + lifecycle.RECHECK)
        return None
    work = _CALLABLES[Job.Kind(job.kind)](binding, job)
    if job.attempts >= work.retry.attempts:
        metrics.attempts(binding.machine.name, work.name, "exhaustions")
        error = LeaseExpired(f"Attempt {job.attempts}, the last, did not report back in time.")
        _give_up(writes, job, now, error)
        if is_invocation:
            writes.wake_for(job)
        return None
    try:
        call = work.call(db, job, instance, now, job.attempts + 1)
    except ValidationError:
        raise Missing("The stored payload or context no longer fits its type.") from None
    # Counted here, so that a call which kills its worker runs out of attempts.
    writes.change_job(
        job,
        status=Job.Status.RUNNING,
        attempts=call.attempt,
        token=os.urandom(8).hex(),
        due_at=call.deadline,
        started_at=call.started_at,
    )
    return _Claim(job, work, call)


def _read_row(db: str, binding: Binding, job: Job) -> Model | None:
    key = binding.key_from(job.object_id)
    for model in dict.fromkeys([binding.subclass(job.model), binding.model]):
        if found := statements.select(db, model, binding.model._meta.pk, [key], "none")[0]:
            is_same_run = record.own_data(binding, found[0]).get("run") == job.run
            return found[0] if is_same_run else None
    return None


def _is_wanted(
    binding: Binding, instance: Model | None, job: Job, now: datetime, check_row: bool
) -> bool:
    if instance is None:
        return False
    found = record.read(binding, instance)
    is_active = owner_of(job.name) in found.snapshot.configuration.paths
    has_overdue_timer = any(due <= now for due, _ in found.snapshot.pending_timers())
    if check_row and (has_overdue_timer or not is_active):
        raise _RowIsBehind(binding, instance)
    return is_active and found.jobs.get(job.name) == job.id.hex


def _store(db: str, claim: _Claim, outcome: Outcome) -> Job | None:
    """Record an attempt's end. Returns the job if its row now has a step to take."""
    with lifecycle.locked_jobs(db, [claim.job.id], "wait") as (writes, found, now):
        if not found:
            return None
        job = found[0]
        holds_lease = job.token == claim.job.token
        if holds_lease:
            _end_attempt(writes, job, now, claim, outcome)
        elif claim.job.kind == Job.Kind.INVOCATION and isinstance(outcome, Succeeded):
            _note_late_success(writes, job, now, outcome.value)
    return job if holds_lease and job.lane == Job.Lane.STEPS else None


def _end_attempt(writes: Writes, job: Job, now: datetime, claim: _Claim, outcome: Outcome) -> None:
    is_invocation = job.kind == Job.Kind.INVOCATION
    if isinstance(outcome, Succeeded):
        if is_invocation:
            writes.change_job(job, effect=Job.Effect.DONE, result={"value": outcome.value})
    elif isinstance(outcome, Postponed):
        writes.change_job(job, attempts=job.attempts - 1)
    else:
        writes.change_job(job, last_error=error_text(outcome.error))
        if is_invocation and outcome.uncertain and not job.effect:
            writes.change_job(job, effect=Job.Effect.UNKNOWN)

    if is_invocation and job.abandoned:
        lifecycle.wind_up(writes, job, now)
    elif isinstance(outcome, Failed):
        _give_up(writes, job, now, outcome.error)
    elif not isinstance(outcome, Succeeded):
        lifecycle.schedule(writes, job, now + outcome.delay)
    elif is_invocation:
        _hand_to_row(writes, job, now)
    elif job.kind != Job.Kind.COMPENSATION:
        writes.drop_job(job.id)
    elif job.effect != claim.job.effect:
        lifecycle.wind_up(writes, job, now)  # A late success came in while this ran.
    else:
        lifecycle.finish(writes, job, Job.Status.ABANDONED)


def _hand_to_row(writes: Writes, job: Job, now: datetime) -> None:
    # No wake-up: this worker takes the step itself.
    lifecycle.schedule(writes, job, now, wake=False, lane=Job.Lane.STEPS)


def _give_up(writes: Writes, job: Job, now: datetime, error: Exception) -> None:
    log_error(f"The {job} failed on attempt {job.attempts}", error)
    if job.kind == Job.Kind.INVOCATION:
        _hand_to_row(writes, job, now)
        writes.change_job(job, **lifecycle.failure_of(job, error))
    elif isinstance(error, Undeliverable):
        lifecycle.fail(writes, job, effect=Job.Effect.REFUSED, last_error=str(error))
    else:
        lifecycle.fail(writes, job, last_error=error_text(error))


def _note_late_success(writes: Writes, job: Job, now: datetime, value: object) -> None:
    """An attempt that lost its lease is never applied, but a compensation must hear of it."""
    if job.status == Job.Status.APPLIED or job.effect in (Job.Effect.DONE, Job.Effect.LATE):
        return
    writes.change_job(job, effect=Job.Effect.LATE, result=job.result | {"value": value})
    if job.status == Job.Status.ABANDONED:
        # Its compensation ran before there was anything to undo.
        lifecycle.wind_up(writes, job, now)
