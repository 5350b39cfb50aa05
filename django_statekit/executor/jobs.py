"""An executor's job table: its invocations, compensations and outputs. Its lock guards all this."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakKeyDictionary

from django_statekit import metrics
from django_statekit.charts.snapshot import InvocationState, Result, Snapshot
from django_statekit.charts.values import conceal, decode
from django_statekit.lifecycle import rules
from django_statekit.lifecycle.functions import (
    JobFunction,
    find_function,
    invocation_data,
    limits_in,
    output_data,
    transition_data,
)
from django_statekit.lifecycle.phases import FAILED, Effect, JobState, Kind, Phase, move, new_state
from django_statekit.machine import Machine
from django_statekit.middleware import (
    Call,
    Failed,
    MemoryCircuitStore,
    Outcome,
    Postponed,
    Retrying,
    placement,
)
from django_statekit.retry import as_timedelta

from .limits import Limits, MemoryLimits
from .virtual_clock import VirtualClock


@dataclass
class _Shared:
    """What the executors on one clock have in common, as workers have a database."""

    circuits: MemoryCircuitStore = field(default_factory=MemoryCircuitStore)
    limits: MemoryLimits = field(default_factory=MemoryLimits)
    unique: dict[str, str] = field(default_factory=dict)  # the job that holds each unique key


_on_real_time = _Shared()
_on_clock: WeakKeyDictionary[VirtualClock, _Shared] = WeakKeyDictionary()


@dataclass(eq=False)
class MemoryJob:
    name: str
    label: str
    state: JobState
    key: str
    number: int = 0  # in order of creation
    changed: int = 0  # the executor's counter when it last changed
    error: Exception | None = None  # of the latest attempt that failed
    limits: Limits = field(default_factory=dict)


class MemoryClaim(NamedTuple):
    job: MemoryJob
    state: JobState  # as the claim left it
    function: JobFunction
    call: Call


class MemoryEntry(NamedTuple):
    """`call.entry` in an executor, which keeps no history."""

    event: str
    source: str
    target: str
    payload: Any
    actor: Any


class MemoryJobs:
    def __init__(
        self,
        machine: Machine,
        instance: Any,
        clock: VirtualClock | None,
        now: Callable[[], datetime],
        apply: Callable[[MemoryJob], None],
        report: Callable[[str, str, Exception], None],
    ) -> None:
        """`apply` offers an invocation's outcome to the chart, and stores the job's new state."""
        self._machine = machine
        self._instance = instance
        self._shared = _on_clock.setdefault(clock, _Shared()) if clock else _on_real_time
        self._now = now
        self._apply = apply
        self._report = report
        self._counter = count()
        self._closed = False
        self._scheduled: dict[MemoryJob, datetime] = {}
        self._failed: dict[MemoryJob, None] = {}
        self._invocations: dict[str, MemoryJob] = {}  # of the active states
        self._outputs: dict[str, deque[MemoryJob]] = {}  # by listener; all but the first wait

    def __bool__(self) -> bool:
        return bool(self._scheduled)

    def prepare(self, result: Result) -> list[MemoryJob]:
        """The jobs that a step starts. This runs user code, so it comes before the commit."""
        snapshot = result.snapshot
        jobs = [self._invocation(name, given, snapshot) for name, given in result.invocations]
        for listener, data in output_data(self._machine, result):
            state = new_state(Kind.OUTPUT, self._now(), data)
            jobs.append(self._new_job(listener.name, state))
        return jobs

    def prepare_listeners(self, snapshot: Snapshot, entry: MemoryEntry) -> list[MemoryJob]:
        """The jobs of `on_transition` listeners. The entry's payload is in its stored form."""
        shown = entry._replace(payload=decode(conceal(entry.payload)))
        heard = transition_data(self._machine, snapshot, entry.event, entry.payload, entry=shown)
        return [
            self._new_job(listener.name, new_state(Kind.OUTPUT, self._now(), data))
            for listener, data in heard
        ]

    def update(self, result: Result, started: Sequence[MemoryJob]) -> None:
        """Follow a step."""
        for name in result.stopped:
            if job := self._invocations.pop(name, None):
                self.store(job, rules.abandon(job.state, self._now(), keep=name in result.kept))
        for job in started:
            state, job.number = job.state, next(self._counter)
            if state.kind == Kind.INVOCATION:
                self._invocations[job.name] = job
            else:
                queue = self._outputs.setdefault(job.name, deque())
                state = move(state, "wait") if queue else state
                queue.append(job)
            self.store(job, state)

    def store(self, job: MemoryJob, state: JobState) -> None:
        """The one place where a job changes."""
        if job.state.phase is Phase.DELETED:
            return  # An output was delivered while an earlier attempt at it was still running.
        held, holders = job.state.unique_key, self._shared.unique
        if held is not None and state.unique_key is None and holders.get(held) == job.key:
            del holders[held]
        wanted = state.unique_key
        if wanted is not None and holders.setdefault(wanted, job.key) != job.key:
            job.error = rules.duplicate_error(job.label)
            state = rules.give_up(state._replace(unique_key=None), self._now(), job.error)
        job.state, job.changed, phase = state, next(self._counter), state.phase
        self._scheduled.pop(job, None)
        self._failed.pop(job, None)
        if phase in FAILED:
            self._failed[job] = None
        elif phase is Phase.DELETED:
            self._release_next_output(job.name)
        elif state.due_at and phase is not Phase.WAITING:
            self._scheduled[job] = state.due_at

    def with_keys(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot with its calls' keys, for an executor that resumes it."""
        keyed = {
            name: snapshot.invocations[name]._replace(key=job.key)
            for name, job in self._invocations.items()
            if name in snapshot.invocations
        }
        return snapshot.replace(invocations={**snapshot.invocations, **keyed})

    def next_due(self) -> datetime | None:
        return min(self._scheduled.values(), default=None)

    def mark(self) -> int:
        """A bound for `claim` that leaves out whatever is scheduled from now on."""
        return next(self._counter)

    def claim(self, mark: int) -> MemoryClaim | None:
        """Start the attempt that is due first, and deal with the jobs that come before it."""
        while job := self._first_due(mark):
            if job.state.phase is Phase.RUNNING:
                self._expire_lease(job)
            if job.state.phase is Phase.CALL_DUE and (claim := self._begin_attempt(job)):
                return claim
            self._follow_up(job)
        return None

    def record(self, claim: MemoryClaim, outcome: Outcome) -> None:
        job = claim.job
        is_in_time = job.state.token == claim.state.token
        self._shared.limits.end(job.limits, claim.call.deadline)
        if self._closed and isinstance(outcome, Retrying):
            outcome = Failed(outcome.error, outcome.uncertain)
        elif self._closed and isinstance(outcome, Postponed):
            error = RuntimeError("The executor stopped while a circuit was open.")
            outcome = Failed(error, outcome.uncertain)
        if is_in_time and isinstance(outcome, Failed):
            job.error = outcome.error
        self.store(job, rules.end_attempt(job.state, self._now(), claim.state, outcome))
        if is_in_time:
            self._follow_up(job)

    def retry_failed(self) -> None:
        for job in list(self._failed):
            self.store(job, rules.retry(job.state, self._now()))

    def discard_failed(self) -> list[str]:
        """Returns the names of the invocations among them."""
        failed = list(self._failed)
        names = [job.name for job in failed if job.state.kind == Kind.INVOCATION]
        for name in names:
            del self._invocations[name]
        for job in failed:
            self.store(job, rules.discard(job.state, self._now()))
        return names

    def close(self) -> None:
        """Start no more invocations. Outputs and compensations each get one last attempt."""
        self._closed = True
        for job in [*self._scheduled, *self._failed]:
            state = job.state
            if state.phase is Phase.RUNNING:
                continue
            if state.kind == Kind.INVOCATION:
                self._leave_unfinished(job)
            elif state.phase in FAILED:
                self.store(job, rules.discard(state, self._now()))
            else:
                self.store(job, move(state, "put off", due_at=self._now()))

    def _first_due(self, mark: int) -> MemoryJob | None:
        """In the order that rows use. Outcomes go before calls, which they may cancel."""
        now = self._now()
        due = (job for job, at in self._scheduled.items() if at <= now and job.changed < mark)
        return min(
            due,
            key=lambda job: (job.state.lane != "steps", self._scheduled[job], job.number),
            default=None,
        )

    def _expire_lease(self, job: MemoryJob) -> None:
        job.error, now = rules.lease_error(job.state), self._now()
        if self._closed:
            last = Failed(job.error, uncertain=True)
            self.store(job, rules.end_attempt(job.state, now, job.state, last))
        else:
            self.store(job, rules.expire_lease(job.state, now))

    def _begin_attempt(self, job: MemoryJob) -> MemoryClaim | None:
        now, function = self._now(), find_function(self._machine, job.name, job.state)
        call, token = self._next_call(job, function), str(next(self._counter))
        has_attempts = job.state.attempts < function.retry.attempts
        if has_attempts and (later := self._shared.limits.start(job.limits, now, call.deadline)):
            self.store(job, move(job.state, "put off", due_at=later))
            return None
        self.store(
            job, rules.begin_attempt(job.state, now, function.retry, function.timeout, token)
        )
        if job.state.token:
            return MemoryClaim(job, job.state, function, call)
        metrics.attempts(self._machine.name, function.name, "exhaustions")
        return None

    def _follow_up(self, job: MemoryJob) -> None:
        """Take the job's step if it has one, and report the job if it has failed."""
        kind = job.state.kind
        if kind == Kind.INVOCATION and self._closed:
            self._leave_unfinished(job)
            return
        if job.state.phase is Phase.STEP_DUE and not job.state.abandoned:
            self._apply(job)
        elif job.state.phase is Phase.STEP_DUE:
            self.store(job, rules.compensation_recorded(job.state, self._now()))
        if job.state.phase is Phase.CALL_FAILED and job.error:
            self._report(str(kind), job.label, job.error)
            if self._closed:
                self.store(job, rules.discard(job.state, self._now()))

    def _leave_unfinished(self, job: MemoryJob) -> None:
        """The snapshot still names this invocation, so an executor that resumes it calls again."""
        self.store(job, job.state._replace(due_at=None, unique_key=None))

    def _release_next_output(self, listener: str) -> None:
        queue = self._outputs[listener]
        queue.popleft()
        if queue:
            job, changed, now = queue[0], queue[0].changed, self._now()
            self.store(job, move(job.state, "release", due_at=max(job.state.due_at or now, now)))
            job.changed = changed  # A backlog is not a loop, so `mark` lets it drain in one go.

    def _invocation(self, name: str, given: InvocationState, snapshot: Snapshot) -> MemoryJob:
        data = invocation_data(self._machine, name, given, snapshot)
        state = new_state(Kind.INVOCATION, self._now(), data)
        if given.key:  # An earlier executor may have made the call.
            state = state._replace(effect=Effect.UNKNOWN)
        return self._new_job(name, state, given.key)

    def _new_job(self, name: str, state: JobState, call_key: str = "") -> MemoryJob:
        function = find_function(self._machine, name, state)
        job = MemoryJob(name, function.name, state, call_key or uuid4().hex)
        placed = placement(function.middleware, self._next_call(job, function))
        job.state = state._replace(due_at=self._now() + as_timedelta(placed.delay))
        declared = limits_in(function.middleware).items()
        job.limits = {(name, placed.limits[name]): limit for name, limit in declared}
        if state.kind == Kind.INVOCATION:
            key = placed.unique_key
            job.state = job.state._replace(unique_key=key, data=state.data | {"unique_key": key})
        return job

    def _next_call(self, job: MemoryJob, function: JobFunction) -> Call:
        return function.next_call(
            job.state,
            self._now(),
            key=job.key,
            instance=self._instance,
            entry=job.state.data.get("step", {}).get("entry"),
            clock=self._now,
            is_cancelled=partial(self._is_cancelled, job, function.kind),
            circuits=self._shared.circuits,
        )

    def _is_cancelled(self, job: MemoryJob, kind: str) -> bool:
        is_wanted = self._invocations.get(job.name) is job and not self._closed
        return kind == Kind.INVOCATION and not is_wanted
