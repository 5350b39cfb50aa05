"""The periodic sweep: making up for lost wake-ups, and showing that workers are alive."""

from datetime import datetime, timedelta

from django.dispatch import Signal

from django_statekit import metrics
from django_statekit.conf import options
from django_statekit.rows.pending_writes import Wake
from django_statekit.tables import Heartbeat, Job

from . import due, limits
from .due import DueJobs, jobs_of
from .wakeups import SLOT, wake

_SWEEP_JOBS = 10_000

sweeping = Signal()
"""Sent with `db` at each sweep, to fit the rows that old code has moved."""


def sweep(db: str) -> bool:
    """Publish wake-ups for what is due before the sweep after next, even if sent before.

    Says whether they all reached the broker.
    """
    wakes: dict[tuple[str, str, float], Wake] = {}
    for lane in Job.Lane.values:
        (jobs := DueJobs(db, lane)).look()
        now = jobs.looked_as_of
        soon = now + timedelta(seconds=min(options().HORIZON, 2 * options().SWEEP_INTERVAL))
        upcoming = jobs_of(db, lane).filter(due_at__gt=now, due_at__lte=soon).order_by("due_at")
        found = [(share.queue, now) for share in jobs.shares]
        found += upcoming.values_list("queue", "due_at").distinct()[:_SWEEP_JOBS]
        for queue, due_at in found:
            queue = queue if lane == Job.Lane.CALLS else ""
            slot = 0 if due_at == now else due_at.timestamp() // SLOT
            wakes[lane, queue, slot] = Wake(lane, queue, due_at)
    is_published = wake(db, wakes.values(), again=True)
    housekeeping(db, now)
    return is_published


def housekeeping(db: str, now: datetime) -> None:
    """The part of a sweep that needs no broker."""
    limits.sweep_buckets(db, now)
    report_backlog(db, now)
    record_heartbeat(db, now)
    sweeping.send(None, db=db)


def record_heartbeat(db: str, now: datetime) -> None:
    """Note that the jobs have been looked through, so that doctor sees a stopped sweep early."""
    beats = Heartbeat.objects.using(db)
    if not beats.update(at=now):
        beats.get_or_create(pk=1, defaults={"at": now})


def last_heartbeat(db: str) -> datetime | None:
    return Heartbeat.objects.using(db).values_list("at", flat=True).first()


def report_backlog(db: str, now: datetime) -> None:
    if metrics.is_collecting():
        oldest = min(due.next_due(db, lane) or now for lane in Job.Lane.values)
        metrics.oldest_due(db, max((now - oldest).total_seconds(), 0))
