"""Running one event to completion: the half of the SCXML algorithm that calls user code."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, NamedTuple, Protocol, TypeVar

from . import limits, refusals
from .codecs import ANY_PAYLOAD, ContextCodec
from .configuration import ALWAYS, Configuration, Plan
from .definition import At, Every, Guard
from .errors import ChartError, NeverSettles
from .names import name_problem, plain
from .nodes import Chart, Invocation, Join, Node, Timer, Transition, owner_of
from .snapshot import (
    JOIN_WAITING,
    DeferredEvent,
    InvocationState,
    Message,
    Output,
    Result,
    Snapshot,
    TickState,
    TimerState,
    is_active,
)
from .step import Refuse, Step
from .ticks import NEVER, Schedule, as_period, as_zone, series_name
from .values import IMMUTABLE, decode, fingerprint

T = TypeVar("T")


class MachineCodecs(Protocol):
    """What a step needs of its machine."""

    name: str
    chart: Chart
    context_codec: ContextCodec

    def parse(self, event: str, payload: Any) -> tuple[Any, Any]: ...


class PendingWork(NamedTuple):
    """A step's own copy of a snapshot's timers and invocations."""

    timers: dict[str, TimerState]
    invocations: dict[str, InvocationState]
    ticks: dict[str, TickState]
    kept: set[str]  # see `Result.kept`


class Macrostep(Step):
    """Snapshots share their mappings and contexts, so a step changes only copies."""

    __slots__ = (
        "_before",
        "_configuration",
        "_context",
        "_deferred",
        "_entered",
        "_history",
        "_machine",
        "_messages",
        "_now",
        "_outputs",
        "_payload",
        "_raised",
        "_sends",
        "_shared_context",
        "_stored_payload",
        "_unknown",
        "_work",
        "actor",
        "event",
        "instance",
        "refusal",
    )

    def __init__(
        self,
        machine: MachineCodecs,
        snapshot: Snapshot,
        event: str,
        payload: Any,
        stored_payload: Any,
        instance: Any,
        actor: Any,
        now: datetime | None,
    ) -> None:
        self.event = event
        self.instance = instance
        self.actor = actor
        self._machine = machine
        self._before = snapshot
        self._configuration = snapshot.configuration
        self._context = self._shared_context = snapshot.context
        self._unknown = snapshot.unknown
        self._payload = payload
        self._stored_payload = stored_payload
        self._now = now
        self._history = snapshot.history
        self._deferred = snapshot.deferred
        self._entered: Sequence[Node] = ()
        self._sends = 0
        # Most steps need none of these, so each is made on first use.
        self.refusal: Refuse | None = None
        self._work: PendingWork | None = None
        self._raised: deque[tuple[str, Any, Any]] | None = None
        self._outputs: list[Output] | None = None
        self._messages: list[Message] | None = None

    @property
    def payload(self) -> Any:
        return self._payload

    @property
    def context(self) -> Any:
        if self._context is not self._shared_context:
            return self._context
        if self._unknown:
            # Copied together, so that unknown keys follow their records wherever those move.
            self._context, self._unknown = deepcopy((self._context, self._unknown))
        else:
            self._context = self._machine.context_codec.copy(self._context)
        return self._context

    @context.setter
    def context(self, context: Any) -> None:
        self._context = self._machine.context_codec.with_unknown_keys(self.context, context)

    @property
    def now(self) -> datetime:
        if self._now is None:
            self._now = datetime.now(UTC)
        return self._now

    def matches(self, path: str) -> bool:
        return is_active(self._configuration, path)

    def raise_event(self, name: str, payload: Any = None) -> None:
        name = self._count_send("raised event", name)
        self._enqueue(name, *self._machine.parse(name, payload))

    def emit(self, name: str, payload: Any = None) -> None:
        output = Output(self._count_send("output", name), ANY_PAYLOAD.parse(payload)[0])
        self._outputs = self._outputs or []
        self._outputs.append(output)

    def send_to(
        self, row: Any, event: str, payload: Any = None, *, field: str | None = None
    ) -> None:
        event = self._count_send("message", event)
        message = Message(row, event, ANY_PAYLOAD.parse(payload)[0], field)
        self._messages = self._messages or []
        self._messages.append(message)

    def _enqueue(self, event: str, payload: Any = None, stored: Any = None) -> None:
        self._raised = self._raised or deque()
        self._raised.append((event, payload, stored))

    def _count_send(self, what: str, name: str) -> str:
        if problem := name_problem(plain(name)):
            raise ChartError(f'Machine "{self._machine.name}": the name of the {what} {problem}')
        self._sends += 1
        if self._sends > limits.SENDS_PER_EVENT:
            raise NeverSettles(
                f'Machine "{self._machine.name}" passed the limit of {limits.SENDS_PER_EVENT:,} '
                f'raised events, outputs and messages for one event, with the {what} "{name}" in '
                f'state "{self._configuration.value}". Look for a loop in its actions.'
            )
        return str(plain(name))

    def select(self, event: str) -> tuple[Transition, ...]:
        """The first enabled transition for each active leaf."""
        choices = self._configuration.choices.get(event)
        if choices is None:
            choices = self._configuration.choices_for(event)
        if choices.unguarded is not None:
            return choices.unguarded
        if choices.only is not None:
            for transition in choices.only:
                if transition.guard is None or self._passes(transition.guard):
                    return (transition,)
            return ()
        return self._select_across_regions(choices.chains)

    def _select_across_regions(
        self, chains: Iterable[tuple[Transition, ...]]
    ) -> tuple[Transition, ...]:
        # Regions share their ancestors' transitions, whose guards are asked once.
        passed: dict[Transition, bool] = {}
        for chain in chains:
            for transition in chain:
                if transition not in passed:
                    passed[transition] = transition.guard is None or self._passes(transition.guard)
                if passed[transition]:
                    break
        return tuple(transition for transition in passed if passed[transition])

    def _passes(self, guard: Guard) -> bool:
        """The guard gets its own copy of the context, which is kept only if it passes."""
        context, unknown = self._context, self._unknown
        self._shared_context = context
        answer = guard(self)
        self._shared_context = self._before.context
        if answer:
            return True
        self._context, self._unknown = context, unknown
        if self.refusal is None and isinstance(answer, Refuse):
            self.refusal = answer
        return False

    def defer(self, is_raised: bool = False) -> bool:
        """Store the event, which no transition has taken, if an active state defers it."""
        if not self._configuration.choices_for(self.event).is_deferred:
            return False
        name, event, stored = self._machine.name, self.event, self._stored_payload
        if refusal := refusals.no_room(name, self._deferred, event, stored, self.instance):
            raise refusal
        self._deferred += (DeferredEvent(event, stored, self.actor, "", self.now, is_raised),)
        return True

    def take(self, selected: tuple[Transition, ...]) -> None:
        source = self._configuration
        self.follow(source.plans.get(selected) or source.plan(selected, self._history))

    def follow(self, plan: Plan, entry_actions: bool = True) -> None:
        """Run one microstep."""
        if plan.remembered:
            self._history = {**self._history, **plan.remembered}
        for action in plan.actions:
            action(self)
        if self._work or self._before.timers or self._before.invocations:
            if plan.kept:
                self._keep_effects(plan.kept)
            self.stop_work(plan.exited)
        self._configuration = plan.target
        if not self._entered:
            self._entered = plan.entered
        elif isinstance(self._entered, list):
            self._entered += plan.entered
        else:
            self._entered = [*self._entered, *plan.entered]
        for node, done_events in plan.entering:
            for action in node.entry if entry_actions else ():
                action(self)
            self.start_timers(node.timers, None)
            self.start_invocations(node.invocations)
            for join in node.joins:
                self.set_join(join, JOIN_WAITING)
            for event in done_events:
                self._enqueue(event, *self._output_for(event, node))

    def _output_for(self, event: str, final: Node) -> tuple[Any, Any]:
        """The payload of a done event. A parallel state has no one final state, and so none."""
        parent, output = final.parent, final.output
        if output is None or not (parent and parent.kind == "compound"):
            return None, None
        if event != parent.done_event:
            return None, None
        return ANY_PAYLOAD.parse(output(self)) if callable(output) else (decode(output), output)

    def settle(self) -> None:
        """Take `always` transitions and raised events until none is left."""
        if self._raised or self._configuration.has_always:
            self._run_microsteps()
        if self._configuration.done:
            for node in reversed(self._configuration.nodes):
                for action in node.exit:
                    action(self)

    def _run_microsteps(self) -> None:
        visited: list[Configuration] = []
        is_idle = False  # the last microstep was an `always` that changed nothing
        while not self._configuration.done:
            tries_always = self._configuration.has_always and not is_idle
            selected, is_idle = self.select(ALWAYS) if tries_always else (), False
            # As in XState, an `always` with no target and no action is the last one taken.
            if not any(transition.targets or transition.actions for transition in selected):
                if not self._raised:
                    break
                self.event, self._payload, self._stored_payload = self._raised.popleft()
                if not (selected := self.select(self.event)):
                    self.defer(is_raised=True)
                    continue
            if any(transition.targets or transition.event for transition in selected):
                self.take(selected)
            else:
                is_idle = not self._changes_anything(selected)
            visited.append(self._configuration)
            if len(visited) > limits.STEPS_PER_EVENT:
                raise self._never_settles(visited[len(visited) // 2 :])

    def _changes_anything(self, selected: tuple[Transition, ...]) -> bool:
        """Take transitions with no target, and say whether the context or the row has changed."""
        context, fields = self._machine.context_codec.copy(self._context), _fields(self.instance)
        self.take(selected)
        return bool(self._context != context) or _fields(self.instance) != fields

    def run_internal(self) -> Result:
        """Run an event that the library made, which nothing has to handle."""
        if selected := self.select(self.event):
            self.take(selected)
            self.settle()
        return self.result(handled=bool(selected))

    def _never_settles(self, recent: Iterable[Configuration]) -> NeverSettles:
        loop = ", ".join(
            f'"{value}"' for value in list(dict.fromkeys(c.value for c in recent))[:20]
        )
        return NeverSettles(
            f'Machine "{self._machine.name}" did not settle within {limits.STEPS_PER_EVENT} steps. '
            f"It keeps passing through {loop}. Add a guard to the `always` transition or raised "
            "event that loops."
        )

    @property
    def timers(self) -> Mapping[str, TimerState]:
        return (self._work or self._before).timers

    @property
    def invocations(self) -> Mapping[str, InvocationState]:
        return (self._work or self._before).invocations

    def _own_work(self) -> PendingWork:
        if self._work is None:
            before = self._before
            self._work = PendingWork(
                dict(before.timers), dict(before.invocations), dict(before.ticks), set()
            )
        return self._work

    def set_timer(self, name: str, timer_state: TimerState) -> None:
        self._own_work().timers[name] = timer_state

    def start_timers(self, timers: Iterable[Timer], since: datetime | None) -> None:
        for timer in timers:
            if isinstance(timer.delay, Every):
                self._start_ticks(timer, since or self.now)
            else:
                self.set_timer(timer.name, TimerState(self._due(timer, since)))

    def use_up(self, timer: Timer) -> None:
        """Mark a timer as fired. A tick stands for all that are due, and is the event's payload."""
        work = self._own_work()
        work.timers[timer.name] = TimerState(work.timers[timer.name].due, True, timer.role)
        if isinstance(timer.delay, Every) and (schedule := self._schedule(timer, timer.delay)):
            state = work.ticks[timer.name]
            number = max(state.number, schedule.first_after(self.now) - 1)
            work.ticks[timer.name] = state._replace(after=self.now, number=number + 1)
            tick = {"tick": number, "due_at": schedule.tick(number)}
            self._payload, self._stored_payload = tick, ANY_PAYLOAD.store(tick)

    def _start_ticks(self, timer: Timer, entered: datetime) -> None:
        work = self._own_work()
        work.timers[timer.name] = TimerState(None)  # `result` sets it, after the actions
        if timer.field is None or timer.name not in work.ticks:
            work.ticks[timer.name] = TickState(None if timer.field else entered, self.now)

    def end_ticks(self, name: str) -> None:
        """For a timer that has left the chart. If only its field is new, the ticks carry on."""
        ticks = self._own_work().ticks
        state, period = ticks.pop(name), name.rpartition(" since ")[0]
        for timer in self._configuration.chart.timers.values():
            if period and timer.name == f"{period} since {timer.field}":
                ticks.setdefault(timer.name, state)

    def _since(self, timer: Timer) -> Any:
        if timer.field is None:
            return (self._work or self._before).ticks[timer.name].entered
        return None if self.instance is None else getattr(self.instance, timer.field)

    def _schedule(self, timer: Timer, every: Every) -> Schedule | None:
        if not isinstance(since := self._since(timer), date):
            return None
        given = every.tz(self) if callable(every.tz) else every.tz
        try:
            zone = as_zone(given)
        except ValueError as error:
            raise ChartError(
                f'Machine "{self._machine.name}": the timer "{timer.label}" of {timer.node} cannot '
                f"be set. {error}"
            ) from None
        return Schedule(since, as_period(every.period), zone)

    def _schedule_tick(self, timer: Timer, every: Every) -> None:
        """Set the timer to its next tick, unless it already is."""
        if timer.name not in (self._work or self._before).ticks:
            self._start_ticks(timer, self.now)
        since, timer_state = self._since(timer), self.timers[timer.name]
        state = (self._work or self._before).ticks[timer.name]
        # An expression has no value yet. The driver asks again once it is saved.
        series = series_name(since, as_period(every.period)) if isinstance(since, date) else None
        if series and series == state.series and timer_state.pending:
            return
        due = NEVER
        if schedule := self._schedule(timer, every):
            # By number where possible, so that a change of zone cannot bring a tick back.
            number = state.number
            if series != state.series:
                number = schedule.first_after(state.after)
                if state.series and schedule.continues(state.series):
                    number = max(number, state.number)
            self._own_work().ticks[timer.name] = state._replace(series=series, number=number)
            due = schedule.tick(number)
        self.set_timer(timer.name, TimerState(None if due == NEVER else due))

    def start_invocations(self, invocations: Iterable[Invocation]) -> None:
        for invocation in invocations:
            given = invocation.definition.input
            stored = ANY_PAYLOAD.store(given(self) if callable(given) else given)
            started = InvocationState(self.event, self._stored_payload, stored)
            self._own_work().invocations[invocation.name] = started

    def set_join(self, join: Join, progress: str) -> None:
        self._own_work().invocations[join.name] = InvocationState(self.event, None, progress)

    def _keep_effects(self, names: frozenset[str]) -> None:
        for name, started in self._before.invocations.items():
            # If this step has already left the call and begun it anew, the first exit decided.
            if name in names and self.invocations.get(name, started) is started:
                self._own_work().kept.add(name)

    def stop_work(self, paths: frozenset[str]) -> None:
        """End the timers and invocations of these states, even those the chart no longer has."""
        self.forget({n for n in (*self.timers, *self.invocations) if owner_of(n) in paths})

    def forget(self, names: set[str]) -> None:
        for name in names:
            work = self._own_work()
            work.timers.pop(name, None)
            work.invocations.pop(name, None)
            if name in work.ticks and work.ticks[name].entered:
                del work.ticks[name]

    def _due(self, timer: Timer, since: datetime | None) -> datetime | None:
        if isinstance(timer.delay, At):
            return None  # `result` reads the field, after the actions that may set it
        delay = timer.delay(self) if callable(timer.delay) else timer.delay
        if delay is None:
            return None
        if isinstance(delay, datetime):
            return delay.astimezone(UTC)
        if isinstance(delay, timedelta):
            return (since or self.now) + delay
        if isinstance(delay, int | float) and not isinstance(delay, bool):
            return (since or self.now) + timedelta(seconds=delay)
        raise ChartError(
            f'Machine "{self._machine.name}": the delay "{timer.label}" of {timer.node} returned '
            f"a {type(delay).__name__}. Return a timedelta, a datetime or None."
        )

    def _move_timers(self) -> None:
        for timer in self._configuration.moving_timers:
            if (timer_state := self.timers.get(timer.name)) is None:
                continue
            if isinstance(timer.delay, Every):
                self._schedule_tick(timer, timer.delay)
            elif isinstance(timer.delay, At) and self.instance is not None:
                value = getattr(self.instance, timer.delay.field)
                # An expression has no value yet. The driver asks again once it is saved.
                if not isinstance(value, date | None):
                    continue
                if (due := timer.delay.due(value)) != timer_state.due:
                    fired = timer_state.fired and _is_elapsed_due(timer.delay, value, timer_state)
                    self.set_timer(timer.name, TimerState(due, fired, timer.role if fired else ""))

    def result(self, handled: bool = True) -> Result:
        before, configuration = self._before, self._configuration
        if self._context is not before.context:
            self._machine.context_codec.check_attributes(before.context, self._context)
        if configuration.done:
            self.stop_work(configuration.paths)
        elif configuration.moving_timers:
            self._move_timers()
        work = self._work or before
        after = Snapshot(
            configuration,
            self._context,
            self._history,
            work.timers,
            work.invocations,
            self._unknown,
            work.ticks,
            self._deferred,
        )
        outputs, messages = self._outputs or (), self._messages or ()
        result = Result(after, (), (), (), outputs, messages, self._entered, handled)
        if self._work:
            list_work(result, before)
            result.kept = self._work.kept
        return result


def _fields(instance: Any) -> dict[str, Any]:
    """Enough of an instance to tell whether an action has edited it."""
    attributes = getattr(instance, "__dict__", {"": instance})
    return {
        name: value if type(value) in IMMUTABLE else fingerprint(value) or id(value)
        for name, value in attributes.items()
        if not name.startswith("_")
    }


def list_work(result: Result, before: Snapshot) -> None:
    """Fill in the timers and invocations that a result stops and starts."""
    after = result.snapshot
    old_timers = _not_in(before.timers, after.timers)
    result.stopped = [name for name, timer in old_timers if timer.pending]
    result.stopped += [name for name, _ in _not_in(before.invocations, after.invocations)]
    new_timers = _not_in(after.timers, before.timers)
    result.timers = [(name, timer.pending) for name, timer in new_timers if timer.pending]
    result.invocations = _not_in(after.invocations, before.invocations)


def _not_in(work: Mapping[str, T], other: Mapping[str, T]) -> list[tuple[str, T]]:
    """By identity, since a state that is entered again gets new work under the old name."""
    return [(name, state) for name, state in work.items() if other.get(name) is not state]


def _is_elapsed_due(at: At, value: date | None, timer: TimerState) -> bool:
    """0.1.0 counted the offset after a date in elapsed time. Such a deadline has not moved."""
    return type(value) is date and timer.due == at.due(datetime.combine(value, time.min))


class _NeedsPayload(BaseException):
    """Not an Exception, so that a guard's own error handling lets it through."""


class GuardDryRun(Macrostep):
    """Asks the guards about an event whose payload may not be known yet."""

    @property
    def payload(self) -> Any:
        if self._payload is None:
            raise _NeedsPayload
        return self._payload

    def might_select(self, event: str) -> bool:
        try:
            return bool(self.select(event))
        except _NeedsPayload:
            return True
