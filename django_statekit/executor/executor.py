"""One machine running in memory: the second driver of the step that rows use."""

from __future__ import annotations

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from django_statekit.charts import adopt_and_force, limits
from django_statekit.charts.attempts import failure_payload
from django_statekit.charts.definition import SYSTEM, At
from django_statekit.charts.errors import ChartError, EventRefused, NeverSettles
from django_statekit.charts.names import plain
from django_statekit.charts.snapshot import Result, Snapshot, TimerState
from django_statekit.machine import Machine
from django_statekit.middleware import Call, Failed, Outcome, Succeeded

from .drivers import Inline, Threads
from .event_queue import QueuedEvent, Turn, this_thread
from .jobs import MemoryJob, MemoryJobs
from .virtual_clock import VirtualClock

logger = logging.getLogger("django_statekit.executor")

T = TypeVar("T")

_FAILURES_KEPT = 1000


class Failure(NamedTuple):
    """An error that had no caller to be raised to."""

    kind: str
    name: str
    error: Exception


class Executor:
    """Runs a machine from the moment it is made. Any thread may call it."""

    snapshot: Snapshot

    def __init__(
        self,
        machine: Machine,
        snapshot: Snapshot | None = None,
        clock: VirtualClock | None = None,
        on_update: Callable[[str, Snapshot, Snapshot], object] | None = None,
        on_output: Callable[[str, Any], object] | None = None,
        instance: Any = None,
    ) -> None:
        self.machine = machine
        self.instance = instance
        self._untyped = {name for name, event in machine.events.items() if event.payload is None}
        self._clock = clock
        self._on_update = on_update
        self._on_output = on_output
        self._lock = threading.RLock()
        self._stopped = False
        self._inbox: deque[QueuedEvent] = deque()
        self._failures: deque[Failure] = deque(maxlen=_FAILURES_KEPT)
        self._parked: dict[str, TimerState] = {}  # timers whose step raised
        self._next_timer: tuple[datetime, str] | None = None
        self._driver = Inline(self, clock) if clock else Threads(self)
        self._now = self._driver.now
        self._jobs = MemoryJobs(
            machine, instance, clock, self._now, self._apply_outcome, self._report
        )
        turn = this_thread.turn
        if not turn.busy:
            self._locked(partial(self._begin, snapshot))
            return
        # Made inside another executor's step, whose letters must stay unposted.
        outer, turn.queued = turn.queued, []
        try:
            with self._lock:
                self._begin(snapshot)
        finally:
            turn.queued = outer

    def __repr__(self) -> str:
        return f'<Executor of "{self.machine.name}">'

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def failures(self) -> list[Failure]:
        """The latest errors of timers, calls, listeners and queued events, oldest first."""
        with self._lock:
            return list(self._failures)

    def send(self, event: str, payload: Any = None, actor: Any = None) -> Snapshot | None:
        """Apply an event and return the new snapshot, or raise `EventRefused`.

        From inside an action or listener, the event is queued and the result is None.
        """
        turn = this_thread.turn
        if turn.busy:
            turn.queued.append(QueuedEvent(self, event, deepcopy(payload), actor, turn.depth + 1))
            return None
        turn.busy = True
        try:
            with self._lock:
                if self._inbox or self._next_timer:
                    self._catch_up()
                self._take(event, payload, actor, turn)
                if self._inbox:
                    self._read_inbox()
                return self.snapshot
        finally:
            turn.busy = False
            if turn.later or turn.queued or turn.delivered or turn.runaway:
                turn.finish()

    def stop(self) -> None:
        """Take no more events, deliver the outputs already emitted, and wait for running calls."""
        this_thread.turn.run(self._close)
        self._driver.close()

    def next_due(self) -> datetime | None:
        """For the clock: when `run_due` next has work."""
        if this_thread.turn.busy:
            raise RuntimeError("A clock cannot advance inside an action or listener. Do it after.")
        with self._lock:
            timer = self._next_timer and self._next_timer[0]
            return min(filter(None, (timer, self._jobs.next_due())), default=None)

    def run_due(self) -> None:
        """For the clock: fire the due timers, then start the due calls."""
        self._locked(self._catch_up)
        mark = self._locked(self._jobs.mark)
        while claimed := self._locked(partial(self._jobs.claim, mark)):
            self._driver.start(partial(self._run, *claimed))

    @staticmethod
    def _post(turn: Turn) -> None:
        """Done under the sender's lock, so that its letters arrive in the order of its steps."""
        for queued_event in turn.queued:
            queued_event.to._inbox.append(queued_event)
            turn.later[queued_event.to._receive] = None
        turn.queued.clear()

    def _locked(self, work: Callable[[], T]) -> T:
        turn = this_thread.turn
        turn.busy = True
        try:
            with self._lock:
                return work()
        finally:
            turn.finish()

    def _begin(self, given: Snapshot | None) -> None:
        machine = self.machine
        if given is None:
            result = machine.start(instance=self.instance, now=self._now())
        else:
            if given.configuration.family is not machine.configurations:
                given = machine.load(machine.dump(given))
            result = adopt_and_force.catch_up(machine, given, {}, self.instance, self._now())
            pending = result.snapshot.invocations.items()
            result.invocations = [pair for pair in pending if pair[0] in machine.chart.invocations]
        machine.context_codec.store_checked(result.snapshot.context)
        self.snapshot = result.snapshot
        self._commit(None, result, this_thread.turn)
        self._find_next_timer()

    def _close(self) -> None:
        with self._lock:
            self._read_inbox()
            if not self._stopped:
                self._stopped, self._next_timer = True, None
                self._jobs.close()

    def _take(self, event: str, payload: Any, actor: Any, turn: Turn) -> None:
        if self._stopped:
            raise EventRefused(f"{self!r} has stopped and accepts no events.", "wrong_state")
        now = self._clock.now() if self._clock else None
        machine, old = self.machine, self.snapshot
        if payload is None and type(event) is str and event in self._untyped:
            result = machine.apply(old, event, None, None, self.instance, actor, now)
        else:
            result = machine.transition(
                old, event, payload, instance=self.instance, actor=actor, now=now
            )
        self._commit(event, result, turn)

    def _commit(
        self, event: str | None, result: Result, turn: Turn, of: MemoryJob | None = None
    ) -> None:
        """Make a step's result the truth. If this raises, nothing has changed."""
        old, new = self.snapshot, result.snapshot
        if new.context is not old.context:
            self.machine.context_codec.store_checked(new.context)
        if result.stopped or result.invocations or result.outputs or result.messages:
            self._start_work(result, turn, of)
        self.snapshot = new
        if new.timers is not old.timers:
            self._find_next_timer()
        if turn.queued:
            self._post(turn)
        if self._on_update and event and result.handled:
            self._tell("on_update", self._on_update, plain(event), old, new)
        if self._on_output:
            for output in result.outputs:
                self._tell("on_output", self._on_output, *output)

    def _start_work(self, result: Result, turn: Turn, ended: MemoryJob | None) -> None:
        for to, event, payload, _ in result.messages:
            if not isinstance(to, Executor):
                raise ChartError(
                    f'Machine "{self.machine.name}" sends "{event}" to a {type(to).__name__}, but '
                    "in memory, send_to reaches only another Executor."
                )
            turn.queued.append(QueuedEvent(to, event, payload, SYSTEM, turn.depth + 1))
        jobs = self._jobs.prepare(result)
        self._jobs.update(result.stopped, jobs, ended)
        if self._jobs:
            self._driver.wake()

    def _tell(self, name: str, listener: Callable[..., object], *arguments: Any) -> None:
        try:
            listener(*arguments)
        except Exception as error:
            self._report("listener", name, error)
        self._post(this_thread.turn)

    def _report(self, kind: str, name: str, error: Exception) -> None:
        """Record a failure, and drop what the failed code had asked to send."""
        this_thread.turn.queued.clear()
        self._failures.append(Failure(kind, name, error))
        # The type alone: an error's text may hold private data.
        message = 'In machine "%s", the %s "%s" failed with %s.'
        logger.error(message, self.machine.name, kind, name, type(error).__name__)

    def _give_up(self, kind: str, name: str, advice: str) -> None:
        turn = this_thread.turn
        if turn.runaway is None:
            turn.runaway = NeverSettles(
                f'Machine "{self.machine.name}" did not settle: the {kind} "{name}" keeps coming '
                f'back in state "{self.snapshot.value}", and has been dropped. {advice}'
            )
            self._report(kind, name, turn.runaway)

    def _catch_up(self) -> None:
        """Apply what comes before a new event."""
        if self._inbox:
            self._read_inbox()
        if self._fire_overdue():
            self._read_inbox()

    def _receive(self) -> None:
        with self._lock:
            self._read_inbox()

    def _read_inbox(self) -> None:
        turn = this_thread.turn
        while self._inbox:
            self._fire_overdue()
            _, event, payload, actor, turn.depth = self._inbox.popleft()
            turn.delivered += 1
            try:
                if turn.depth > limits.STEPS_PER_EVENT or turn.delivered > limits.SENDS_PER_EVENT:
                    self._give_up("queued event", event, "Stop the code that sends it in a loop.")
                else:
                    self._take(event, payload, actor, turn)
            except Exception as error:
                self._report("queued event", event, error)
            turn.depth = 0

    def _find_next_timer(self) -> None:
        known = self.machine.chart.timers
        pending = (
            (due, name)
            for name, timer_state in self.snapshot.timers.items()
            if (due := timer_state.pending)
            and name in known
            and self._parked.get(name) is not timer_state
        )
        self._next_timer = min(pending, default=None)
        if self._next_timer:
            self._driver.wake()

    def _fire_overdue(self) -> bool:
        """Returns whether any timer was due."""
        cutoff = self._now()
        if not self._next_timer or self._next_timer[0] > cutoff:
            return False
        fired: Counter[str] = Counter()
        while self._next_timer and self._next_timer[0] <= cutoff:
            name, now = self._next_timer[1], self._now()
            fired[name] += 1
            if fired[name] > limits.STEPS_PER_EVENT:
                self._give_up("timer", name, "Give it a delay or a guard.")
                self._park(name)
                continue
            try:
                started = self._fire(name, now)
            except Exception as error:
                self._report("timer", name, error)
                self._park(name)
                continue
            if any(due <= now for _, due in started):
                cutoff = now  # a timer with no delay is part of catching up
        return True

    def _fire(self, name: str, now: datetime) -> Sequence[tuple[str, datetime]]:
        """Returns the timers that this starts."""
        timer, turn = self.machine.chart.timers[name], this_thread.turn
        if isinstance(timer.delay, At):
            followed = adopt_and_force.catch_up(self.machine, self.snapshot, {}, self.instance, now)
            if followed.stopped:  # a field has changed
                self._commit(None, followed, turn)
                return followed.timers
        result = self.machine.fire(self.snapshot, name, instance=self.instance, now=now)
        self._commit(timer.event, result, turn)
        return result.timers

    def _park(self, timer: str) -> None:
        self._parked[timer] = self.snapshot.timers[timer]
        self._find_next_timer()

    def _run(self, job: MemoryJob, call: Call) -> None:
        outcome = job.run(call)
        try:
            self._locked(partial(self._record, job, call, outcome))
        finally:
            self._driver.wake()

    def _record(self, job: MemoryJob, call: Call, outcome: Outcome) -> None:
        self._catch_up()  # a deadline that has passed wins over the result
        self._jobs.record(job, call, outcome)

    def _apply_outcome(self, job: MemoryJob) -> bool:
        known = self.machine.chart.invocations[job.name]
        error = job.outcome.error if isinstance(job.outcome, Failed) else None
        stored = job.outcome.value if isinstance(job.outcome, Succeeded) else None
        try:
            result = self.machine.finish(
                self.snapshot,
                job.name,
                stored if error is None else failure_payload(error, job.uncertain),
                failed=error is not None,
                instance=self.instance,
                now=self._now(),
            )
            if error is None or result.handled:
                event = known.done_event if error is None else known.error_event
                self._commit(event, result, this_thread.turn, job)
                return True
        except Exception as raised:
            error = raised
        self._report("invocation", known.label, error)
        return False
