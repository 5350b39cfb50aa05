"""Finding what is due, for Celery tasks, `statekit run` and virtual time alike."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import QuerySet

from django_statekit import metrics
from django_statekit.conf import options
from django_statekit.db import clock
from django_statekit.db.querysets import CHUNK, pages
from django_statekit.rows.pending_writes import Wake
from django_statekit.tables import Heartbeat, Job

from .databases import reset_if_broken
from .run_calls import run_calls
from .run_steps import Candidate, run_steps
from .wakeups import SLOT, next_tick, wake

_CALLS_PAGE = 50
_TASK_SECONDS = 10
_ROUNDS = 1000
_SWEEP_JOBS = 10_000


def _lane(db: str, lane: str) -> QuerySet[Job]:
    return Job.objects.using(db).filter(lane=lane)


@dataclass
class DueJobScan:
    """One pass over the jobs of a lane that are due when it starts."""

    db: str
    lane: str
    queue: str | None = None  # None for every queue
    should_stop: Callable[[], bool] = bool
    on_backlog: Callable[[], object] = bool
    done: int = 0
    busy: int = 0

    def run(self, now: datetime) -> "DueJobScan":
        is_steps = self.lane == Job.Lane.STEPS
        for page in self._pages(now, CHUNK if is_steps else _CALLS_PAGE):
            # Any call may be slow, so two are already a backlog.
            if len(page) >= (CHUNK if is_steps else 2):
                self.on_backlog()
            if self.should_stop():
                break
            if is_steps:
                done = run_steps(self.db, page)
            else:
                done = run_calls(self.db, page, self.should_stop)
            self.done += done
            self.busy += len(page) - done
        return self

    def _pages(self, now: datetime, size: int) -> Iterator[list[Candidate]]:
        jobs = _lane(self.db, self.lane).filter(due_at__lte=now)
        if self.queue is not None and self.lane == Job.Lane.CALLS:
            jobs = jobs.filter(queue=self.queue)
        for page in pages(jobs, ["due_at", "id"], *Candidate._fields[2:], size=size):
            yield [Candidate(job_id, due_at, *row) for due_at, job_id, *row in page]


def run_round(db: str) -> int:
    """Run what is due now, timers first."""
    return sum(DueJobScan(db, lane).run(clock.read(db)).done for lane in Job.Lane.values)


def run_due(db: str) -> int:
    """Run everything that is due, and what that makes due. Returns how many jobs were run."""
    total = 0
    for _ in range(_ROUNDS):
        if not (done := run_round(db)):
            break
        total += done
    return total


def run_woken(db: str, lane: str, queue: str, due: float | None) -> None:
    """Answer a wake-up, and leave another for whatever this one cannot finish."""
    stop_at = time.monotonic() + _TASK_SECONDS
    shared = False

    def is_time_up() -> bool:
        return time.monotonic() > stop_at

    def wake_again(moment: datetime, *, again: bool) -> None:
        wake(db, [Wake(lane, queue, moment)], again=again)

    def wake_another_worker() -> None:
        nonlocal shared
        if not shared:
            shared = True
            wake_again(now, again=True)

    reset_if_broken(db)
    now = clock.read(db)
    if due is not None and (early := due - now.timestamp()) > 0:
        if early > SLOT:
            # This worker's clock is ahead of the database's.
            wake_again(now + timedelta(seconds=early), again=True)
        else:
            time.sleep(early)
            now = clock.read(db)
    scan = DueJobScan(db, lane, queue, is_time_up, wake_another_worker).run(now)
    if is_time_up():
        wake_again(now, again=True)
    elif scan.busy:
        wake_again(next_tick(db), again=False)


def next_due(db: str, lane: str) -> datetime | None:
    """When the next job that is not held back falls due."""
    held_back = (Job.Status.PARKED, Job.Status.WAITING)
    jobs = _lane(db, lane).filter(due_at__isnull=False).exclude(status__in=held_back)
    return jobs.order_by("due_at").values_list("due_at", flat=True).first()


def sweep(db: str) -> None:
    """Publish wake-ups for what is due before the sweep after next, even if sent before."""
    now = clock.read(db)
    soon = now + timedelta(seconds=min(options().HORIZON, 2 * options().SWEEP_INTERVAL))
    wakes: dict[tuple[str, str, float], Wake] = {}
    for lane in Job.Lane.values:
        jobs = _lane(db, lane)
        overdue = jobs.filter(due_at__lte=now).values_list("queue", flat=True).distinct()
        upcoming = jobs.filter(due_at__gt=now, due_at__lte=soon).order_by("due_at")
        found = [(queue, now) for queue in overdue]
        found += upcoming.values_list("queue", "due_at").distinct()[:_SWEEP_JOBS]
        for queue, due in found:
            queue = queue if lane == Job.Lane.CALLS else ""
            slot = 0 if due == now else due.timestamp() // SLOT
            wakes[lane, queue, slot] = Wake(lane, queue, due)
    wake(db, wakes.values(), again=True)
    report_backlog(db, now)
    record_heartbeat(db, now)


def record_heartbeat(db: str, now: datetime) -> None:
    """Note that the jobs have been looked through, so that doctor sees a stopped sweep early."""
    beats = Heartbeat.objects.using(db)
    if not beats.update(at=now):
        beats.get_or_create(pk=1, defaults={"at": now})


def last_heartbeat(db: str) -> datetime | None:
    return Heartbeat.objects.using(db).values_list("at", flat=True).first()


def report_backlog(db: str, now: datetime) -> None:
    if metrics.is_collecting():
        oldest = min(next_due(db, lane) or now for lane in Job.Lane.values)
        metrics.oldest_due(db, max((now - oldest).total_seconds(), 0))
