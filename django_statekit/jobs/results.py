"""Ending an attempt at a call: what its outcome does to its job."""

from datetime import datetime

from django_statekit.logs import error_text
from django_statekit.middleware import Failed, Outcome, Postponed, Succeeded
from django_statekit.rows import job_changes
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.tables import Job

from .claims import Claim


def record_end(
    writes: PendingWrites, job: Job, now: datetime, claim: Claim, outcome: Outcome
) -> bool:
    """Call with the job locked. Says whether its row now has a step to take."""
    if job.token == claim.job.token:
        _end_attempt(writes, job, now, claim, outcome)
        return job.lane == Job.Lane.STEPS
    if claim.job.kind == Job.Kind.INVOCATION and isinstance(outcome, Succeeded):
        _note_late_success(writes, job, now, outcome.value)
    return False


def _end_attempt(
    writes: PendingWrites, job: Job, now: datetime, claim: Claim, outcome: Outcome
) -> None:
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
        job_changes.compensate_or_close(writes, job, now)
    elif isinstance(outcome, Failed):
        job_changes.give_up(writes, job, now, outcome.error)
    elif not isinstance(outcome, Succeeded):
        job_changes.schedule(writes, job, now + outcome.delay)
    elif is_invocation:
        job_changes.hand_to_row(writes, job, now)
    elif job.kind != Job.Kind.COMPENSATION:
        writes.drop_job(job.id)
    elif job.effect != claim.job.effect:
        job_changes.compensate_or_close(writes, job, now)  # A late success came in while this ran.
    else:
        job_changes.finish(writes, job, Job.Status.ABANDONED)


def _note_late_success(writes: PendingWrites, job: Job, now: datetime, value: object) -> None:
    """An attempt that lost its lease is never applied, but a compensation must hear of it."""
    if job.status == Job.Status.APPLIED or job.effect in (Job.Effect.DONE, Job.Effect.LATE):
        return
    writes.change_job(job, effect=Job.Effect.LATE, result=job.result | {"value": value})
    if job.status == Job.Status.ABANDONED:
        # Its compensation ran before there was anything to undo.
        job_changes.compensate_or_close(writes, job, now)
