"""Keeping calls within their `Limit`s, across all workers.

Each key of a limit has a bucket: a row that is locked while its calls are counted. A job with no
room joins the bucket's line, where it has no due time and no scan meets it. The oldest in the line
are released when an attempt ends, or at the bucket's `release_at`.

Jobs are locked before buckets. Whoever holds a bucket never waits for a job.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from django.db.models import Q, QuerySet

from django_statekit.columns import digest
from django_statekit.conf import options
from django_statekit.db import clock, select_sql
from django_statekit.db.querysets import CHUNK, chunks
from django_statekit.db.transaction import Transaction
from django_statekit.lifecycle.functions import limits_in
from django_statekit.lifecycle.limit_allowance import Allowance
from django_statekit.lifecycle.phases import move
from django_statekit.middleware import Limit
from django_statekit.rows import job_changes
from django_statekit.rows.bound_machine import all_machines
from django_statekit.rows.pending_writes import PendingWrites, Wake
from django_statekit.tables import Job, LimitBucket, PausedLimit

from .due import first_rows, job_table

_UNCLAIMED = 1.0  # seconds until the first look at whether a released job has been cancelled
_UNUSED = timedelta(minutes=1)

Limits = Mapping[str, Limit]  # by the key of the bucket


class _InLine(NamedTuple):
    id: UUID
    status: str
    queue: str


class Buckets:
    """Locks buckets until the caller's transaction ends. Call `settle` last."""

    def __init__(self, writes: PendingWrites, wanted: Limits, others: Iterable[str] = ()) -> None:
        """Buckets are made for `wanted`, and take its numbers. `others` may no longer exist."""
        self.writes, self.db = writes, writes.db
        self.buckets, self.now = self._lock(wanted, {*wanted, *others})
        for key, limit in wanted.items():
            self.buckets[key].concurrency, self.buckets[key].rate = limit.concurrency, limit.window
        self.paused = paused_names(self.db)
        self.allowances = dict(self._count())
        self.lines: dict[str, list[UUID]] = {}
        self.admitted = dict.fromkeys(self.buckets, 0)
        self.room = {key: self._room(key) for key in self.buckets}

    def _lock(self, wanted: Limits, keys: set[str]) -> tuple[dict[str, LimitBucket], datetime]:
        while True:
            pk = LimitBucket._meta.pk
            found, now = select_sql.select(self.db, LimitBucket, pk, list(keys), "wait")
            buckets = {bucket.pk: bucket for bucket in found}
            if not (missing := sorted(wanted.keys() - buckets.keys())):
                return buckets, now
            new = [LimitBucket(key, name=wanted[key].name, checked_at=now) for key in missing]
            LimitBucket.objects.using(self.db).bulk_create(new, ignore_conflicts=True)

    def _count(self) -> Iterator[tuple[str, Allowance]]:
        """A slot is in use for as long as its attempt holds its lease."""
        ids = [job_id for bucket in self.buckets.values() for job_id in bucket.holders]
        leases = {}
        for some in chunks(ids):
            jobs = Job.objects.using(self.db).filter(id__in=some)
            for job_id, token, due_at in jobs.values_list("id", "token", "due_at"):
                leases[job_id.hex, token] = due_at
        for key, bucket in self.buckets.items():
            bucket.holders = dict(holder for holder in bucket.holders.items() if holder in leases)
            ends = [leases[holder].timestamp() for holder in bucket.holders.items()]
            yield key, Allowance(bucket.concurrency, bucket.rate, ends, bucket.starts)

    def _room(self, key: str) -> float:
        is_paused = self.buckets[key].name in self.paused
        return 0 if is_paused else self.allowances[key].room(self.now.timestamp())

    def _line(self, key: str, count: float) -> list[_InLine]:
        """The oldest jobs that wait for a bucket, or that it has released."""
        table, first = job_table(self.db, "statekit_job_limit"), first_rows(self.db, int(count))
        with self.writes.connection.cursor() as cursor:
            sql = f"SELECT id, status, queue FROM {table} WHERE limit_key = %s ORDER BY id {first}"
            cursor.execute(sql, [key])
            return [_InLine(Job._meta.pk.to_python(id_), *rest) for id_, *rest in cursor.fetchall()]

    def admit(self, job: Job, keys: Collection[str], batch: Collection[UUID]) -> bool:
        """Promise the job a place in each bucket, or else put it in a line. Call oldest first."""
        for key in keys:
            if key not in self.lines:
                line = self._line(key, min(self.room[key], CHUNK) + len(batch))
                self.lines[key] = [each.id for each in line if each.id not in batch]
            room = self.room[key] - self.admitted[key]
            if room <= 0 or room <= sum(other < job.id for other in self.lines[key]):
                state = move(job.state, "limit", due_at=None, limit_key=key)
                job_changes.store(self.writes, job, state)
                return False
        for key in keys:
            self.admitted[key] += 1
        return True

    def start(self, job: Job, keys: Iterable[str]) -> None:
        """Count an attempt that was admitted and has now been claimed."""
        assert job.due_at
        for key in keys:
            self.allowances[key].start(self.now.timestamp(), job.due_at.timestamp())
            if self.buckets[key].concurrency:
                self.buckets[key].holders[job.id.hex] = job.token

    def settle(self) -> None:
        """Release the jobs that there is room for, and store the buckets."""
        self.writes.flush()
        for key, bucket in self.buckets.items():
            room = int(min(self._room(key), CHUNK))
            line = self._line(key, room + 1)
            released = [each.id for each in line[:room] if each.status != Job.Status.PENDING]
            self._release(released)
            # While workers are behind, thousands of buckets may each have a job waiting for one.
            quiet = 0 if released else (self.now - bucket.checked_at).total_seconds()
            wait = min(max(2 * quiet, _UNCLAIMED), _UNUSED.total_seconds())
            starts = self.allowances[key].recent_starts(self.now.timestamp())
            is_unused = not (line or bucket.holders or starts)
            if is_unused and bucket.checked_at <= self.now - _UNUSED:
                bucket.delete()
                continue
            values = {
                "concurrency": bucket.concurrency,
                "rate": bucket.rate,
                "holders": bucket.holders,
                "starts": starts,
                "release_at": self._next_release(key, line[0].queue, wait) if line else None,
                "checked_at": self.now,
            }
            self.writes.change(LimitBucket, key, values)

    def _release(self, ids: list[UUID]) -> None:
        for job in select_sql.select(self.db, Job, Job._meta.pk, ids, "skip")[0] if ids else ():
            if job.status == Job.Status.LIMITED:
                state = move(job.state, "release", due_at=self.now, limit_key=job.limit_key)
                job_changes.store(self.writes, job, state)
            elif job.status != Job.Status.PENDING:
                # A 0.1.0 process has moved it on, and does not know this column.
                self.writes.change_job(job, limit_key=None)

    def _next_release(self, key: str, queue: str, wait: float) -> datetime | None:
        allowance, now = self.allowances[key], self.now.timestamp()
        if self.buckets[key].name in self.paused:
            return None
        if moment := allowance.rate_allows_at(now):
            self.writes.wake(Wake(Job.Lane.CALLS.value, queue, moment))
            return moment
        # The end of an attempt comes first, unless its worker has died. The sweep sees to that.
        lease_end = None if allowance.room(now) else allowance.next_lease_end(now)
        return datetime.fromtimestamp(lease_end or now + wait, UTC)


@contextmanager
def _transaction(db: str) -> Iterator[PendingWrites]:
    writes = PendingWrites(db)
    with Transaction(writes.connection):
        yield writes
        writes.flush(last=True)


def release(db: str, keys: Iterable[str]) -> None:
    """Let waiting jobs have whatever room these buckets now have."""
    for some in chunks(sorted(keys)):
        with _transaction(db) as writes:
            Buckets(writes, {}, some).settle()


def _buckets(db: str) -> QuerySet[LimitBucket]:
    return LimitBucket.objects.using(db)


def release_due(db: str, now: datetime) -> None:
    due = _buckets(db).filter(release_at__lte=now).order_by("release_at")
    release(db, due.values_list("pk", flat=True)[:CHUNK])


def sweep_buckets(db: str, now: datetime) -> None:
    """Also looks at the quiet ones: to remove them, and in case a `resume` was cut short."""
    due = _buckets(db).filter(Q(release_at__lte=now) | Q(checked_at__lte=now - _UNUSED))
    release(db, due.order_by("checked_at").values_list("pk", flat=True)[:CHUNK])


def next_release(db: str) -> datetime | None:
    waiting = _buckets(db).filter(release_at__isnull=False).order_by("release_at")
    return waiting.values_list("release_at", flat=True).first()


def declared_names() -> set[str]:
    names = set(limits_in(options().middleware))
    for bound in all_machines():
        machine = bound.machine
        for invocation in machine.chart.invocations.values():
            names.update(limits_in(invocation.middleware))
        for listeners in machine.listeners.values():
            for listener in listeners.values():
                names.update(limits_in(listener.middleware))
    return names


def paused_names(db: str) -> set[str]:
    return set(PausedLimit.objects.using(db).values_list("name", flat=True))


def pause(db: str, name: str) -> None:
    """Attempts that are running carry on."""
    defaults = {"name": name, "since": clock.read(db)}
    PausedLimit.objects.using(db).get_or_create(pk=digest(name), defaults=defaults)
    _look_again(db, name)


def resume(db: str, name: str) -> None:
    PausedLimit.objects.using(db).filter(pk=digest(name)).delete()
    _look_again(db, name)


def _look_again(db: str, name: str) -> None:
    """This waits for claims that are under way, which may not have seen the change."""
    release(db, _buckets(db).filter(name=name).values_list("pk", flat=True))
