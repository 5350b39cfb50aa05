"""Finding due jobs. Each queue and machine has a share of its own, and the shares take turns."""

import time
from collections import deque
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import QuerySet

from django_statekit.db import clock, select_sql
from django_statekit.tables import Job, LimitBucket

# Only the index of shares has this order, so no planner picks one that mixes shares.
SHARE_ORDER = ("due_at", "created_at", "id")
_GLANCE = 20  # With fewer jobs due than this, one query finds every share.
_DUE_AT: Any = Job._meta.get_field("due_at")


class Share(NamedTuple):
    queue: str
    machine: str


def job_table(db: str, index: str) -> str:
    """Left to itself, MySQL may enter an index at its start and walk to the row that it wants."""
    hint = f" FORCE INDEX ({index})" if connections[db].vendor == "mysql" else ""
    return Job._meta.db_table + hint


def first_rows(db: str, count: int) -> str:
    """If PostgreSQL saw a limit above the rows that it expects, it would read and sort them all."""
    is_postgresql = connections[db].vendor == "postgresql"
    return f"LIMIT (SELECT {count:d})" if is_postgresql else f"LIMIT {count:d}"


def jobs_of(db: str, lane: str) -> QuerySet[Job]:
    return Job.objects.using(db).filter(lane=lane)


def next_due(db: str, lane: str) -> datetime | None:
    """When the next job that is not held back falls due."""
    held_back = (Job.Status.PARKED, Job.Status.WAITING)
    jobs = jobs_of(db, lane).filter(due_at__isnull=False).exclude(status__in=held_back)
    return jobs.order_by("due_at").values_list("due_at", flat=True).first()


class DueJobs:
    """The shares of one lane that had due jobs at the last look."""

    def __init__(self, db: str, lane: str) -> None:
        self.db = db
        self.lane = lane
        self.shares: deque[Share] = deque()
        self.looked_at = 0.0
        self.upcoming: datetime | None = None  # the next time at which there is more to do
        self.has_due_limits = False

    def look(self, queues: Collection[str] | None = None) -> None:
        """`queues` is None for all of them."""
        with connections[self.db].cursor() as cursor:
            cursor.execute(_glance_sql(self.db), [self.lane])
            rows = cursor.fetchall()
        ((release_at, reading),) = ((at, now) for queue, _, at, now in rows if queue is None)
        now = clock.estimate(self.db) if reading is None else clock.observe(self.db, reading)
        self.looked_as_of, self.looked_at = now, time.monotonic()
        self.now = clock.running_from(now)
        first = sorted(
            (_moment(due), Share(queue, machine))
            for queue, machine, due, _ in rows
            if queue is not None
        )
        if len(first) == _GLANCE and first[-1][0] <= now:
            first = sorted(self._first_of_each_share(queues))
        first = [(due, share) for due, share in first if queues is None or share.queue in queues]
        found = dict.fromkeys(share for due, share in first if due <= now)
        # A share that has just appeared has had no turn, so it goes first.
        known = [share for share in self.shares if share in found]
        self.shares = deque([*(share for share in found if share not in known), *known])
        times = [due for due, _ in first]
        if self.lane == Job.Lane.CALLS and release_at is not None:
            times.append(_moment(release_at))
            self.has_due_limits = times[-1] <= now
        else:
            self.has_due_limits = False
        self.upcoming = min((due for due in times if due > now), default=None)

    def end_turn(self, *, has_more: bool) -> None:
        """For the share at the front."""
        share = self.shares.popleft()
        if has_more:
            self.shares.append(share)

    def seconds_to_upcoming(self) -> float | None:
        return max((self.upcoming - self.now()).total_seconds(), 0) if self.upcoming else None

    def _first_of_each_share(
        self, queues: Collection[str] | None
    ) -> Iterator[tuple[datetime, Share]]:
        """Skips along the index, so that a backlog is never read."""
        for queue in self._queues() if queues is None else queues:
            machine = ""
            while row := self._first("queue = %s AND machine > %s", queue, machine):
                _, machine, due = row
                yield _moment(due), Share(queue, machine)

    def _queues(self) -> Iterator[str]:
        yield (queue := "")
        while row := self._first("queue > %s AND machine > %s", queue, ""):
            yield (queue := row[0])

    def _first(self, condition: str, *values: str) -> Any:
        with connections[self.db].cursor() as cursor:
            cursor.execute(
                f"SELECT queue, machine, due_at FROM {job_table(self.db, 'statekit_job_share')} "
                f"WHERE lane = %s AND {condition} AND due_at IS NOT NULL "
                "ORDER BY queue, machine, due_at LIMIT 1",
                [self.lane, *values],
            )
            return cursor.fetchone()


@cache
def _glance_sql(db: str) -> str:
    """One row with the next release from a limit and the time, and one for each early job."""
    now = clock.NOW_SQL.get(connections[db].vendor, "NULL")
    return (
        f"SELECT NULL, NULL, MIN(release_at), {now} FROM {LimitBucket._meta.db_table} UNION ALL "
        f"SELECT queue, machine, due_at, NULL FROM (SELECT queue, machine, due_at FROM "
        f"{job_table(db, 'statekit_job_due')} WHERE lane = %s AND due_at IS NOT NULL "
        f"ORDER BY due_at {first_rows(db, _GLANCE)}) AS earliest"
    )


def _moment(stored: datetime | str) -> datetime:
    moment: datetime = _DUE_AT.to_python(stored)
    return moment.replace(tzinfo=UTC)


def lock_due(
    db: str, lane: str, share: Share, now: datetime, count: int
) -> tuple[list[Job], datetime]:
    """Up to `count` of a share's due jobs that nobody else holds, the oldest first."""
    only = select_sql.Filter(
        _oldest_due, {"lane": lane, "queue": share.queue, "due_at": now}, count
    )
    machine: Any = Job._meta.get_field("machine")
    return select_sql.select(db, Job, machine, [share.machine], "skip", only)


def _oldest_due(jobs: QuerySet[Job]) -> QuerySet[Job]:
    given = select_sql.PARAMETER
    jobs = jobs.filter(lane=given).filter(queue=given).filter(due_at__lte=given)
    return jobs.order_by(*SHARE_ORDER)
