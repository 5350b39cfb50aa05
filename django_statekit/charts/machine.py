"""A compiled chart and the pure functions from one snapshot to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, Self, TypeVar, overload

from pydantic import ValidationError

from django_statekit.middleware import Call, Middleware, check_middleware
from django_statekit.retry import Retry, as_timedelta

from . import limits, refusals
from .actors import as_sent
from .codecs import ANY_PAYLOAD, payload_codec
from .compiler import compile_chart, is_async
from .configuration import Configurations, entry_plan
from .definition import DEFAULT_RETRY, DEFAULT_TIMEOUT, SYSTEM, Event, Parallel, State
from .errors import ChartError, EventRefused, NeverSettles, Unstorable, suggestion
from .macrostep import GuardDryRun, Macrostep, list_work
from .names import function_name, humanize, name_problem, plain
from .nodes import INTERNAL, Listener, is_wildcard, wildcard_matches
from .snapshot import JOIN_DONE, Result, Snapshot

ListenerT = TypeVar("ListenerT", bound=Callable[[Call], Any])

CREATED = f"{INTERNAL}create"
TRANSITION = f"{INTERNAL}transition"  # what the listeners of every step are registered under
DROPPED = f"{INTERNAL}drop"


class BaseMachine:
    """The part of `Machine` that takes steps."""

    def __init__(
        self,
        name: str,
        *,
        context: Any = None,
        events: Mapping[Any, Event] | None = None,
        middleware: Sequence[Middleware] = (),
        parallel: bool = False,
        imported: bool = False,
        **root: Any,
    ) -> None:
        self.name: str = plain(name)
        if problem := name_problem(self.name):
            raise ChartError(f"The name of a machine {problem}")
        for option in root.keys() - State.__dataclass_fields__.keys():
            hint = suggestion(option, [*State.__dataclass_fields__, "context", "events"])
            raise ChartError(f'Machine "{self.name}" has no option "{option}".{hint}')
        definition = Parallel(**root) if parallel else State(**root)
        self.chart = compile_chart(self.name, definition, context, middleware, imported)
        self.configurations = Configurations(self.chart)
        self.declared_context = context
        self.context_codec = self.chart.context_codec
        keys = {k: None for node in self.chart.nodes.values() for k in node.on}
        self.wildcards = [key for key in keys if is_wildcard(key)]
        keys |= {k: None for node in self.chart.nodes.values() for k in node.deferred}
        named = [key for key in keys if not (is_wildcard(key) or key.startswith(INTERNAL))]
        self.events = self._declare(named, events or {})
        self.declared_events = frozenset(map(plain, events or ()))
        self._payloads = {
            event: payload_codec(self.name, event, declared.payload)
            for event, declared in self.events.items()
        }
        self.listeners: dict[str, dict[str, Listener]] = {}

    def __repr__(self) -> str:
        return f'<Machine "{self.name}">'

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def _declare(self, named: list[str], declared: Mapping[Any, Event]) -> dict[str, Event]:
        written = [
            key for node in self.chart.nodes.values() for key in getattr(node.definition, "on", ())
        ]
        labels = {plain(key): key.label for key in (*written, *declared) if hasattr(key, "label")}
        events = dict.fromkeys(named, Event())
        for key, event in declared.items():
            name = plain(key)
            # A misspelt declaration would leave the real event without its permission.
            if name not in events and (is_wildcard(name) or not self._matches_wildcard(name)):
                raise ChartError(
                    f'Machine "{self.name}" declares the event "{name}", which no state handles.'
                    + suggestion(str(name), named)
                )
            if not isinstance(event, Event):
                raise ChartError(f'Machine "{self.name}": declare "{name}" with Event(...).')
            rule = event.assigned
            if rule is not None and (not callable(rule) or is_async(rule)):
                raise ChartError(
                    f'Machine "{self.name}": `assigned` of "{name}" must be a plain function of '
                    "the user, such as lambda user: Q(owner=user)."
                )
            events[name] = event
        return {
            name: event if event.label else replace(event, label=labels.get(name, humanize(name)))
            for name, event in events.items()
        }

    def _matches_wildcard(self, event: str) -> bool:
        if name_problem(event) or event.startswith(INTERNAL):
            return False
        return any(wildcard_matches(wildcard, event) for wildcard in self.wildcards)

    def known_event(self, event: str) -> str:
        """The event's plain name, if the chart has it or a wildcard takes it."""
        name: str = plain(event)
        if (isinstance(name, str) and name in self.events) or self._matches_wildcard(name):
            return name
        raise refusals.unknown_event(self.name, name, self.events)

    def parse(self, event: str, payload: Any) -> tuple[Any, Any]:
        """Validate a payload. Returns what guards and actions see, and its stored form."""
        try:
            return self._payloads.get(event, ANY_PAYLOAD).parse(payload)
        except (ValidationError, Unstorable) as error:
            # The cause would put the payload in a traceback.
            raise refusals.invalid_payload(event, error) from None

    def reads_all(self, event: str, payload: Any) -> bool:
        return self._payloads.get(event, ANY_PAYLOAD).reads_all(payload)

    def load_payload(self, event: str, stored: Any) -> Any:
        return self._payloads.get(event, ANY_PAYLOAD).load(stored)

    def label(self, value: str) -> str:
        """A stored value for people to read. A state that the chart lacks shows as it is stored."""
        configuration = self.configurations.parse(value)
        if configuration is None:
            return value
        return ", ".join(str(node.label) for node in configuration.leaf_nodes)

    def on_output(
        self,
        output: str,
        *,
        retry: Retry = DEFAULT_RETRY,
        timeout: timedelta | float = DEFAULT_TIMEOUT,
        queue: str | None = None,
        name: str | None = None,
        middleware: Sequence[Middleware] = (),
    ) -> Callable[[ListenerT], ListenerT]:
        """Register a function of one `Call` to hear an output, or those under a wildcard."""

        try:
            check_middleware(middleware, is_for_listener=True)
        except ValueError as error:
            raise ChartError(f'Machine "{self.name}": a listener of "{output}": {error}') from None

        def register(fn: ListenerT) -> ListenerT:
            known = self.listeners.setdefault(plain(output), {})
            stable = name or function_name(fn) or "listener"
            if stable in known and known[stable].fn is not fn:
                raise ChartError(
                    f'Machine "{self.name}" has two listeners named "{stable}" for "{output}", and '
                    "pending outputs are found by name. Give one on_output(..., name=...)."
                )
            known[stable] = Listener(
                plain(output), stable, fn, retry, as_timedelta(timeout), queue, tuple(middleware)
            )
            return fn

        return register

    @overload
    def on_transition(self, fn: ListenerT, /) -> ListenerT: ...

    @overload
    def on_transition(self, /, **options: Any) -> Callable[[ListenerT], ListenerT]: ...

    def on_transition(self, fn: Any = None, /, **options: Any) -> Any:
        """Register a function of one `Call` to hear every step. The options are `on_output`'s."""
        if not (fn is None or callable(fn)):
            raise ChartError(
                f'Machine "{self.name}": on_transition hears every step, so it takes no {fn!r}. '
                "Look at call.entry in the listener."
            )
        register = self.on_output(TRANSITION, **options)
        return register(fn) if fn else register

    def listeners_for(self, output: str) -> list[Listener]:
        """A listener that matches in several ways hears the output once, by its closest match."""
        wildcards = [key for key in self.listeners if is_wildcard(key)]
        matching = [key for key in wildcards if wildcard_matches(key, output)]
        found: dict[tuple[str, int], Listener] = {}
        for key in (output, *sorted(matching, key=len, reverse=True)):
            for listener in self.listeners.get(key, {}).values():
                found.setdefault((listener.name, id(listener.fn)), listener)
        return list(found.values())

    def start(self, *, instance: Any = None, now: datetime | None = None) -> Result:
        initial = self.configurations.initial
        blank = Snapshot(initial, self.context_codec.load(None), {}, {}, {}, None, {}, ())
        step = Macrostep(self, blank, CREATED, None, None, instance, None, now)
        step.follow(entry_plan(initial, initial.nodes))
        step.settle()
        return step.result()

    def transition(
        self,
        snapshot: Snapshot,
        event: str,
        payload: Any = None,
        *,
        instance: Any = None,
        actor: Any = None,
        now: datetime | None = None,
        release: bool = True,
    ) -> Result:
        """Apply an event, or raise `EventRefused`. The caller checks permissions.

        The result includes the deferred events that this releases, unless the caller wants to
        `release` each as a step of its own.
        """
        if payload is None and type(event) is str and self._payloads.get(event) is ANY_PAYLOAD:
            result = self.apply(snapshot, event, None, None, instance, actor, now)
        else:
            event = self.known_event(event)
            result = self.apply(snapshot, event, *self.parse(event, payload), instance, actor, now)
        if result.snapshot.deferred and release and not result.deferred:
            self._add_released(result, instance, now)
            list_work(result, snapshot)
        return result

    def _add_released(self, result: Result, instance: Any, now: datetime | None) -> None:
        def release(index: int) -> bool:
            actor = as_sent(result.snapshot.deferred[index].actor)
            if (later := self.release(result.snapshot, index, instance, actor, now)) is None:
                return False
            result.snapshot = later.snapshot
            for part in ("outputs", "messages", "entered", "kept"):
                setattr(result, part, [*getattr(result, part), *getattr(later, part)])
            return True

        self.release_all(lambda: result.snapshot, release)

    def release_all(self, current: Callable[[], Snapshot], release: Callable[[int], bool]) -> None:
        """Offer deferred events to `release` by index, oldest first, until all that are left wait.

        It answers whether the event has left the `current` snapshot.
        """
        start = steps = 0
        while (index := current().next_to_release(start)) is not None:
            if not release(index):
                start = index + 1
                continue
            start, steps = 0, steps + 1
            if steps > limits.STEPS_PER_EVENT:
                raise NeverSettles(
                    f'Machine "{self.name}" did not settle within {limits.STEPS_PER_EVENT} steps: '
                    f'its deferred events keep raising more, now in "{current().value}". Add a '
                    "guard to the one that loops."
                )

    def release(
        self, snapshot: Snapshot, index: int, instance: Any, actor: Any, now: datetime | None
    ) -> Result | None:
        """Apply or drop one of a snapshot's deferred events. None if it is still deferred."""
        event, stored = snapshot.deferred[index][:2]
        rest, payload = snapshot.without_deferred(index), self.load_payload(event, stored)
        step = Macrostep(self, rest, event, payload, stored, instance, actor, now)
        if selected := step.select(event):
            step.take(selected)
            step.settle()
            return step.result()
        if snapshot.configuration.choices_for(event).is_deferred:
            return None
        refusal = refusals.not_taken(self.events, snapshot, event, instance, step.refusal)
        return Result(rest, handled=False, refusal=refusal)

    def apply(
        self,
        snapshot: Snapshot,
        event: str,
        payload: Any,
        stored: Any,
        instance: Any,
        actor: Any,
        now: datetime | None,
    ) -> Result:
        """`transition`, for a driver that has already called `known_event` and `parse`."""
        step = Macrostep(self, snapshot, event, payload, stored, instance, actor, now)
        selected = step.select(event)
        if not selected:
            if step.defer():
                result = step.result(handled=False)
                result.deferred = True
                return result
            raise refusals.not_taken(self.events, snapshot, event, instance, step.refusal)
        step.take(selected)
        step.settle()
        return step.result()

    def refusal(
        self,
        snapshot: Snapshot,
        event: str,
        payload: Any = None,
        *,
        instance: Any = None,
        actor: Any = None,
        now: datetime | None = None,
    ) -> EventRefused | None:
        """Why `transition` would refuse, found without running an action.

        With no payload given, a guard that reads the payload is taken to pass.
        """
        try:
            event = self.known_event(event)
            value, stored = (None, None) if payload is None else self.parse(event, payload)
        except EventRefused as refused:
            return refused
        step = GuardDryRun(self, snapshot, event, value, stored, instance, actor, now)
        if step.might_select(event):
            return None
        if snapshot.configuration.choices_for(event).is_deferred:
            return refusals.no_room(self.name, snapshot.deferred, event, stored, instance)
        return refusals.not_taken(self.events, snapshot, event, instance, step.refusal)

    def fire(
        self, snapshot: Snapshot, timer: str, *, instance: Any = None, now: datetime | None = None
    ) -> Result:
        """Apply a pending timer. It is used up even if no transition takes it."""
        known = self.chart.timers[timer]
        step = Macrostep(self, snapshot, known.event, None, None, instance, SYSTEM, now)
        step.use_up(known)
        return step.run_internal()

    def finish_join(
        self,
        snapshot: Snapshot,
        name: str,
        stored: Any,
        *,
        instance: Any = None,
        now: datetime | None = None,
    ) -> Result:
        """Apply the counts of a `Children` that has no open child left."""
        join, counts = self.chart.joins[name], ANY_PAYLOAD.load(stored)
        step = Macrostep(self, snapshot, join.done_event, counts, stored, instance, SYSTEM, now)
        step.set_join(join, JOIN_DONE)
        return step.run_internal()

    def finish(
        self,
        snapshot: Snapshot,
        invocation: str,
        stored: Any,
        *,
        failed: bool = False,
        instance: Any = None,
        now: datetime | None = None,
    ) -> Result:
        """Apply an invocation's result or failure, given in its stored form.

        A failure that no transition takes leaves the invocation pending, so it can be retried.
        """
        known = self.chart.invocations[invocation]
        event = known.error_event if failed else known.done_event
        step = Macrostep(
            self, snapshot, event, ANY_PAYLOAD.load(stored), stored, instance, SYSTEM, now
        )
        step.forget({invocation})
        result = step.run_internal()
        return Result(snapshot, handled=False) if failed and not result.handled else result
