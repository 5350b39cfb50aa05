"""Starting attempts at calls: taking a batch of jobs, each under a lease."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from uuid import UUID

from django.db.models import Model
from pydantic import ValidationError

from django_statekit import metrics
from django_statekit.charts.errors import Stranded
from django_statekit.charts.nodes import owner_of
from django_statekit.columns import digest
from django_statekit.db import select_sql
from django_statekit.db.transaction import Transaction
from django_statekit.lifecycle import rules
from django_statekit.lifecycle.functions import JobFunction, Missing, limits_in
from django_statekit.lifecycle.phases import move
from django_statekit.logs import log_error
from django_statekit.middleware import Call, Limit, placement
from django_statekit.rows import job_changes, state_data
from django_statekit.rows.batches import Batch
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label, no_such_machine
from django_statekit.rows.job_conversion import prepare_call, require_same_name
from django_statekit.rows.job_functions import function_of, limit_keys, next_call
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.rows.timers_and_results import catch_up
from django_statekit.tables import Job

from . import ordering
from .due import Share, lock_due
from .limits import Buckets
from .messages import message_function
from .run_steps import TakenStep

LEASE = timedelta(seconds=40)  # A live worker renews it.
OVERTIME = timedelta(seconds=1)  # past the timeout, for a live worker to say how the attempt ended

# A call that kills its process takes its neighbours along, which must not run out of attempts too.
_AFTER_CRASHES = Limit("statekit.after-crashes", concurrency=1)
_CRASHES = 2
_TIMER_WAIT = timedelta(seconds=0.25)

_Lock = Callable[[], tuple[list[Job], datetime]]


@dataclass
class Claim:
    job: Job  # as the claim left it
    function: JobFunction
    call: Call
    buckets: Sequence[str]


@dataclass
class Claimed:
    calls: list[Claim] = field(default_factory=list)
    steps: list[TakenStep] = field(default_factory=list)  # overdue timers, which the caller runs
    seen: int = 0
    held: int = 0  # now waiting for an earlier job, or for a limit
    has_limits: bool = False


def lease_end(now: datetime, deadline: datetime) -> datetime:
    return min(now + LEASE, deadline + OVERTIME)


@dataclass
class Claimer:
    db: str
    renews: bool = False  # Without renewals, a lease lasts as long as the call's timeout.
    has_neighbours: bool = False  # whether the process runs several calls at once
    running: Container[str] = ()  # the tokens of the caller's own attempts

    def claim(self, share: Share, now: datetime, count: int, look_at: int = 0) -> Claimed:
        """Start up to `count` attempts. Of the first `look_at` jobs, set aside those that wait."""
        lock = partial(lock_due, self.db, Job.Lane.CALLS, share, now, max(count, look_at))
        claimed, batch = Claimed(), _ClaimBatch(self, count)
        try:
            batch.run(lock, claimed)
            retried = batch.behind
        except Exception:
            if not batch.jobs:
                raise
            # Such as a row that its model cannot load. It must not hold up the other jobs.
            retried = batch.jobs
        claimed.seen = len(batch.jobs)
        for job in retried:
            try:
                self._claim_alone(job.id, count - len(claimed.calls), claimed)
            except Exception:
                if not claimed.calls:
                    raise
                break  # These attempts have begun, so they must reach the caller.
        return claimed

    def _claim_alone(self, job_id: UUID, count: int, claimed: Claimed) -> None:
        lock = partial(select_sql.select, self.db, Job, Job._meta.pk, [job_id], "skip")
        try:
            (batch := _ClaimBatch(self, count)).run(lock, claimed)
            for job in batch.behind:
                bound = _machine_of(job)
                step = partial(catch_up, bound=bound)
                rows = Batch(self.db, bound, bound.subclass(job.model), step, lock="skip")
                rows.run([bound.key_from(job.object_id)])
                _ClaimBatch(self, count, check_rows=False).run(lock, claimed)
        except Exception as error:
            self._put_off(job_id, error)

    def _put_off(self, job_id: UUID, error: Exception) -> None:
        with job_changes.locked_jobs(self.db, [job_id], "skip") as (writes, found, now):
            for job in found:
                if job.token and job.is_due(Job.Lane.CALLS, now):
                    expire_lease(writes, job, now, has_crashed=True)
                if job.is_due(Job.Lane.CALLS, now):
                    job_changes.step_raised(writes, job, now, error)


def expire_lease(writes: PendingWrites, job: Job, now: datetime, *, has_crashed: bool) -> None:
    log_error(
        f"The {job} lost attempt {job.attempts}", rules.lease_error(job.state), logging.WARNING
    )
    state = rules.expire_lease(job.state, now, has_crashed=has_crashed)
    job_changes.store(writes, job, state, wake=not has_crashed or state.lane == Job.Lane.STEPS)


def _machine_of(job: Job) -> BoundMachine:
    if (bound := machine_by_label(job.machine)) is None:
        raise Missing(no_such_machine(job.machine))
    return bound


@dataclass
class _Wanted:
    """A job that is free to start, as far as it has been checked."""

    job: Job
    bound: BoundMachine
    function: JobFunction | None = None
    limits: dict[str, Limit] = field(default_factory=dict)  # by the key of the bucket


class _ClaimBatch:
    """One transaction, over jobs of one machine."""

    def __init__(self, claimer: Claimer, count: int, check_rows: bool = True) -> None:
        self.claimer, self.db = claimer, claimer.db
        self.count = count
        self.check_rows = check_rows
        self.writes = PendingWrites(self.db)
        self.jobs: list[Job] = []
        self.behind: list[Job] = []  # whose rows have a step to take first
        self.steps: list[TakenStep] = []
        self.rows: dict[UUID, Model | None] = {}

    def run(self, lock: _Lock, claimed: Claimed) -> None:
        """Adds to `claimed` only what has been committed."""
        with Transaction(self.writes.connection):
            self.jobs, self.now = lock()
            lines = {job.limit_key for job in self.jobs if job.limit_key}
            wanted = list(self._in_turn([job for job in self.jobs if self._is_free(job)]))
            limits = {key: limit for each in wanted for key, limit in each.limits.items()}
            buckets = Buckets(self.writes, limits, lines) if limits or lines else None
            if buckets:
                self.now = buckets.now  # It may have waited for them.
                wanted = _within_limits(buckets, wanted)
            calls = list(self._begin(wanted[: self.count]))
            if buckets:
                for claim in calls:
                    buckets.start(claim.job, claim.buckets)
                buckets.settle()
            self.writes.flush(last=True)
        claimed.calls += calls
        claimed.steps += self.steps
        held = (Job.Status.WAITING, Job.Status.LIMITED)
        claimed.held += sum(job.status in held for job in self.jobs)
        claimed.has_limits |= bool(limits)

    def _is_free(self, job: Job) -> bool:
        if not job.is_due(Job.Lane.CALLS, self.now):
            return False
        if job.token in self.claimer.running:
            # The database was out of reach for so long that the lease could not be renewed.
            job_changes.store(self.writes, job, move(job.state, "renew", due_at=self.now + LEASE))
            return False
        if job.token:
            expire_lease(self.writes, job, self.now, has_crashed=True)
        return job.lane == Job.Lane.CALLS

    @contextmanager
    def _parked_if_missing(self, job: Job) -> Iterator[None]:
        try:
            yield
        except (Missing, Stranded) as problem:
            job_changes.park(self.writes, job, self.now, str(problem))

    def _in_turn(self, jobs: list[Job]) -> Iterator[_Wanted]:
        behind = ordering.not_first(self.db, jobs)
        for job in jobs:
            if job.id in behind:
                # The job before it releases it. This is only in case that one is deleted by hand.
                wait = max(job_changes.RECHECK, self.now - job.created_at)
                job_changes.store(self.writes, job, move(job.state, "wait", due_at=self.now + wait))
                continue
            with self._parked_if_missing(job):
                prepare_call(self.writes, job)
                yield self._with_function(job, _machine_of(job))

    def _with_function(self, job: Job, bound: BoundMachine) -> _Wanted:
        if job.kind == Job.Kind.MESSAGE:
            return _Wanted(job, bound, message_function(bound, job))
        try:
            function = function_of(bound, job)
        except Missing:
            if job.kind != Job.Kind.INVOCATION:
                raise
            return _Wanted(job, bound)  # It is parked only if its row still wants it.
        return _Wanted(job, bound, function, self._limits(job, bound, function))

    def _limits(self, job: Job, bound: BoundMachine, function: JobFunction) -> dict[str, Limit]:
        declared, keys = limits_in(function.middleware), job.data.get("limits", {})
        if added := [limit for name, limit in declared.items() if name not in keys]:
            # The chart has gained a limit since the job was made.
            self._read_rows(bound, [job])
            if self.rows[job.id] is None and job.kind == Job.Kind.INVOCATION:
                return {}
            keys = keys | limit_keys(placement(added, self._call(job, bound, function)))
            self.writes.change_job(job, data=job.data | {"limits": keys})
        found = {keys[name]: limit for name, limit in declared.items()}
        if self.claimer.has_neighbours and (job.strikes or 0) >= _CRASHES:
            found[digest(_AFTER_CRASHES.name, "")] = _AFTER_CRASHES
        return found

    def _call(self, job: Job, bound: BoundMachine, function: JobFunction) -> Call:
        try:
            return next_call(self.db, bound, job, function, self.rows.get(job.id), self.now)
        except ValidationError:
            raise Missing("The stored payload or context no longer fits its type.") from None

    def _begin(self, wanted: list[_Wanted]) -> Iterator[Claim]:
        if wanted:
            self._read_rows(wanted[0].bound, [each.job for each in wanted])
        for each in wanted:
            with self._parked_if_missing(each.job):
                if self._is_still_wanted(each.bound, each.job) and (claim := self._attempt(each)):
                    yield claim

    def _read_rows(self, bound: BoundMachine, jobs: Iterable[Job]) -> None:
        by_class: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            if job.kind != Job.Kind.MESSAGE and job.id not in self.rows:
                by_class[job.model].append(job)
        for label, unread in by_class.items():
            for model in dict.fromkeys([bound.subclass(label), bound.model]):
                while unread and (found := read_rows(self.db, bound, model, unread)):
                    # Two calls of one row must not share an instance, so the second reads again.
                    self.rows |= found
                    unread = [job for job in unread if job.id not in found]
            self.rows |= dict.fromkeys(job.id for job in unread)

    def _is_still_wanted(self, bound: BoundMachine, job: Job) -> bool:
        if job.kind != Job.Kind.INVOCATION:
            return True
        if (instance := self.rows[job.id]) is not None and not job.abandoned:
            found = state_data.read(bound, instance)
            require_same_name(job, found.jobs)
            is_active = owner_of(job.name) in found.snapshot.configuration.paths
            if self.check_rows and not is_active:
                self.behind.append(job)
                return False
            if self.check_rows and self._waits_for_timers(bound, job, found):
                return False
            if is_active and found.jobs.get(job.name) == job.id.hex:
                return True
        job_changes.store(self.writes, job, rules.abandon(job.state, self.now))
        return False

    def _waits_for_timers(self, bound: BoundMachine, job: Job, row: state_data.StateData) -> bool:
        """An overdue timer may cancel the call. It is left to `run_steps`, since it may hang."""
        ids = [
            UUID(row.jobs[name])
            for due, name in row.snapshot.pending_timers()
            if due <= self.now and name in bound.machine.chart.timers
        ]
        if not ids:
            return False
        self.writes.flush()
        timers = select_sql.select(self.db, Job, Job._meta.pk, ids, "none")[0]
        if len(timers) < len(ids):
            self.behind.append(job)
            return True
        if not (ids := [timer.id for timer in timers if not timer.is_set_aside(self.now)]):
            return False
        due = self.now + _TIMER_WAIT
        for timer in select_sql.select(self.db, Job, Job._meta.pk, ids, "skip")[0]:
            if timer.ready_at is None and not timer.is_set_aside(self.now):
                taken = rules.take_step(timer.state, self.now)
                job_changes.store(self.writes, timer, taken, wake=False)
                self.steps.append(TakenStep.of(timer))
                due = self.now
        job_changes.store(self.writes, job, move(job.state, "put off", due_at=due))
        return True

    def _attempt(self, wanted: _Wanted) -> Claim | None:
        job, bound, now = wanted.job, wanted.bound, self.now
        function = wanted.function or function_of(bound, job)
        lease = function.timeout
        if self.claimer.renews:
            lease = lease_end(now, now + function.timeout) - now
        state = rules.begin_attempt(job.state, now, function.retry, lease, os.urandom(8).hex())
        if not state.token:
            metrics.attempts(bound.machine.name, function.name, "exhaustions")
            log_error(f"The {job} failed on attempt {job.attempts}", rules.lease_error(state))
            job_changes.store(self.writes, job, state)
            return None
        call = self._call(job, bound, function)
        job_changes.store(self.writes, job, state)
        return Claim(job, function, call, tuple(wanted.limits))


def _within_limits(buckets: Buckets, wanted: list[_Wanted]) -> list[_Wanted]:
    ids = {each.job.id for each in wanted}
    oldest_first = sorted(wanted, key=lambda each: each.job.id)
    admitted = {each.job.id for each in oldest_first if buckets.admit(each.job, each.limits, ids)}
    return [each for each in wanted if each.job.id in admitted]


def read_rows(
    db: str, bound: BoundMachine, model: type[Model], jobs: Iterable[Job]
) -> dict[UUID, Model | None]:
    """By job, for one job of each row that exists. None if the key is now another row's."""
    by_key = {bound.key_from(job.object_id): job for job in jobs}
    found: dict[UUID, Model | None] = {}
    for row in select_sql.select(db, model, bound.model._meta.pk, list(by_key), "none")[0]:
        if job := by_key.get(bound.key_of(row)):
            is_same_run = state_data.own_data(bound, row).get("run") == job.run
            found[job.id] = row if is_same_run else None
    return found
