"""Writes a compiled chart as an XState 5 config."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from datetime import timedelta
from fractions import Fraction
from inspect import ismethod
from typing import Any, NoReturn

from pydantic_core import to_jsonable_python

from django_statekit.charts.definition import History
from django_statekit.charts.errors import ChartError
from django_statekit.charts.names import function_name
from django_statekit.charts.nodes import INTERNAL, Chart, Invocation, Join, Node, Timer, Transition
from django_statekit.charts.values import decode

from .events import PREFIXES, RESERVED, WILDCARDS
from .implementations import NamedFunction
from .tree import escape
from .version4 import VERSION_4_META


def _fraction_as_text(value: Any) -> str:
    """pydantic 2.12 writes a `Fraction` only where its type is declared."""
    if not isinstance(value, Fraction):
        raise ValueError(f"Unable to serialize unknown type: {type(value)}")
    return str(value)


class _Names:
    """Gives each different thing a different name."""

    def __init__(self) -> None:
        self.taken: dict[str, Any] = {}
        self._known: dict[Hashable, str] = {}
        self._tries: Counter[str] = Counter()

    def of(self, thing: Any, wanted: str) -> str:
        # A bound method is a new object at each mention.
        identity = thing if ismethod(thing) else id(thing)
        if identity not in self._known:
            name = wanted
            while name in self.taken:
                self._tries[wanted] += 1
                name = f"{wanted}_{self._tries[wanted] + 1}"
            self.taken[name] = thing
            self._known[identity] = name
        return self._known[identity]


class Writer:
    def __init__(self, chart: Chart, context: Any) -> None:
        self.chart = chart
        self.names = {kind: _Names() for kind in ("actions", "guards", "services", "delays")}
        # XState tells results apart by id alone, whichever state they come from.
        ids = _Names()
        self.ids = {call: ids.of(call, call.label) for call in chart.invocations.values()}
        self.join_ids = {join: ids.of(join, join.label) for join in chart.joins.values()}
        self.delays = {timer: self._delay(timer) for timer in chart.timers.values()}
        self.events = self._internal_events()
        self.config = {
            "id": chart.name,
            "context": self._json(context, "its context"),
            **self._state(chart.root),
        }

    def implementations(self) -> dict[str, dict[str, Any]]:
        return {kind: names.taken for kind, names in self.names.items()}

    def _fail(self, problem: str) -> NoReturn:
        raise ChartError(f'Machine "{self.chart.name}" cannot be exported: {problem}')

    def _json(self, value: Any, what: str) -> Any:
        try:
            return to_jsonable_python(value, inf_nan_mode="null", fallback=_fraction_as_text)
        except ValueError as error:
            self._fail(f"{what} is not made of JSON values ({error}).")

    def _id(self, node: Node) -> str:
        return f"{self.chart.name}.{node.path}" if node.parent else self.chart.name

    def _internal_events(self) -> dict[str, str]:
        events: dict[str, str] = {}
        for key, wildcards in WILDCARDS.items():
            events.setdefault(wildcards[0], key)
        for node in self.chart.nodes.values():
            events[node.done_event] = f"{PREFIXES['done'][0]}.{self._id(node)}"
        for timer, delay in self.delays.items():
            events[timer.event] = f"{PREFIXES['after'][0]}.{delay}.{self._id(timer.node)}"
        for call, name in self.ids.items():
            events[call.done_event] = f"{PREFIXES['result'][0]}.{name}"
            events[call.error_event] = f"{PREFIXES['error'][0]}.{name}"
        for join, name in self.join_ids.items():
            events[join.done_event] = f"{PREFIXES['result'][0]}.{name}"
        return events

    def _function(self, kind: str, function: Any, node: Node, name: str = "") -> Any:
        if isinstance(function, NamedFunction):
            self.names[kind].taken.update(function.given)
            return self._json(function.written, f'the params of "{function.__name__}"')
        name = name or function_name(function) or f"inline:{self._id(node)}"
        return self.names[kind].of(function, name)

    def _actions(self, actions: Iterable[Callable[..., Any]], node: Node) -> list[Any]:
        return [self._function("actions", action, node) for action in actions]

    def _delay(self, timer: Timer) -> str:
        if isinstance(timer.delay, timedelta):
            return f"{timer.delay / timedelta(milliseconds=1):.3f}".rstrip("0").rstrip(".")
        return str(self._function("delays", timer.delay, timer.node, timer.label))

    def _target(self, source: Node, target: Node) -> str:
        # XState resolves ".child" through the source's key, which it forgets to escape.
        own = None if "\\" in source.key else source
        for prefix, base in ((".", own), ("", source.parent)):
            if base and base.contains(target):
                inside = target.path[len(base.path) :].removeprefix(".")
                return prefix + inside.replace("\\", "\\\\")
        rest = "." + target.path.replace("\\", "\\\\") if target.parent else ""
        return f"#{escape(self.chart.name)}{rest}"

    def _targets(self, source: Node, targets: Iterable[Node]) -> str | list[str]:
        written = [self._target(source, target) for target in targets]
        return written[0] if len(written) == 1 else written

    def _branches(self, transitions: Iterable[Transition]) -> list[dict[str, Any]]:
        return [
            _present(
                target=self._targets(each.source, each.targets),
                guard=each.guard and self._function("guards", each.guard, each.source),
                actions=self._actions(each.actions, each.source),
                reenter=each.reenter,
                description=str(each.description),
                meta=each.is_version_4 and dict(VERSION_4_META),
            )
            | ({} if each.compensate is None else {"x-compensate": each.compensate})
            for each in transitions
        ]

    def _event(self, node: Node, event: str) -> str:
        if event.startswith((INTERNAL, RESERVED)) and event not in self.events:
            self._fail(f'{node} handles "{event}", which means something else in XState.')
        return self.events.get(event, event)

    def _invoke(self, call: Invocation, on: dict[str, tuple[Transition, ...]]) -> dict[str, Any]:
        invoke, given = call.definition, call.definition.input
        source = invoke.source
        service = replace(invoke, on_done=(), on_error=(), middleware=call.middleware)
        if isinstance(given, NamedFunction):  # stands in for a service that was never given
            given = given.written
        elif source:
            self.names["services"].taken[source] = replace(
                service, input=given if callable(given) else None
            )
        else:
            source = self.names["services"].of(service, function_name(invoke.fn) or call.label)
        config = _present(
            src=source,
            id=self.ids[call],
            onDone=self._branches(on.pop(call.done_event, ())),
            onError=self._branches(on.pop(call.error_event, ())),
        )
        if given is not None and not callable(given):
            config["input"] = self._json(given, f'the input of "{call.label}"')
        return config

    def _join(self, join: Join, on: dict[str, tuple[Transition, ...]]) -> dict[str, Any]:
        children, services = replace(join.definition, on_done=()), self.names["services"]
        source = children.source or services.of(children, children.relation)
        services.taken[source] = children
        done = self._branches(on.pop(join.done_event, ()))
        return _present(src=source, id=self.join_ids[join], onDone=done)

    def _initial(self, node: Node) -> str | None:
        if not node.initial:
            return None
        [state] = node.initial
        while state.parent is not node and state.parent:
            if state.parent.initial != (state,):
                self._fail(
                    f"{node} starts in {node.initial[0]}, but XState can only start in a child. "
                    "Give each state on the way its own `initial`."
                )
            state = state.parent
        return state.key

    def _state(self, node: Node) -> dict[str, Any]:
        definition = node.definition
        if node.key.startswith("#"):
            self._fail(f'XState reads the name of {node} as an id. Remove the "#".')
        if isinstance(definition, History):
            depth = "deep" if definition.deep else "shallow"
            return _present(type="history", history=depth, target=self._targets(node, node.initial))
        on = dict(node.on)
        inside = sorted((node.children | node.histories).values(), key=lambda child: child.order)
        return _present(
            type=node.kind if node.kind in ("parallel", "final") else None,
            initial=self._initial(node),
            description=str(definition.description),
            tags=self._json(sorted(node.tags), f"a tag of {node}"),
            meta=self._json(definition.meta, f"`meta` of {node}"),
            entry=self._actions(node.entry, node),
            exit=self._actions(node.exit, node),
            invoke=[self._invoke(call, on) for call in node.invocations]
            + [self._join(join, on) for join in node.joins],
            after={self.delays[t]: self._branches(on.pop(t.event, ())) for t in node.timers},
            onDone=self._branches(on.pop(node.done_event, ())),
            always=self._branches(node.always),
            on={self._event(node, event): self._branches(on[event]) for event in on},
            states={child.key: self._state(child) for child in inside},
        ) | self._extras(node)

    def _extras(self, node: Node) -> dict[str, Any]:
        """XState ignores the keys that start with "x-"."""
        extras: dict[str, Any] = {"x-defer": list(node.deferred)} if node.deferred else {}
        if callable(node.output):
            extras["x-output"] = self._function("actions", node.output, node)
        elif node.output is not None:
            extras["output"] = self._json(decode(node.output), f"the output of {node}")
        return extras


def _present(**parts: Any) -> dict[str, Any]:
    return {key: value for key, value in parts.items() if value}
