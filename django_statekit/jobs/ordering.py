"""Outputs reach a listener in order, and so do one row's messages to another."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db import connections

from django_statekit.db import select_sql
from django_statekit.lifecycle import rules
from django_statekit.rows import job_changes
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.tables import Job

from .due import job_table

_ORDERED = (Job.Kind.OUTPUT, Job.Kind.MESSAGE)
_PER_QUERY = 100
# It walks the index from the job's own position, so it reads one job however long the line is.
# A refused message does not hold up the ones after it.
_NEIGHBOUR = f"""(
    SELECT id FROM {{table}}
    WHERE object_id = %s AND run = %s AND kind = %s AND name = %s AND position {{side}} %s
    AND effect <> '{Job.Effect.REFUSED}' ORDER BY position {{order}} LIMIT 1
)"""
_PREVIOUS, _NEXT = {"side": "<", "order": "DESC"}, {"side": ">", "order": "ASC"}


def _line(job: Job) -> tuple[str, ...]:
    return job.object_id, job.run, job.kind, job.name


def _neighbours(db: str, way: dict[str, str], jobs: Sequence[Job]) -> Iterator[UUID | None]:
    sql = _NEIGHBOUR.format(table=job_table(db, "statekit_job_row"), **way)
    for start in range(0, len(jobs), _PER_QUERY):
        some = jobs[start : start + _PER_QUERY]
        values: list[Any] = [value for job in some for value in (*_line(job), job.position)]
        with connections[db].cursor() as cursor:
            cursor.execute(f"SELECT {', '.join([sql] * len(some))}", values)
            found = cursor.fetchone()
        yield from map(Job._meta.pk.to_python, found)


def not_first(db: str, jobs: Iterable[Job]) -> set[UUID]:
    """Those that must wait for an earlier job."""
    ordered = sorted((job for job in jobs if job.kind in _ORDERED), key=lambda job: job.position)
    firsts = {_line(job): job for job in reversed(ordered)}
    unsure = [job for job in firsts.values() if not rules.is_known_first(job.state)]
    previous = zip(unsure, _neighbours(db, _PREVIOUS, unsure), strict=True)
    behind = {job.id for job in ordered if firsts[_line(job)] is not job}
    return behind | {job.id for job, earlier in previous if earlier}


def release_next(writes: PendingWrites, ended: Iterable[Job], now: datetime) -> None:
    """In the transaction that ends jobs which were first in line, so that a crash stops no line."""
    if not (ordered := [job for job in ended if job.kind in _ORDERED]):
        return
    following = dict(zip(ordered, _neighbours(writes.db, _NEXT, ordered), strict=True))
    ids = [job_id for job_id in following.values() if job_id]
    found = select_sql.select(writes.db, Job, Job._meta.pk, ids, "skip")[0] if ids else []
    released = _release(writes, found, now)
    if unsure := [job for job, job_id in following.items() if job_id not in released]:
        # Until this commits, another worker may yet find the next job and have it wait.
        writes.after_commit(lambda: _release_late(writes.db, unsure))


def _release_late(db: str, ended: Sequence[Job]) -> None:
    if ids := [job_id for job_id in _neighbours(db, _NEXT, ended) if job_id]:
        with job_changes.locked_jobs(db, ids, "wait") as (writes, found, now):
            _release(writes, found, now)


def _release(writes: PendingWrites, jobs: Iterable[Job], now: datetime) -> set[UUID]:
    waiting = [job for job in jobs if job.status == Job.Status.WAITING]
    for job in waiting:
        job_changes.store(writes, job, rules.release_as_first(job.state, now))
    return {job.id for job in waiting}


def is_first(db: str, job: Job) -> bool:
    return not not_first(db, [job])
