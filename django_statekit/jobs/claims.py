"""Starting an attempt at a call: taking its job under a lease."""

import logging
import os
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from uuid import UUID

from django.db.models import Model
from pydantic import ValidationError

from django_statekit import metrics
from django_statekit.charts.errors import Stranded
from django_statekit.charts.nodes import owner_of
from django_statekit.db import select_sql
from django_statekit.logs import error_text, log_error
from django_statekit.middleware import Call
from django_statekit.rows import job_changes, state_data
from django_statekit.rows.batches import Batch
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label, no_such_machine
from django_statekit.rows.job_functions import (
    JobFunction,
    Missing,
    invocation_callable,
    listener_callable,
)
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.rows.timers_and_results import catch_up
from django_statekit.tables import Job

from . import ordering
from .messages import message_callable
from .run_steps import is_due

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

    def __init__(self, bound: BoundMachine, instance: Model) -> None:
        self.bound = bound
        self.instance = instance


@dataclass
class Claim:
    job: Job
    work: JobFunction
    call: Call


def recover(db: str, job_id: UUID, error: Exception) -> Claim | None:
    """Deal with what `try_claim` raised, once its transaction has been rolled back."""
    if isinstance(error, _RowIsBehind):
        try:
            _catch_up(db, error.bound, error.instance)
            with job_changes.locked_jobs(db, [job_id], "skip") as (writes, found, now):
                return try_claim(writes, found[0], now, check_row=False) if found else None
        except Exception as another:
            error = another
    # Such as a row that its model cannot load. It must not hold up the jobs behind it.
    _put_off(db, job_id, error)
    return None


def _put_off(db: str, job_id: UUID, error: Exception) -> None:
    with job_changes.locked_jobs(db, [job_id], "skip") as (writes, found, now):
        if found and is_due(job := found[0], Job.Lane.CALLS, now):
            if job.token:
                _expire_lease(writes, job)
            job_changes.step_raised(writes, job, now, error)


def _catch_up(db: str, bound: BoundMachine, instance: Model) -> None:
    work = partial(catch_up, bound=bound)
    Batch(db, bound, type(instance), work).run([bound.key_of(instance)])


def try_claim(
    writes: PendingWrites, job: Job, now: datetime, check_row: bool = True
) -> Claim | None:
    """Call with the job locked, and pass what this raises to `recover`."""
    if not is_due(job, Job.Lane.CALLS, now):
        return None
    if job.token:
        _expire_lease(writes, job)
    try:
        return _take(writes, job, now, check_row)
    except (Missing, Stranded) as problem:
        job_changes.park(writes, job, now, str(problem))
        return None


def _expire_lease(writes: PendingWrites, job: Job) -> None:
    error = LeaseExpired(f"Attempt {job.attempts} did not report back within its timeout.")
    log_error(f"The {job} lost attempt {job.attempts}", error, logging.WARNING)
    writes.change_job(job, token="", last_error=error_text(error))
    if job.kind == Job.Kind.INVOCATION and not job.effect:
        writes.change_job(job, effect=Job.Effect.UNKNOWN)


def _take(writes: PendingWrites, job: Job, now: datetime, check_row: bool) -> Claim | None:
    """Start an attempt, or do whatever the job needs instead."""
    db, is_invocation = writes.db, job.kind == Job.Kind.INVOCATION
    bound = machine_by_label(job.machine)
    if bound is None:
        raise Missing(no_such_machine(job.machine))
    instance = None if job.kind == Job.Kind.MESSAGE else _read_row(db, bound, job)
    if is_invocation and (job.abandoned or not _is_wanted(bound, instance, job, now, check_row)):
        writes.change_job(job, abandoned=True)
        job_changes.compensate_or_close(writes, job, now)
        return None
    if ordering.must_wait(db, job):
        writes.change_job(job, status=Job.Status.WAITING, due_at=now + job_changes.RECHECK)
        return None
    work = _CALLABLES[Job.Kind(job.kind)](bound, job)
    if job.attempts >= work.retry.attempts:
        metrics.attempts(bound.machine.name, work.name, "exhaustions")
        error = LeaseExpired(f"Attempt {job.attempts}, the last, did not report back in time.")
        job_changes.give_up(writes, job, now, error)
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
    return Claim(job, work, call)


def _read_row(db: str, bound: BoundMachine, job: Job) -> Model | None:
    key = bound.key_from(job.object_id)
    for model in dict.fromkeys([bound.subclass(job.model), bound.model]):
        if found := select_sql.select(db, model, bound.model._meta.pk, [key], "none")[0]:
            is_same_run = state_data.own_data(bound, found[0]).get("run") == job.run
            return found[0] if is_same_run else None
    return None


def _is_wanted(
    bound: BoundMachine, instance: Model | None, job: Job, now: datetime, check_row: bool
) -> bool:
    if instance is None:
        return False
    found = state_data.read(bound, instance)
    is_active = owner_of(job.name) in found.snapshot.configuration.paths
    has_overdue_timer = any(due <= now for due, _ in found.snapshot.pending_timers())
    if check_row and (has_overdue_timer or not is_active):
        raise _RowIsBehind(bound, instance)
    return is_active and found.jobs.get(job.name) == job.id.hex
