"""An executor's invocations, compensations and output deliveries. Its lock guards all of this."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import count
from typing import TYPE_CHECKING, Any, Literal
from uuid import uuid4
from weakref import WeakKeyDictionary

from django_statekit.charts.attempts import attempt
from django_statekit.charts.snapshot import InvocationState, Result
from django_statekit.charts.values import decode
from django_statekit.middleware import (
    Call,
    DuplicateJob,
    Failed,
    MemoryCircuitStore,
    Middleware,
    Outcome,
    Postponed,
    Retrying,
    Succeeded,
    placement,
    run_attempt,
)
from django_statekit.retry import Retry

from .virtual_clock import VirtualClock

if TYPE_CHECKING:
    from django_statekit.machine import Machine


@dataclass
class _Shared:
    """What the executors on one clock have in common, as workers have a database."""

    circuits: MemoryCircuitStore = field(default_factory=MemoryCircuitStore)
    unique: dict[str, str] = field(default_factory=dict)  # the call that holds each key


_on_real_time = _Shared()
_on_clock: WeakKeyDictionary[VirtualClock, _Shared] = WeakKeyDictionary()


@dataclass(eq=False)
class MemoryJob:
    kind: Literal["invocation", "compensation", "output"]
    name: str
    fn: Callable[[Call], Any]
    call: Call  # each attempt gets a copy
    timeout: timedelta
    middleware: Sequence[Middleware] = ()
    cancelled: threading.Event = field(default_factory=threading.Event)
    unique_key: str | None = None
    due: datetime = field(init=False)  # the next attempt, or the end of the running one's lease
    ticket: int = 0
    attempts: int = 0
    running: Call | None = None
    uncertain: bool = False
    outcome: Succeeded | Failed | None = None
    success: Succeeded | None = None  # of any attempt, even one that outlived its lease
    abandoned: bool = False

    def fresh_call(self, **changes: Any) -> Call:
        call = self.call
        for name in ("context", "payload", "input", "result"):
            changes[name] = deepcopy(getattr(call, name))
        return replace(call, is_cancelled=self.cancelled.is_set, **changes)

    def run(self, call: Call) -> Outcome:
        """One attempt, outside the lock. Only an invocation's result has to be storable."""
        runner = attempt if self.kind == "invocation" else run_attempt
        return runner(self.fn, call, self.middleware)


class MemoryJobs:
    def __init__(
        self,
        machine: Machine,
        instance: Any,
        clock: VirtualClock | None,
        now: Callable[[], datetime],
        apply: Callable[[MemoryJob], bool],
        report: Callable[[str, str, Exception], None],
    ) -> None:
        """`apply` offers an invocation's outcome to the chart, and says whether it was taken."""
        self._machine = machine
        self._instance = instance
        self._shared = _on_clock.setdefault(clock, _Shared()) if clock else _on_real_time
        self._now = now
        self._apply = apply
        self._report = report
        self._tickets = count()
        self._closed = False
        self._active: dict[MemoryJob, None] = {}  # waiting or running
        self._invocations: dict[str, MemoryJob] = {}  # of the active states
        self._lanes: dict[str, deque[MemoryJob]] = {}  # by listener; only the first is active

    def prepare(self, result: Result) -> list[MemoryJob]:
        """The jobs that a step starts. This runs user code, so it comes before the commit."""
        context = result.snapshot.context
        jobs = [self._invocation(name, asked, context) for name, asked in result.invocations]
        for name, payload in result.outputs:
            for listener in self._machine.listeners.get(name, {}).values():
                call = self._call(listener.name, listener.retry, context, deepcopy(payload))
                jobs.append(MemoryJob("output", listener.name, listener.fn, call, listener.timeout))
        return jobs

    def __bool__(self) -> bool:
        return bool(self._active)

    def update(
        self, stopped: Sequence[str], started: Sequence[MemoryJob], taken: MemoryJob | None
    ) -> None:
        """Follow a step. If it took an invocation's outcome, that one is not abandoned."""
        if taken:
            del self._invocations[taken.name]
        for name in stopped:
            if job := self._invocations.pop(name, None):
                job.cancelled.set()
                if job.running is None:
                    self._abandon(job)
        for job in started:
            if job.kind == "output":
                lane = self._lanes.setdefault(job.name, deque())
                lane.append(job)
                if len(lane) > 1:
                    job.ticket = next(self._tickets)
                    continue
            else:
                self._invocations[job.name] = job
                self._hold_key(job)
            self._schedule(job)

    def next_due(self) -> datetime | None:
        return min((job.due for job in self._active), default=None)

    def mark(self) -> int:
        """A bound for `claim` that leaves out whatever is scheduled from now on."""
        return next(self._tickets)

    def claim(self, mark: int) -> tuple[MemoryJob, Call] | None:
        """Start the attempt that is due first, ending any overdue ones on the way."""
        while job := min(self._due(mark), key=lambda job: (job.due, job.ticket), default=None):
            if job.running:
                self.record(job, job.running, self._timed_out(job))
            elif job.outcome:
                self._end(job)
            else:
                now = self._now()
                if not job.attempts:
                    job.call = replace(job.call, started_at=now)
                job.attempts += 1
                job.due = now + job.timeout
                job.running = job.fresh_call(attempt=job.attempts, deadline=job.due)
                return job, job.running
        return None

    def record(self, job: MemoryJob, call: Call, outcome: Outcome) -> None:
        if job.running is not call:
            # Its lease ran out, so it is never applied, but a compensation must hear of it.
            if isinstance(outcome, Succeeded) and not job.success:
                job.success = outcome
                if job.abandoned:
                    self._abandon(job)
            return
        job.running = None
        if isinstance(outcome, Postponed):
            job.attempts -= 1
        elif isinstance(outcome, Succeeded):
            job.success = outcome
        else:
            job.uncertain |= outcome.uncertain
        if isinstance(outcome, Succeeded | Failed):
            job.outcome = outcome
            self._end(job)
        elif job.cancelled.is_set():
            self._end(job)
        elif self._closed and isinstance(outcome, Retrying):
            job.outcome = Failed(outcome.error)
            self._end(job)
        else:
            self._schedule(job, outcome.delay)

    def close(self) -> None:
        """Start no more invocations. Outputs and compensations each get one last attempt."""
        self._closed = True
        for job in self._invocations.values():
            job.cancelled.set()
        for job in list(self._active):
            if job.running is None and job.kind == "invocation":
                self._end(job)
            elif job.running is None:
                self._schedule(job)

    def _due(self, mark: int) -> Iterator[MemoryJob]:
        now = self._now()
        return (job for job in self._active if job.due <= now and job.ticket < mark)

    def _schedule(self, job: MemoryJob, delay: timedelta = timedelta(0)) -> None:
        if self._closed and delay:
            job.outcome = Failed(RuntimeError("The executor stopped while a circuit was open."))
            delay = timedelta(0)
        job.due = self._now() + delay
        job.ticket = next(self._tickets)
        self._active[job] = None

    def _timed_out(self, job: MemoryJob) -> Outcome:
        error = TimeoutError(f"Attempt {job.attempts} did not end within {job.timeout}.")
        try:
            delay = job.call.retry.decide(error, job.attempts, self._now() - job.call.started_at)
        except Exception as fault:  # in the project's own backoff or `on` function
            return Failed(fault, True)
        return Retrying(error, delay, True) if isinstance(delay, timedelta) else Failed(error, True)

    def _end(self, job: MemoryJob) -> None:
        self._retire(job)
        if job.kind != "invocation":
            if isinstance(job.outcome, Failed):
                self._report(job.kind, job.call.name, job.outcome.error)
            if job.kind == "output":
                self._next_in_lane(job)
        elif self._invocations.get(job.name) is not job:
            self._abandon(job)
        elif not self._closed:
            taken = self._apply(job)
            if taken and isinstance(job.outcome, Failed):
                self._abandon(job)

    def _next_in_lane(self, job: MemoryJob) -> None:
        lane = self._lanes[job.name]
        lane.popleft()
        if lane:
            # It keeps its ticket: a backlog is not a loop, and drains in one go.
            lane[0].due = self._now()
            self._active[lane[0]] = None

    def _abandon(self, job: MemoryJob) -> None:
        self._retire(job)
        compensate = self._machine.chart.invocations[job.name].definition.compensate
        job.abandoned, success = True, job.success
        if compensate and (success or job.uncertain):
            result = decode(success.value) if success else None
            call = replace(job.call, result=result, compensating=True)
            undo = MemoryJob(
                "compensation", job.name, compensate, call, job.timeout, job.middleware
            )
            self._schedule(undo)

    def _retire(self, job: MemoryJob) -> None:
        self._active.pop(job, None)
        if job.unique_key is not None:
            del self._shared.unique[job.unique_key]
            job.unique_key = None

    def _hold_key(self, job: MemoryJob) -> None:
        key, mine = job.unique_key, job.call.key
        if key is not None and self._shared.unique.setdefault(key, mine) != mine:
            job.unique_key = None
            job.outcome = Failed(
                DuplicateJob(f'Another live job has the key of "{job.call.name}".')
            )

    def _invocation(self, name: str, asked: InvocationState, context: Any) -> MemoryJob:
        known = self._machine.chart.invocations[name]
        payload = self._machine.load_payload(asked.event, asked.payload)
        call = self._call(
            known.label, known.definition.retry, context, payload, decode(asked.input)
        )
        job = MemoryJob(
            "invocation", name, known.definition.fn, call, known.timeout, known.middleware
        )
        if known.middleware:
            first = job.fresh_call(deadline=call.started_at + known.timeout)
            job.unique_key = placement(known.middleware, first).unique_key
        return job

    def _call(self, name: str, retry: Retry, context: Any, payload: Any, given: Any = None) -> Call:
        now = self._now()
        return Call(
            machine=self._machine.name,
            name=name,
            instance=self._instance,
            context=context,
            payload=payload,
            input=given,
            attempt=1,
            key=uuid4().hex,
            deadline=now,
            retry=retry,
            started_at=now,
            clock=self._now,
            is_cancelled=bool,
            circuits=self._shared.circuits,
        )
