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
from django_statekit.lifecycle import rules
from django_statekit.lifecycle.functions import JobFunction, Missing
from django_statekit.lifecycle.phases import move
from django_statekit.logs import log_error
from django_statekit.middleware import Call
from django_statekit.rows import job_changes, state_data
from django_statekit.rows.batches import Batch
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label, no_such_machine
from django_statekit.rows.job_functions import function_of, next_call
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.rows.timers_and_results import catch_up
from django_statekit.tables import Job

from . import ordering
from .messages import message_function


class _RowIsBehind(Exception):
    """The row has a step to take first, which may cancel the call."""

    def __init__(self, bound: BoundMachine, instance: Model) -> None:
        self.bound = bound
        self.instance = instance


@dataclass
class Claim:
    job: Job  # as the claim left it
    function: JobFunction
    call: Call


def claim_job(db: str, job_id: UUID, *, check_row: bool = True) -> Claim | bool:
    """A claim if there is a call to make. Otherwise, whether the job was free and due."""
    is_due = False
    try:
        with job_changes.locked_jobs(db, [job_id], "skip") as (writes, found, now):
            is_due = bool(found) and found[0].is_due(Job.Lane.CALLS, now)
            return is_due and (_claim_locked(writes, found[0], now, check_row) or True)
    except _RowIsBehind as behind:
        bound, instance = behind.bound, behind.instance
    except Exception as error:
        if not is_due:
            raise
        # Such as a row that its model cannot load. It must not hold up the jobs behind it.
        _put_off(db, job_id, error)
        return True
    step = partial(catch_up, bound=bound)
    Batch(db, bound, type(instance), step).run([bound.key_of(instance)])
    return claim_job(db, job_id, check_row=False) or True


def _put_off(db: str, job_id: UUID, error: Exception) -> None:
    with job_changes.locked_jobs(db, [job_id], "skip") as (writes, found, now):
        for job in found:
            _expire_lease(writes, job, now)
            if job.is_due(Job.Lane.CALLS, now):
                job_changes.step_raised(writes, job, now, error)


def _expire_lease(writes: PendingWrites, job: Job, now: datetime) -> None:
    if job.token and job.is_due(Job.Lane.CALLS, now):
        error = rules.lease_error(job.state)
        log_error(f"The {job} lost attempt {job.attempts}", error, logging.WARNING)
        state = rules.expire_lease(job.state, now)
        job_changes.store(writes, job, state, wake=state.lane == Job.Lane.STEPS)


def _claim_locked(writes: PendingWrites, job: Job, now: datetime, check_row: bool) -> Claim | None:
    _expire_lease(writes, job, now)
    if job.lane != Job.Lane.CALLS:
        return None
    try:
        return _begin_attempt(writes, job, now, check_row)
    except (Missing, Stranded) as problem:
        job_changes.park(writes, job, now, str(problem))
        return None


def _begin_attempt(writes: PendingWrites, job: Job, now: datetime, check_row: bool) -> Claim | None:
    """None if the job needs something other than a call, which is then done."""
    db, is_message = writes.db, job.kind == Job.Kind.MESSAGE
    bound = machine_by_label(job.machine)
    if bound is None:
        raise Missing(no_such_machine(job.machine))
    instance = None if is_message else _read_row(db, bound, job)
    if job.kind == Job.Kind.INVOCATION and not _is_wanted(bound, instance, job, now, check_row):
        job_changes.store(writes, job, rules.abandon(job.state, now))
        return None
    if ordering.must_wait(db, job):
        job_changes.store(writes, job, move(job.state, "wait", due_at=now + job_changes.RECHECK))
        return None
    function = message_function(bound, job) if is_message else function_of(bound, job)
    state = rules.begin_attempt(job.state, now, function.retry, function.timeout, _new_token())
    if not state.token:
        metrics.attempts(bound.machine.name, function.name, "exhaustions")
        log_error(f"The {job} failed on attempt {job.attempts}", rules.lease_error(state))
        job_changes.store(writes, job, state)
        return None
    try:
        call = next_call(db, bound, job, function, instance, now)
    except ValidationError:
        raise Missing("The stored payload or context no longer fits its type.") from None
    job_changes.store(writes, job, state)
    return Claim(job, function, call)


def _new_token() -> str:
    return os.urandom(8).hex()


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
    if instance is None or job.abandoned:
        return False
    found = state_data.read(bound, instance)
    is_active = owner_of(job.name) in found.snapshot.configuration.paths
    has_overdue_timer = any(due <= now for due, _ in found.snapshot.pending_timers())
    if check_row and (has_overdue_timer or not is_active):
        raise _RowIsBehind(bound, instance)
    return is_active and found.jobs.get(job.name) == job.id.hex
