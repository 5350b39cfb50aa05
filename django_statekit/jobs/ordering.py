"""Outputs reach a listener in order, and so do one row's messages to another."""

from django.db.models import QuerySet

from django_statekit.lifecycle.phases import move
from django_statekit.rows import job_changes
from django_statekit.tables import Job

_ORDERED = (Job.Kind.OUTPUT, Job.Kind.MESSAGE)


def _same_queue(db: str, job: Job) -> QuerySet[Job]:
    same_row = Job.objects.using(db).filter(object_id=job.object_id, run=job.run)
    # A refused message does not hold up the ones after it.
    return same_row.filter(kind=job.kind, name=job.name).exclude(effect=Job.Effect.REFUSED)


def must_wait(db: str, job: Job) -> bool:
    return job.kind in _ORDERED and _same_queue(db, job).filter(position__lt=job.position).exists()


def release_next(db: str, job: Job) -> None:
    """Call after the commit that ended `job`, since the next may start waiting until then."""
    if job.kind not in _ORDERED:
        return
    # By position, so that the index skips the thousands of messages that `on_exit` can send.
    later = _same_queue(db, job).filter(position__gt=job.position).order_by("position")
    first = later.values_list("id", flat=True).first()
    if first is None or _same_queue(db, job).filter(id=job.id).exists():
        return
    with job_changes.locked_jobs(db, [first], "wait") as (writes, found, now):
        if found and found[0].status == Job.Status.WAITING:
            job_changes.store(writes, found[0], move(found[0].state, "release", due_at=now))
