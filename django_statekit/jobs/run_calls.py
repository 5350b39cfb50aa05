"""Running jobs outside any lock: claim one under a lease, call it, and store how it ended.

Quick calls share work. One's success is stored in the commit that claims the next, and their
results are applied together.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple
from uuid import UUID

from django.db import Error
from django.db.models import Q, QuerySet

from django_statekit.charts.attempts import attempt
from django_statekit.db import clock
from django_statekit.db.select_sql import PARAMETER, Filter
from django_statekit.middleware import Outcome, Succeeded, run_attempt
from django_statekit.rows import job_changes
from django_statekit.rows.pending_writes import Wake
from django_statekit.tables import Job

from . import ordering
from .claims import Claim, recover, try_claim
from .databases import reset_if_broken
from .results import record_end
from .run_steps import Candidate, run_steps
from .wakeups import next_tick, wake, would_publish

_GATHER = timedelta(seconds=0.05)
_OFFERED = 8  # jobs to choose from in one claim, since other workers have the same page


_Taken = tuple[UUID | None, Claim | None]


class _Ended(NamedTuple):
    claim: Claim
    outcome: Outcome


def _first_due(jobs: QuerySet[Job]) -> QuerySet[Job]:
    return jobs.filter(due_at__lte=PARAMETER)[:1]


def _first_due_and_ended(jobs: QuerySet[Job]) -> QuerySet[Job]:
    return jobs.filter(Q(due_at__lte=PARAMETER) | Q(id=PARAMETER))[:2]


class Calls:
    """One worker's way through calls that were due at `now`."""

    def __init__(self, db: str, now: datetime) -> None:
        self.db = db
        self.now = now
        self.ended: _Ended | None = None  # not stored yet
        self.results: list[Candidate] = []  # stored, but not applied yet

    def run(self, page: Iterable[Candidate], should_stop: Callable[[], bool]) -> int:
        """Returns how many it dealt with. The others are busy, or another worker has taken them."""
        left = {candidate.id: candidate.object_id for candidate in page}
        done = 0
        while left and not should_stop():
            now, offered = clock.estimate(self.db), self._offer(left)
            if not offered or (self.results and now - self.results[0].due_at > _GATHER):
                self._apply()
                continue
            if (self.ended or self.results) and would_publish(self.db, self._help()):
                # The broker may be slow, so no outcome or lease should be waiting on it.
                self.store()
                self._call_for_help()
            job_id, claim = self.claim_first(offered)
            for passed in offered:
                if job_id is None or passed <= job_id:
                    del left[passed]
            done += job_id is not None
            if claim:
                self._call_for_help()
                self.call(claim)
        self._apply()
        return done

    def _offer(self, left: dict[UUID, str]) -> list[UUID]:
        # A row's result goes before its next call, which it may cancel.
        rows = {result.object_id for result in self.results}
        if self.ended:
            rows.add(self.ended.claim.job.object_id)
        return list(islice((job_id for job_id, row in left.items() if row not in rows), _OFFERED))

    def claim_first(self, ids: list[UUID]) -> _Taken:
        """The first of these jobs that is still due and free, and its claim if it is to be run."""
        if self.ended:
            try:
                # An error is met again below, where it cannot cost this outcome.
                with suppress(Exception):
                    if both := self._store_and_claim(self.ended, ids):
                        return both
            finally:
                self.store()
        found: list[Job] = []
        only = Filter(_first_due, {"due_at": self.now})
        try:
            with job_changes.locked_jobs(self.db, ids, "skip", only) as (writes, found, now):
                claim = try_claim(writes, found[0], now) if found else None
        except Exception as error:
            if not found:
                raise
            claim = recover(self.db, found[0].id, error)
        return found[0].id if found else None, claim

    def _store_and_claim(self, ended: _Ended, ids: list[UUID]) -> _Taken | None:
        """None, with nothing done, unless the ended job is among the first two that are free."""
        own_id = ended.claim.job.id
        only = Filter(_first_due_and_ended, {"due_at": self.now, "id": own_id})
        with job_changes.locked_jobs(self.db, [own_id, *ids], "skip", only) as (writes, found, now):
            jobs: dict[Any, Job] = {job.id: job for job in found}
            if not (own := jobs.pop(own_id, None)):
                return None
            has_result = record_end(writes, own, now, *ended)
            job = next(iter(jobs.values()), None)
            claim = try_claim(writes, job, now) if job else None
        self._note_stored(own if has_result else None)
        return job.id if job else None, claim

    def call(self, claim: Claim) -> None:
        is_invocation = claim.job.kind == Job.Kind.INVOCATION
        run = attempt if is_invocation else run_attempt
        self.ended = _Ended(claim, run(claim.work.fn, claim.call, claim.work.middleware))
        if not (is_invocation and isinstance(self.ended.outcome, Succeeded)):
            self.store()
            ordering.release_next(self.db, claim.job)

    def store(self) -> None:
        if not self.ended:
            return
        try:
            self._store_alone(self.ended)
        except Error:
            # The connection may have been lost during a long call. The outcome is worth a retry.
            reset_if_broken(self.db)
            self._store_alone(self.ended)

    def _store_alone(self, ended: _Ended) -> None:
        with job_changes.locked_jobs(self.db, [ended.claim.job.id], "wait") as (writes, found, now):
            has_result = found and record_end(writes, found[0], now, *ended)
        self._note_stored(found[0] if has_result else None)

    def _note_stored(self, job: Job | None) -> None:
        self.ended = None
        if job and job.due_at:
            self.results.append(
                Candidate(job.id, job.due_at, job.machine, job.model, job.object_id)
            )

    def _apply(self) -> None:
        self.store()
        if run_steps(self.db, self.results) < len(self.results):
            self._call_for_help()
        self.results = []

    def _call_for_help(self) -> None:
        """Have another worker apply the results soon, in case this one is held up."""
        if self.results:
            wake(self.db, [self._help()])

    def _help(self) -> Wake:
        return Wake(Job.Lane.STEPS.value, "", next_tick(self.db))
