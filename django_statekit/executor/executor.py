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
from django_statekit.charts.actors import as_sent
from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.errors import ChartError, EventRefused, NeverSettles
from django_statekit.charts.machine import DROPPED, TRANSITION
from django_statekit.charts.names import plain
from django_statekit.charts.snapshot import DeferredEvent, Result, Snapshot
from django_statekit.charts.storage import with_stored_context
from django_statekit.error_reports import report
from django_statekit.lifecycle import hooks, rules
from django_statekit.lifecycle.phases import JobState
from django_statekit.lifecycle.steps import offer_outcome, without_job
from django_statekit.machine import Machine
from django_statekit.middleware import Outcome

from .drivers import Inline, Threads
from .event_queue import Inbox, ThreadState, this_thread
from .jobs import MemoryClaim, MemoryEntry, MemoryJob, MemoryJobs
from .timers import Timers
from .virtual_clock import VirtualClock

logger = logging.getLogger("django_statekit.executor")

T = TypeVar("T")
_EndedJob = tuple[MemoryJob, JobState]  # an invocation whose outcome is taken, and its new state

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
        for join in machine.chart.joins.values():
            raise ChartError(
                f'Machine "{machine.name}" cannot run in an Executor: {join.node} waits for '
                f'Children("{join.definition.relation}"), which only a row has. Put the machine '
                "on a model with StateField."
            )
        self.machine = machine
        self.instance = instance
        self._clock = clock
        self._on_update = on_update
        self._on_output = on_output
        self._lock = threading.RLock()
        self._stopped = self._is_releasing = False
        self._failed_events: list[DeferredEvent] = []
        self._inbox = Inbox(self._receive)
        self._failures: deque[Failure] = deque(maxlen=_FAILURES_KEPT)
        self._timers = Timers(machine.chart.timers)
        self._next_timer: tuple[datetime, str] | None = None
        self._driver = Inline(self, clock) if clock else Threads(self)
        self._now = self._driver.now
        self._jobs = MemoryJobs(
            machine, instance, clock, self._now, self._apply_outcome, self._report
        )
        thread = this_thread.state
        if not thread.busy:
            self._locked(partial(self._begin, snapshot))
            return
        # Made inside another executor's step, whose queued events must not be sent yet.
        outer, thread.outbox = thread.outbox, []
        try:
            with self._lock:
                self._begin(snapshot)
        finally:
            thread.outbox = outer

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
        thread = this_thread.state
        if thread.busy:
            thread.queue(self._inbox, event, deepcopy(payload), actor)
            return None
        thread.busy = True
        try:
            with self._lock:
                if self._inbox or self._next_timer:
                    self._catch_up()
                self._take(event, payload, actor, thread)
                if self._inbox:
                    self._read_inbox()
                return self.snapshot
        finally:
            thread.busy = False
            if thread.later or thread.outbox or thread.delivered or thread.runaway:
                thread.finish()

    def retry_failed(self) -> None:
        """Give each job that has failed a fresh set of attempts, as `retry_job` does on a row."""
        this_thread.state.run_when_free(self._retry_failed)

    def discard_failed(self) -> None:
        """Drop each job that has failed, as `discard_job` does on a row."""
        this_thread.state.run_when_free(self._discard_failed)

    def stop(self) -> None:
        """Take no more events, deliver the outputs already emitted, and wait for running calls."""
        this_thread.state.run_when_free(self._close)
        self._driver.close()

    def next_due(self) -> datetime | None:
        """For the clock: when `run_due` next has something to do."""
        if this_thread.state.busy:
            raise RuntimeError("A clock cannot advance inside an action or listener. Do it after.")
        with self._lock:
            timer = self._next_timer and self._next_timer[0]
            return min(filter(None, (timer, self._jobs.next_due())), default=None)

    def run_due(self) -> None:
        """For the clock: fire the due timers, then start the due calls."""
        self._locked(self._catch_up)
        mark = self._locked(self._jobs.mark)
        while claim := self._locked(partial(self._claim, mark)):
            self._driver.start(partial(self._run, claim))

    def _locked(self, function: Callable[[], T]) -> T:
        thread = this_thread.state
        thread.busy = True
        try:
            with self._lock:
                return function()
        finally:
            thread.finish()

    def _begin(self, given: Snapshot | None) -> None:
        machine = self.machine
        if given is None:
            result = machine.start(instance=self.instance, now=self._now())
        else:
            if given.configuration.family is not machine.configurations:
                given = machine.load(machine.dump(given))
            result = adopt_and_force.fit_snapshot(machine, given, {}, self.instance, self._now())
            pending = result.snapshot.invocations.items()
            result.invocations = [pair for pair in pending if pair[0] in machine.chart.invocations]
        self.snapshot = result.snapshot = with_stored_context(result.snapshot)
        self._commit(None, result, this_thread.state)
        self._find_next_timer()

    def _close(self) -> None:
        with self._lock:
            self._read_inbox()
            if not self._stopped:
                self._stopped, self._next_timer = True, None
                self._jobs.close()

    def _retry_failed(self) -> None:
        with self._lock:
            if not self._stopped:
                self._timers.retry_failed(self.snapshot, self._now())
                self._jobs.retry_failed()
                deferred, self._failed_events = (*self._failed_events, *self.snapshot.deferred), []
                self.snapshot = self.snapshot.replace(deferred=deferred)
                self._release_deferred()
                self._find_next_timer()
                self._driver.wake()

    def _discard_failed(self) -> None:
        with self._lock:
            if not self._stopped:
                self._failed_events.clear()
                for name in [*self._timers.failed(self.snapshot), *self._jobs.discard_failed()]:
                    step = without_job(
                        self.machine, self.snapshot, name, self.instance, self._now()
                    )
                    self.snapshot = step.snapshot
                self._find_next_timer()
                self._driver.wake()

    def _take(self, event: str, payload: Any, actor: Any, thread: ThreadState) -> None:
        if self._stopped:
            raise EventRefused(f"{self!r} has stopped and accepts no events.", "wrong_state")
        now = self._clock.now() if self._clock else None
        result = self.machine.transition(
            self.snapshot,
            event,
            payload,
            instance=self.instance,
            actor=actor,
            now=now,
            release=False,
        )
        is_heard = TRANSITION in self.machine.listeners
        stored = self.machine.parse(plain(event), payload)[1] if is_heard else None
        self._commit(event, result, thread, None, stored, actor)

    def _commit(
        self,
        event: str | None,
        result: Result,
        thread: ThreadState,
        ended: _EndedJob | None = None,
        stored_payload: Any = None,
        actor: Any = SYSTEM,
    ) -> None:
        """Make a step's result the current snapshot. If this raises, nothing has changed."""
        old, new = self.snapshot, result.snapshot
        if new.context is not old.context:
            new = with_stored_context(new)
        heard: Sequence[MemoryJob] = ()
        if (
            event
            and TRANSITION in self.machine.listeners
            and not (result.deferred or result.refusal)
        ):
            entry = MemoryEntry(plain(event), old.value, new.value, stored_payload, actor)
            heard = self._jobs.prepare_listeners(new, entry)
        if heard or result.stopped or result.invocations or result.outputs or result.messages:
            self._update_jobs(result, thread, ended, heard)
            if result.invocations:
                new = self._jobs.with_keys(new)
        self.snapshot = new
        if new.timers is not old.timers:
            self._find_next_timer()
        if thread.outbox:
            thread.flush_outbox()
        if self._on_update and event and result.handled:
            self._notify("on_update", self._on_update, plain(event), old, new)
        if self._on_output:
            for output in result.outputs:
                self._notify("on_output", self._on_output, *output)
        if new.deferred and not (result.deferred or self._is_releasing):
            self._release_deferred()

    def _release_deferred(self) -> None:
        self._is_releasing = True
        try:
            self.machine.release_all(lambda: self.snapshot, self._release)
        except NeverSettles:
            advice = "Add a guard to the action that raises it."
            self._stop_runaway("deferred event", self.snapshot.deferred[-1].event, advice)
            self.snapshot = self.snapshot.without_deferred(len(self.snapshot.deferred) - 1)
        finally:
            self._is_releasing = False

    def _release(self, index: int) -> bool:
        deferred = self.snapshot.deferred[index]
        actor, now = as_sent(deferred.actor), self._now()
        try:
            result = self.machine.release(self.snapshot, index, self.instance, actor, now)
            if result is None:
                return False
            self._commit(deferred.event, result, this_thread.state, None, deferred.payload, actor)
        except Exception as error:
            self.snapshot = self.snapshot.without_deferred(index)
            self._failed_events.append(deferred)
            self._report("deferred event", deferred.event, error)
            hooks.step_raised(f'the deferred event "{deferred.event}"', error)
        else:
            if result.refusal and self._on_update:
                self._notify("on_update", self._on_update, DROPPED, self.snapshot, self.snapshot)
        return True

    def _update_jobs(
        self,
        result: Result,
        thread: ThreadState,
        ended: _EndedJob | None,
        heard: Sequence[MemoryJob],
    ) -> None:
        for to, event, payload, _ in result.messages:
            if not isinstance(to, Executor):
                raise ChartError(
                    f'Machine "{self.machine.name}" sends "{event}" to a {type(to).__name__}, but '
                    "in memory, send_to reaches only another Executor."
                )
            thread.queue(to._inbox, event, payload, SYSTEM)
        jobs = [*self._jobs.prepare(result), *heard]
        if ended:
            self._jobs.store(*ended)
        self._jobs.update(result, jobs)
        if self._jobs:
            self._driver.wake()

    def _notify(self, name: str, listener: Callable[..., object], *arguments: Any) -> None:
        try:
            listener(*arguments)
        except Exception as error:
            self._report("listener", name, error)
        this_thread.state.flush_outbox()

    def _report(self, kind: str, name: str, error: Exception) -> None:
        """Record a failure, and drop what the failed code had asked to send."""
        this_thread.state.outbox.clear()
        self._failures.append(Failure(kind, name, error))
        what = f'In machine "{self.machine.name}", the {kind} "{name}"'
        message = f"{what} failed with {type(error).__name__}."
        report(logger, logging.ERROR, message, error)

    def _report_step(self, kind: str, name: str, error: Exception, failures: int) -> None:
        """A step that raises is tried again, and only its first error is reported."""
        this_thread.state.outbox.clear()
        hooks.step_raised(f'the step of the {kind} "{name}"', error)
        if failures == 1:
            self._report(kind, name, error)

    def _stop_runaway(self, kind: str, name: str, advice: str) -> None:
        thread = this_thread.state
        if thread.runaway is None:
            thread.runaway = NeverSettles(
                f'Machine "{self.machine.name}" did not settle: the {kind} "{name}" keeps coming '
                f'back in state "{self.snapshot.value}", and has been dropped. {advice}'
            )
            self._report(kind, name, thread.runaway)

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
        thread = this_thread.state
        while self._inbox:
            self._fire_overdue()
            event, payload, actor, thread.depth = self._inbox.popleft()
            thread.delivered += 1
            try:
                is_too_deep = thread.depth > limits.STEPS_PER_EVENT
                if is_too_deep or thread.delivered > limits.SENDS_PER_EVENT:
                    advice = "Stop the code that sends it in a loop."
                    self._stop_runaway("queued event", event, advice)
                else:
                    self._take(event, payload, actor, thread)
            except Exception as error:
                self._report("queued event", event, error)
            thread.depth = 0

    def _find_next_timer(self) -> None:
        self._next_timer = self._timers.first(self.snapshot)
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
                self._stop_runaway("timer", name, "Give it a delay or a guard.")
                self._timers.fail(self.snapshot, name, now)
                self._find_next_timer()
                continue
            try:
                started = self._fire(name, now)
            except Exception as error:
                failures = self._timers.step_raised(self.snapshot, name, now, error)
                self._report_step("timer", name, error, failures)
                self._find_next_timer()
                continue
            if any(due <= now for _, due in started):
                cutoff = now  # a timer with no delay is part of catching up
        return True

    def _fire(self, name: str, now: datetime) -> Sequence[tuple[str, datetime]]:
        """Returns the timers that this starts."""
        timer, thread = self.machine.chart.timers[name], this_thread.state
        if timer.field:
            followed = adopt_and_force.fit_snapshot(
                self.machine, self.snapshot, {}, self.instance, now
            )
            if followed.stopped:  # a field has changed
                self._commit(None, followed, thread)
                return followed.timers
        result = self.machine.fire(self.snapshot, name, instance=self.instance, now=now)
        self._commit(timer.event, result, thread)
        return result.timers

    def _claim(self, mark: int) -> MemoryClaim | None:
        self._catch_up()  # A deadline that has passed may cancel the call.
        return self._jobs.claim(mark)

    def _run(self, claim: MemoryClaim) -> None:
        outcome = claim.function.run(claim.call)
        try:
            self._locked(partial(self._record, claim, outcome))
        finally:
            self._driver.wake()

    def _record(self, claim: MemoryClaim, outcome: Outcome) -> None:
        self._catch_up()  # A deadline that has passed wins over the result.
        self._jobs.record(claim, outcome)

    def _apply_outcome(self, job: MemoryJob) -> None:
        now = self._now()
        try:
            step = offer_outcome(
                self.machine, self.snapshot, job.name, job.state, self.instance, now
            )
            if step.result:
                self._commit(
                    step.event, step.result, this_thread.state, (job, step.job), step.stored_payload
                )
            else:
                self._jobs.store(job, step.job)
        except Exception as error:
            self._jobs.store(job, rules.step_raised(job.state, now, error))
            self._report_step("invocation", job.label, error, job.state.step_failures)
