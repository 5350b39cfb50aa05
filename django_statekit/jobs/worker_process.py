"""A worker process: a pool of calls, three loops for each database, and whoever supervises them.

The supervisor is the main thread of `statekit run`, or a Celery task. It wakes the loops five
times a second, watches for hangs, and does not return while any attempt is in its care.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from datetime import timedelta

from django_statekit.conf import options
from django_statekit.db import clock
from django_statekit.logs import log_error
from django_statekit.rows.pending_writes import Wake, jobs_scheduled
from django_statekit.tables import Job

from .call_pool import CallPool, RunningCall
from .claims import OVERTIME
from .databases import is_served
from .outcomes import Ended
from .threads import Loop, ThreadPool
from .watchdog import Watchdog
from .worker_loops import POLL, Desk, Duty, Shared

_LAST_CHANCE = 10  # seconds, for attempts that are past their timeout when the process ends


class WorkerProcess:
    def __init__(self, concurrency: int) -> None:
        self.pool = CallPool(concurrency)
        self.shared = Shared(self.pool, on_free_slot=self._wake_hungry_loops)
        self.changed = self.shared.changed
        self.desks: dict[str, Desk] = {}
        self._watchdogs: dict[str, Watchdog] = {}
        self._chores = ThreadPool("statekit chores", keeps_connections=False)
        self._last_chores: dict[str, tuple[float, Future[None]]] = {}
        self._ticked_at = time.monotonic()
        jobs_scheduled.connect(self._hear_of_jobs)

    def assign(self, duties: Mapping[str, Duty]) -> None:
        """Add to what the process is to do, and have it look at once."""
        with self.changed:
            for db, duty in duties.items():
                if db not in self.desks:
                    desk = Desk(db, self.shared)
                    self._watchdogs[db] = Watchdog(desk)
                    self.desks = self.desks | {db: desk}  # Other threads may be going through it.
                self.desks[db].duty |= duty
                self._look(self.desks[db], duty)

    def dismiss(self) -> None:
        """Take nothing new."""
        with self.changed:
            for desk in self.desks.values():
                desk.duty = Duty()

    def is_quiet(self) -> bool:
        """Call with the lock. Nothing will happen then until a loop is woken."""
        return (
            not self.pool.running
            and all(loop.is_idle for loop in self._loops())
            and all(watchdog.is_idle for watchdog in self._watchdogs.values())
        )

    def supervise(self, until: Callable[[], bool]) -> None:
        """Call with the lock, which is let go while waiting."""
        while not until():
            self.changed.wait(max(self._ticked_at + POLL - time.monotonic(), 0))
            if time.monotonic() >= self._ticked_at + POLL and not until():
                self._tick()

    def reset_ticks(self) -> None:
        self._ticked_at = time.monotonic()

    def finish(self) -> None:
        """Call with the lock, once no call may start. Timers fire until the last has ended."""
        self.supervise(lambda: not self.pool.running)
        self.dismiss()
        self.supervise(self.is_quiet)

    def close(self) -> None:
        """Call with the lock, after `finish`."""
        give_up_at = time.monotonic() + _LAST_CHANCE
        self.supervise(lambda: not self.pool.overdue or time.monotonic() > give_up_at)
        self.supervise(self.is_quiet)
        jobs_scheduled.disconnect(self._hear_of_jobs)
        self.pool.retire_event_loop()
        for loop in self._loops():
            loop.retire()

    def errors(self) -> list[BaseException]:
        return [loop.error for loop in self._loops() if loop.error]

    def do_chores(self, chore: Callable[[str], object]) -> None:
        """Start `chore` for each database whose timers this serves, once in a sweep's interval."""

        def run(db: str) -> None:
            try:
                if is_served(db):
                    chore(db)
            except Exception as error:
                log_error(f'Could not work on the database "{db}"', error)

        for db, desk in self.desks.items():
            next_at, last = self._last_chores.get(db, (0.0, None))
            if desk.duty.steps and time.monotonic() >= next_at and (last is None or last.done()):
                next_at = time.monotonic() + options().SWEEP_INTERVAL
                self._last_chores[db] = next_at, self._chores.submit(run, db)

    def _loops(self) -> Iterator[Loop]:
        for desk in self.desks.values():
            yield from (desk.calls, desk.leases, desk.steps)

    def _look(self, desk: Desk, duty: Duty) -> None:
        if duty.steps:
            desk.steps.look()
        if duty.calls:
            desk.calls.wake()

    def _tick(self) -> None:
        self._ticked_at = time.monotonic()
        for db, desk in self.desks.items():
            self._watchdogs[db].check()
            self._look(desk, desk.duty)
            for attempt in list(desk.attempts.values()):
                if attempt in self.pool.running and self._is_overdue(attempt):
                    self._give_up(desk, attempt)
            if desk.attempts:
                desk.leases.wake()

    def _is_overdue(self, attempt: RunningCall) -> bool:
        # An async function has had a moment to take its cancellation, and the lease has one left.
        return self._ticked_at > attempt.deadline + OVERTIME.total_seconds() / 4

    def _give_up(self, desk: Desk, attempt: RunningCall) -> None:
        self.pool.give_up(attempt)
        desk.ended.append(Ended(attempt.claim, None))
        desk.calls.wake()

    def _wake_hungry_loops(self) -> None:
        for desk in self.desks.values():
            if desk.calls.jobs.shares:
                desk.calls.wake()

    def _hear_of_jobs(self, db: str, wakes: Collection[Wake], **signal: object) -> None:
        """The steps of this process make jobs too, and it need not wait to be told of them."""
        if desk := self.desks.get(db):
            soon = clock.estimate(db) + timedelta(seconds=max(self.shared.look_ahead, 0.01))
            lanes = {wake.lane for wake in wakes if wake.due <= soon}
            with self.changed:
                steps = desk.duty.steps and Job.Lane.STEPS in lanes
                self._look(desk, Duty(steps, desk.duty.queues if Job.Lane.CALLS in lanes else ()))
