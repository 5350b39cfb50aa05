"""Storing what the lifecycle's rules make of a job. Each change is made with the job locked."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from uuid import UUID

from django_statekit.db import select_sql
from django_statekit.db.transaction import Transaction
from django_statekit.lifecycle import hooks, rules
from django_statekit.lifecycle.phases import FAILED, JobState, Phase, move
from django_statekit.logs import log_error, logger
from django_statekit.tables import Job

from .pending_writes import PendingWrites

RECHECK = timedelta(minutes=1)  # for a job that is parked or waiting


@contextmanager
def locked_jobs(
    db: str, ids: Sequence[UUID], lock: select_sql.Lock
) -> Iterator[tuple[PendingWrites, list[Job], datetime]]:
    """A transaction that holds jobs. Rows come before jobs, so it must not go on to lock a row."""
    writes = PendingWrites(db)
    with Transaction(writes.connection):
        yield writes, *select_sql.select(db, Job, Job._meta.pk, ids, lock)
        writes.flush(last=True)


def store(writes: PendingWrites, job: Job, state: JobState, *, wake: bool = True) -> None:
    """Pass `wake=False` if the caller is about to run the job itself."""
    phase = state.phase
    if phase is Phase.DELETED:
        writes.drop_job(job.id)
        return
    columns = vars(job)
    changes = {name: new for name, new in state._asdict().items() if new is not columns[name]}
    if changes:
        writes.change_job(job, **changes)
    if wake and "due_at" in changes and phase in (Phase.CALL_DUE, Phase.STEP_DUE):
        writes.wake_for(job)


def park(writes: PendingWrites, job: Job, now: datetime, why: str) -> None:
    """Keep a job that this process has no place for. A deploy or migration may give it one."""
    if job.status != Job.Status.PARKED:
        logger.warning("Parked the %s.", job)
    store(writes, job, move(job.state, "park", due_at=now + RECHECK, last_error=why))


def step_raised(
    writes: PendingWrites, job: Job, now: datetime, error: Exception, *, at_commit: bool = False
) -> None:
    store(writes, job, state := rules.step_raised(job.state, now, error, at_commit=at_commit))
    hooks.step_raised(f"the step of the {job}", error)
    if state.phase in FAILED:
        log_error(f"The step of the {job} raised, and has failed", error)
    else:
        # An action that raises is a bug, so it is reported at once, and not at each retry.
        level = logging.ERROR if state.step_failures == 1 else logging.WARNING
        log_error(f"The step of the {job} raised, and will be retried", error, level)
