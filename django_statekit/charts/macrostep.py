"""Running one event to completion: the half of the SCXML algorithm that calls user code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Any

from . import limits
from .configuration import ALWAYS, Configuration, Memory, Plan
from .definition import At
from .errors import ChartError, NeverSettles
from .nodes import Invocation, Node, Timer, Transition, owner_of
from .shapes import ANY_PAYLOAD
from .snapshot import Alarm, Request, Result, Snapshot
from .step import Refuse, Step


class Macrostep(Step):
    """The engine behind a `Step`. It replaces its mappings, since snapshots share them."""

    refusal: Refuse | None = None
    _entered: tuple[Node, ...] = ()
    _history: Memory | None = None
    _timers: Mapping[str, Alarm] | None = None
    _invocations: Mapping[str, Request] | None = None

    def select(self, event: str) -> tuple[Transition, ...]:
        """The first enabled transition for each active leaf."""
        choices = self._configuration.choices.get(event) or self._configuration.choices_for(event)
        selected: tuple[Transition, ...] = ()
        refused: tuple[Transition, ...] = ()
        for chain in choices:
            for transition in chain:
                # Regions share their ancestors' transitions, whose guards are asked once.
                if transition in selected:
                    break
                if transition in refused:
                    continue
                if transition.guard is None or (answer := transition.guard(self)):
                    selected += (transition,)
                    break
                refused += (transition,)
                if self.refusal is None and isinstance(answer, Refuse):
                    self.refusal = answer
        return selected

    def take(self, selected: tuple[Transition, ...]) -> None:
        source = self._configuration
        self.follow(source.plans.get(selected) or source.plan(selected, self.history))

    def follow(self, plan: Plan, entry_actions: bool = True) -> None:
        """Run one microstep."""
        if plan.remembered:
            self._history = {**self.history, **plan.remembered}
        for action in plan.actions:
            action(self)
        self.stop_work(plan.exited)
        self._configuration = plan.target
        self._entered += plan.entered
        for node, done_events in plan.entering:
            for action in node.entry if entry_actions else ():
                action(self)
            self.start_timers(node.timers, None)
            self.start_invocations(node.invocations)
            self._raised += tuple((event, None, None) for event in done_events)

    def settle(self) -> None:
        """Take `always` transitions and raised events until none is left."""
        visited: list[Configuration] = []
        while (self._raised or self._configuration.has_always) and not self._configuration.done:
            selected = self.select(ALWAYS) if self._configuration.has_always else ()
            if not selected:
                if not self._raised:
                    break
                self.event, self._payload, self._stored_payload = self._raised[0]
                self._raised = self._raised[1:]
                selected = self.select(self.event)
            if selected:
                self.take(selected)
            visited.append(self._configuration)
            if len(visited) > limits.STEPS_PER_EVENT:
                raise self._never_settles(visited[len(visited) // 2 :])
        if self._configuration.done:
            for node in reversed(self._configuration.nodes):
                for action in node.exit:
                    action(self)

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
    def history(self) -> Memory:
        return self._before.history if self._history is None else self._history

    @property
    def timers(self) -> Mapping[str, Alarm]:
        return self._before.timers if self._timers is None else self._timers

    @property
    def invocations(self) -> Mapping[str, Request]:
        return self._before.invocations if self._invocations is None else self._invocations

    def set_alarm(self, name: str, alarm: Alarm) -> None:
        self._timers = {**self.timers, name: alarm}

    def start_timers(self, timers: Iterable[Timer], since: datetime | None) -> None:
        for timer in timers:
            self.set_alarm(timer.name, Alarm(self._due(timer, since)))

    def start_invocations(self, invocations: Iterable[Invocation]) -> None:
        for invocation in invocations:
            given = invocation.definition.input
            stored = ANY_PAYLOAD.store(given(self) if callable(given) else given)
            request = Request(self.event, self._stored_payload, stored)
            self._invocations = {**self.invocations, invocation.name: request}

    def stop_work(self, paths: frozenset[str]) -> None:
        """End the timers and invocations of these states, even those the chart no longer has."""
        if self._timers or self._before.timers or self._invocations or self._before.invocations:
            self.forget({n for n in (*self.timers, *self.invocations) if owner_of(n) in paths})

    def forget(self, names: set[str]) -> None:
        if names:
            self._timers = {n: alarm for n, alarm in self.timers.items() if n not in names}
            self._invocations = {
                n: asked for n, asked in self.invocations.items() if n not in names
            }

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
            if isinstance(timer.delay, At) and (alarm := self.timers.get(timer.name)):
                value = getattr(self.instance, timer.delay.field)
                # An expression has no value yet. The driver asks again once it is saved.
                if isinstance(value, date | None) and (due := timer.delay.due(value)) != alarm.due:
                    self.set_alarm(timer.name, Alarm(due))

    def result(self, handled: bool = True) -> Result:
        before = self._before
        configuration = self._configuration
        if configuration.done:
            self.stop_work(configuration.paths)
        elif configuration.timers and self.instance is not None:
            self._follow_fields()
        history = self._history or before.history
        if self._timers is None and self._invocations is None:
            after = Snapshot(
                configuration, self._context, history, before.timers, before.invocations
            )
            return Result(after, (), (), (), self._outputs, self._messages, self._entered, handled)
        timers, invocations = self.timers, self.invocations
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
            self._outputs,
            self._messages,
            self._entered,
            handled,
        )


class _NeedsPayload(BaseException):
    """Not an Exception, so that a guard's own error handling lets it through."""


class Rehearsal(Macrostep):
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
