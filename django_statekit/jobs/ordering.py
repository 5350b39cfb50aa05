"""Outputs reach a listener in order, and so do one row's messages to another."""

from django.db.models import QuerySet

from django_statekit.rows import job_changes
from django_statekit.tables import Job

_ORDERED = (Job.Kind.OUTPUT, Job.Kind.MESSAGE)


def _in_turn(db: str, job: Job) -> QuerySet[Job]:
    same_row = Job.objects.using(db).filter(object_id=job.object_id, run=job.run)
    # A refused message has had its turn.
    return same_row.filter(kind=job.kind, name=job.name).exclude(effect=Job.Effect.REFUSED)


def must_wait(db: str, job: Job) -> bool:
    return job.kind in _ORDERED and _in_turn(db, job).filter(position__lt=job.position).exists()


def release_next(db: str, job: Job) -> None:
    """Call after the commit that ended `job`, so that a job that saw it still there is found."""
    if job.kind not in _ORDERED:
        return
    first = _in_turn(db, job).order_by("position").values_list("id", flat=True).first()
    if first is None:
        return
    with job_changes.locked_jobs(db, [first], "wait") as (writes, found, now):
        if found and found[0].status == Job.Status.WAITING:
            job_changes.schedule(writes, found[0], now)
