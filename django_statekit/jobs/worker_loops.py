"""The three loops that a worker process has for each database. None of them runs a call."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from django.db import InterfaceError, OperationalError, connections

from django_statekit.db.querysets import CHUNK
from django_statekit.logs import log_error
from django_statekit.middleware import Outcome
from django_statekit.tables import Job

from . import claims, limits
from .call_pool import CallPool, RunningCall
from .claims import Claimer
from .due import DueJobs
from .outcomes import Ended, no_longer_wanted, renew_leases, store_outcomes
from .run_steps import StepTaker, StepWatcher, TakenStep, run_steps
from .threads import Loop

POLL = 0.2
_LINGER = 0.015  # In a burst the next job is this near, and a look is quicker than a message.
_GLANCE = 0.001
_BUSY_PAUSE = 0.05
_CLAIM = 200  # jobs in one transaction
_GATHER = 0.02  # While calls are queueing, results are gathered for this long to make a batch.
_MOST_RESULTS = 2 * CHUNK  # in memory, waiting for their steps
_CANCEL_CHECK = 0.5


@dataclass
class Duty:
    """What the process is to do on one database. With none, it only finishes what it has begun."""

    steps: bool = False
    queues: Collection[str] | None = ()  # None for all of them

    def __or__(self, other: "Duty") -> "Duty":
        if self.queues is None or other.queues is None:
            return Duty(self.steps or other.steps, None)
        return Duty(self.steps or other.steps, {*self.queues, *other.queues})

    @property
    def calls(self) -> bool:
        return self.queues is None or bool(self.queues)


@dataclass
class Shared:
    """What the loops of a process have in common."""

    pool: CallPool
    changed: threading.Condition = field(default_factory=threading.Condition)
    may_start_calls: Callable[[], bool] = lambda: True
    look_ahead: float = 0  # A job that falls due within this many seconds is waited for.
    lingers: bool = False
    # Called with a database, a lane and a queue whose due jobs another worker could take.
    offer: Callable[[str, str, str], object] = lambda db, lane, queue: None
    on_free_slot: Callable[[], object] = lambda: None


@dataclass
class Desk:
    """What the loops of one database pass to each other."""

    db: str
    shared: Shared
    duty: Duty = field(default_factory=Duty)
    # By token, until they are stored.
    attempts: dict[str, RunningCall] = field(default_factory=dict)
    ended: deque[Ended] = field(default_factory=deque)
    results: deque[TakenStep] = field(default_factory=deque)
    slow: list["StepLoop"] = field(default_factory=list)  # replaced, but still in a step
    jobs_run: int = 0

    def __post_init__(self) -> None:
        self.calls, self.leases, self.steps = CallLoop(self), LeaseLoop(self), StepLoop(self)

    def end(self, attempt: RunningCall, outcome: Outcome | None) -> None:
        """On the thread that ran the attempt."""
        with self.shared.changed:
            self.ended.append(Ended(attempt.claim, outcome))
            self.shared.pool.free_slot(attempt)
            self.calls.wake()
        self.shared.on_free_slot()

    def apply(self, steps: Sequence[TakenStep]) -> None:
        if steps:
            self.results.extend(steps)
            self.steps.wake()


def _take(queue: deque[Any], most: int) -> list[Any]:
    taken: list[Any] = []
    with suppress(IndexError):
        while len(taken) < most:
            taken.append(queue.popleft())
    return taken


def _wait_for_upcoming(jobs: DueJobs, shared: Shared) -> float | None:
    seconds = jobs.seconds_to_upcoming()
    return seconds if seconds is not None and seconds <= shared.look_ahead else None


class CallLoop(Loop):
    """Stores the outcomes of attempts that have ended, then claims calls for the free slots."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk.db, desk.shared.changed)
        self.desk, self.shared, self.pool = desk, desk.shared, desk.shared.pool
        self.jobs = DueJobs(desk.db, Job.Lane.CALLS)
        self.busy: list[Ended] = []
        self.buckets: set[str] = set()  # in which an attempt has ended
        self.claimed_at = self.retry_busy_at = self.sorted_at = 0.0
        self.look_at = 0

    def has_work_in_hand(self) -> bool:
        return bool(self.desk.ended or self.busy)

    def turn(self) -> float | None:
        self._store_outcomes()
        if self.buckets:
            limits.release(self.db, self.buckets)
            self.buckets.clear()
        pause = self._start_calls()
        if self.desk.ended:
            return 0
        return _BUSY_PAUSE if pause is None and self.busy else pause

    def _store_outcomes(self) -> None:
        """An outcome stays in memory until it is stored, however long that takes."""
        ended = _take(self.desk.ended, CHUNK)
        if self.busy and time.monotonic() >= self.retry_busy_at:
            ended, self.busy = self.busy + ended, []
            self.retry_busy_at = time.monotonic() + _BUSY_PAUSE
        parts = [ended] if ended else []
        while parts:
            try:
                self._store(parts[-1])
                parts.pop()
            except (OperationalError, InterfaceError):
                self.busy += (each for part in parts for each in part)
                self.retry_busy_at = 0
                raise
            except Exception as error:
                self._split(parts, error)

    def _split(self, parts: list[list[Ended]], error: Exception) -> None:
        """The database may refuse one outcome. That attempt then counts as lost."""
        if len(part := parts.pop()) > 1:
            parts += ([each] for each in part)
            return
        log_error(f"Could not store the outcome of the {part[0].claim.job}", error)
        if part[0].outcome is None:
            self.desk.attempts.pop(part[0].claim.job.token, None)
        else:
            parts.append([Ended(part[0].claim, None)])

    def _store(self, ended: list[Ended]) -> None:
        stored = store_outcomes(self.db, ended, "skip")
        self.busy += stored.busy
        self.desk.apply(stored.steps)
        unstored = {each.claim.job.token for each in stored.busy}
        for claim, _ in ended:
            if claim.job.token not in unstored:
                self.desk.attempts.pop(claim.job.token, None)
                self.buckets.update(claim.buckets)

    def _start_calls(self) -> float | None:
        jobs, queues = self.jobs, self.desk.duty.queues
        if not self.desk.duty.calls or not self.shared.may_start_calls():
            jobs.shares.clear()
            return None
        if len(self.desk.results) > _MOST_RESULTS:
            return _BUSY_PAUSE
        if not jobs.shares or time.monotonic() > jobs.looked_at + POLL:
            jobs.look(queues)
            if jobs.has_due_limits:
                limits.release_due(self.db, jobs.now())
                jobs.look(queues)
        has_worked = False
        while jobs.shares and (self.pool.free or self.look_at) and not has_worked:
            has_worked = self._claim()
        if jobs.shares and not self.pool.free:
            for share in jobs.shares:
                self.shared.offer(self.db, Job.Lane.CALLS, share.queue)
        if has_worked and (self.pool.free or self.look_at or not jobs.shares):
            return 0
        is_in_burst = self.shared.lingers and time.monotonic() < self.claimed_at + _LINGER
        if is_in_burst and self.pool.free:
            return _GLANCE
        return _wait_for_upcoming(jobs, self.shared)

    def _claim(self) -> bool:
        """From the share whose turn it is. Says whether it had any job."""
        jobs, pool, desk = self.jobs, self.pool, self.desk
        # Calls that all start together end together, and their slots then wait for each other.
        most = min(max(pool.size // 4, 10), _CLAIM)
        count = pool.reserve(min(math.ceil(pool.free / len(jobs.shares)), most))
        try:
            claimer = Claimer(self.db, True, pool.size > 1, desk.attempts)
            # One more than there are slots for shows whether another worker is needed.
            wanted = max(count + 1, self.look_at)
            claimed = claimer.claim(jobs.shares[0], jobs.now(), count, wanted)
            for claim in claimed.calls:
                attempt = desk.attempts[claim.job.token] = RunningCall(claim, desk.end)
                pool.start(attempt)
        finally:
            pool.unreserve(count)
        desk.apply(claimed.steps)
        desk.jobs_run += len(claimed.calls)
        jobs.end_turn(has_more=claimed.seen == wanted)
        # One key's backlog is put in its line now, so that the jobs behind it come into view.
        is_time_to_sort = claimed.has_limits and time.monotonic() > self.sorted_at + POLL
        self.look_at = CHUNK if claimed.seen == wanted and (claimed.held or is_time_to_sort) else 0
        if self.look_at:
            self.sorted_at = time.monotonic()
        if claimed.calls:
            self.claimed_at = time.monotonic()
        return bool(claimed.seen)


class LeaseLoop(Loop):
    """Looks after the attempts that are running."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk.db, desk.shared.changed)
        self.desk, self.pool = desk, desk.shared.pool
        self.checked_at = 0.0

    def turn(self) -> None:
        now, attempts = time.monotonic(), list(self.desk.attempts.values())
        renew_after = claims.LEASE.total_seconds() / 4
        stale = [each for each in attempts if each.renewed + renew_after < now < each.deadline]
        if stale:
            renewed = renew_leases(self.db, [each.claim for each in stale])
            for attempt in stale:
                if attempt.claim.job.id in renewed:
                    attempt.renewed = now
        if now > self.checked_at + _CANCEL_CHECK:
            self.checked_at = now
            self._cancel_unwanted([each for each in attempts if now > each.started + POLL])

    def _cancel_unwanted(self, attempts: list[RunningCall]) -> None:
        cancellers = {
            each.claim.job: each.canceller
            for each in attempts
            if each.canceller.task and each.claim.job.kind == Job.Kind.INVOCATION
        }
        for job in no_longer_wanted(self.db, list(cancellers)):
            cancellers[job].cancel()


class CutOff(BaseException):
    """Ends the turn of a step loop that woke up after its transaction had been ended for it."""


class StepLoop(Loop, StepWatcher):
    """Applies the results of this process's calls, and fires due timers."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk.db, desk.shared.changed)
        self.desk, self.shared = desk, desk.shared
        self.jobs, self.taker = DueJobs(desk.db, Job.Lane.STEPS), StepTaker(desk.db)
        self.is_asked_to_look = False
        self.applied_at = 0.0
        # For the watchdog
        self.connection: Any = None
        self.progress: tuple[float, Sequence[Any]] | None = None  # since when, and the locked keys
        self.is_cut_off = False

    def look(self) -> None:
        self.is_asked_to_look = True
        self.wake()

    def turn(self) -> float | None:
        self.connection, jobs = connections[self.db], self.jobs
        self.is_asked_to_look |= self.error is not None
        self._apply_results()
        if not self.desk.duty.steps or self.is_retired:
            jobs.shares.clear()
            return 0 if self.desk.results else None
        if self.is_asked_to_look or jobs.seconds_to_upcoming() == 0:
            self.is_asked_to_look = False
            jobs.look()
        if jobs.shares:
            taken = self.taker.take(jobs.shares[0], jobs.now(), is_alone=not self.desk.slow)
            jobs.end_turn(has_more=taken.has_more)
            if len(taken.steps) == CHUNK:
                self.shared.offer(self.db, Job.Lane.STEPS, "")
            self.desk.jobs_run += self._run_steps(taken.steps)
        if jobs.shares or self.desk.results:
            return 0
        return _wait_for_upcoming(jobs, self.shared)

    def _apply_results(self) -> None:
        results = self.desk.results
        if 0 < len(results) < _CLAIM and self.desk.calls.jobs.shares:
            time.sleep(max(self.applied_at + _GATHER - time.monotonic(), 0))
        if results:
            self._run_steps(_take(results, CHUNK))
            self.applied_at = time.monotonic()

    def _run_steps(self, steps: Sequence[TakenStep]) -> int:
        try:
            return run_steps(self.db, steps, self)
        finally:
            self.progress = None

    def locked(self, keys: Sequence[Any]) -> None:
        self.row, self.progress = None, (time.monotonic(), keys)

    def unlocked(self) -> None:
        with self.shared.changed:
            if self.is_cut_off:
                raise CutOff
            self.progress = (time.monotonic(), ())
