"""Running one event to completion: the half of the SCXML algorithm that calls user code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Any

from . import limits
from .codecs import ANY_PAYLOAD
from .configuration import ALWAYS, Configuration, Plan
from .definition import At
from .errors import ChartError, NeverSettles
from .nodes import Invocation, Timer, Transition, owner_of
from .snapshot import InvocationState, Result, Snapshot, TimerState
from .step import PendingWork, Refuse, Step


class Macrostep(Step):
    """The engine behind a `Step`. Snapshots share their mappings, so it changes only copies."""

    __slots__ = ()

    def select(self, event: str) -> tuple[Transition, ...]:
        """The first enabled transition for each active leaf."""
        choices = self._configuration.choices.get(event)
        if choices is None:
            choices = self._configuration.choices_for(event)
        if choices.unguarded is not None:
            return choices.unguarded
        if choices.only is not None:
            for transition in choices.only:
                guard = transition.guard
                if guard is None or (answer := guard(self)):
                    return (transition,)
                self._note(answer)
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
                    answer = transition.guard is None or transition.guard(self)
                    passed[transition] = bool(answer)
                    self._note(answer)
                if passed[transition]:
                    break
        return tuple(transition for transition in passed if passed[transition])

    def _note(self, answer: object) -> None:
        if self.refusal is None and isinstance(answer, Refuse):
            self.refusal = answer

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
            for event in done_events:
                self._enqueue(event)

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
        while not self._configuration.done:
            selected = self.select(ALWAYS) if self._configuration.has_always else ()
            if not selected:
                if not self._raised:
                    break
                self.event, self._payload, self._stored_payload = self._raised.popleft()
                if not (selected := self.select(self.event)):
                    continue
            self.take(selected)
            visited.append(self._configuration)
            if len(visited) > limits.STEPS_PER_EVENT:
                raise self._never_settles(visited[len(visited) // 2 :])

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
            self._work = PendingWork(dict(self._before.timers), dict(self._before.invocations))
        return self._work

    def set_timer(self, name: str, timer_state: TimerState) -> None:
        self._own_work().timers[name] = timer_state

    def start_timers(self, timers: Iterable[Timer], since: datetime | None) -> None:
        for timer in timers:
            self.set_timer(timer.name, TimerState(self._due(timer, since)))

    def start_invocations(self, invocations: Iterable[Invocation]) -> None:
        for invocation in invocations:
            given = invocation.definition.input
            stored = ANY_PAYLOAD.store(given(self) if callable(given) else given)
            request = InvocationState(self.event, self._stored_payload, stored)
            self._own_work().invocations[invocation.name] = request

    def stop_work(self, paths: frozenset[str]) -> None:
        """End the timers and invocations of these states, even those the chart no longer has."""
        self.forget({n for n in (*self.timers, *self.invocations) if owner_of(n) in paths})

    def forget(self, names: set[str]) -> None:
        for name in names:
            work = self._own_work()
            work.timers.pop(name, None)
            work.invocations.pop(name, None)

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

    def _follow_fields(self) -> None:
        for timer in self._configuration.timers:
            if isinstance(timer.delay, At) and (timer_state := self.timers.get(timer.name)):
                value = getattr(self.instance, timer.delay.field)
                # An expression has no value yet. The driver asks again once it is saved.
                if (
                    isinstance(value, date | None)
                    and (due := timer.delay.due(value)) != timer_state.due
                ):
                    self.set_timer(timer.name, TimerState(due))

    def result(self, handled: bool = True) -> Result:
        before = self._before
        configuration = self._configuration
        if configuration.done:
            self.stop_work(configuration.paths)
        elif configuration.timers and self.instance is not None:
            self._follow_fields()
        history = self._history
        outputs, messages = self._outputs or (), self._messages or ()
        if self._work is None:
            after = Snapshot(
                configuration, self._context, history, before.timers, before.invocations
            )
            return Result(after, (), (), (), outputs, messages, self._entered, handled)
        timers, invocations = self._work
        # By identity: a state that is left and entered again gets new work under the old name.
        stopped = [n for n, a in before.timers.items() if a.pending and timers.get(n) is not a]
        stopped += [n for n, asked in before.invocations.items() if invocations.get(n) is not asked]
        return Result(
            Snapshot(configuration, self._context, history, timers, invocations),
            stopped,
            [
                (n, due)
                for n, a in timers.items()
                if (due := a.pending) and before.timers.get(n) is not a
            ],
            [
                (n, asked)
                for n, asked in invocations.items()
                if before.invocations.get(n) is not asked
            ],
            outputs,
            messages,
            self._entered,
            handled,
        )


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
