"""The changes of status that jobs go through. Each is made with the job locked."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django_statekit.charts.attempts import failure_payload
from django_statekit.db import select_sql
from django_statekit.db.transaction import Transaction
from django_statekit.logs import error_text, log_error, logger
from django_statekit.retry import Exponential, Permanent, Retry
from django_statekit.tables import Job

from .pending_writes import PendingWrites

# For steps and messages, which fail through a bug or a deadlock: about eight minutes in all.
STEP_RETRY = Retry(attempts=10, backoff=Exponential(1, cap=300))
RECHECK = timedelta(minutes=1)


class Undeliverable(Permanent):
    """A message's row refused it, or is gone."""


@contextmanager
def locked_jobs(
    db: str, ids: Sequence[UUID], lock: select_sql.Lock, only: select_sql.Filter | None = None
) -> Iterator[tuple[PendingWrites, list[Job], datetime]]:
    """A transaction that holds jobs and no row, and so must not go on to lock one."""
    writes = PendingWrites(db)
    with Transaction(writes.connection):
        yield writes, *select_sql.select(db, Job, Job._meta.pk, ids, lock, only)
        writes.flush(last=True)


def schedule(
    writes: PendingWrites, job: Job, due: datetime, *, wake: bool = True, **changes: Any
) -> None:
    writes.change_job(job, status=Job.Status.PENDING, due_at=due, token="", **changes)
    if wake:
        writes.wake_for(job)


def fail(writes: PendingWrites, job: Job, **changes: Any) -> None:
    writes.change_job(
        job, status=Job.Status.FAILED, due_at=None, token="", unique_key=None, **changes
    )


def finish(writes: PendingWrites, job: Job, status: str) -> None:
    writes.change_job(job, status=status, lane="", due_at=None, token="", unique_key=None)


def park(writes: PendingWrites, job: Job, now: datetime, why: str) -> None:
    """Keep a job that this process has no place for. A deploy or migration may give it one."""
    if job.status != Job.Status.PARKED:
        logger.warning("Parked the %s.", job)
    writes.change_job(job, status=Job.Status.PARKED, due_at=now + RECHECK, last_error=why)


def step_raised(writes: PendingWrites, job: Job, now: datetime, error: Exception) -> None:
    failures = job.step_failures + 1
    changes: dict[str, Any] = {"step_failures": failures, "last_error": error_text(error)}
    if job.kind == Job.Kind.TIMER:
        changes["attempts"] = failures
    delay = STEP_RETRY.decide(error, failures, timedelta(0))
    if isinstance(delay, timedelta):
        log_error(f"The step of the {job} raised, and will be retried", error, logging.WARNING)
        schedule(writes, job, now + delay, **changes)
    else:
        log_error(f"The step of the {job} raised, and has failed", error)
        fail(writes, job, **changes)


def failure_of(job: Job, error: Exception) -> dict[str, Any]:
    """The changes that hand an invocation's failure to its row's chart."""
    result = job.result | {"error": failure_payload(error, bool(job.effect))}
    return {"lane": Job.Lane.STEPS, "result": result, "last_error": error_text(error)}


def hand_to_row(writes: PendingWrites, job: Job, now: datetime) -> None:
    # No wake-up: this worker takes the step itself.
    schedule(writes, job, now, wake=False, lane=Job.Lane.STEPS)


def give_up(writes: PendingWrites, job: Job, now: datetime, error: Exception) -> None:
    log_error(f"The {job} failed on attempt {job.attempts}", error)
    if job.kind == Job.Kind.INVOCATION:
        hand_to_row(writes, job, now)
        writes.change_job(job, **failure_of(job, error))
    elif isinstance(error, Undeliverable):
        fail(writes, job, effect=Job.Effect.REFUSED, last_error=str(error))
    else:
        fail(writes, job, last_error=error_text(error))


def abandon(writes: PendingWrites, job: Job, now: datetime) -> None:
    """The invocation's state has been left. A running attempt winds it up when it returns."""
    if job.abandoned or job.status in Job.FINISHED:
        return
    writes.change_job(job, abandoned=True)
    if not job.token:
        compensate_or_close(writes, job, now)


def compensate_or_close(writes: PendingWrites, job: Job, now: datetime) -> None:
    """End an abandoned invocation, or turn it into the compensation for what it may have done."""
    if job.effect and job.data["compensates"]:
        fresh: dict[str, Any] = {
            "attempts": 0,
            "step_failures": 0,
            "started_at": None,
            "unique_key": None,
        }
        schedule(writes, job, now, kind=Job.Kind.COMPENSATION, lane=Job.Lane.CALLS, **fresh)
    else:
        finish(writes, job, Job.Status.ABANDONED)
