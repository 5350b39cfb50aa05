"""The parts of a chart that stored rows depend on, as plain data that is the same everywhere."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from django_statekit.charts.definition import At, Every
from django_statekit.charts.machine import BaseMachine
from django_statekit.charts.nodes import Node, Timer, Transition, work_name

from .field_types import field_types

FIXED, REPEATING = "a fixed time", "a fixed period"


@dataclass(frozen=True)
class Outline:
    # By path: "kind", "timers", "invocations" and "defers", each left out if it is the usual.
    states: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    context: Mapping[str, str] = field(default_factory=dict)  # types, by dotted path
    payloads: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # likewise, by event

    @classmethod
    def of(cls, machine: BaseMachine) -> Self:
        states = {path: _state(node) for path, node in machine.chart.nodes.items()}
        if not states[""]:
            del states[""]
        context = machine.declared_context
        if isinstance(context, Mapping):
            context_types = dict.fromkeys(map(str, context), "Any")
        else:
            context_types = field_types(context) if context else {}
        payloads = {
            name: {} if event.payload is None else field_types(event.payload)
            for name, event in machine.events.items()
            if any(node.defers(name) for node in machine.chart.nodes.values())
            or (event.payload is not None and _starts_calls(machine, name))
        }
        return cls(states, context_types, payloads)

    def difference(self, new: "Outline") -> dict[str, Any]:
        """The arguments of `altered` that give `new`. None marks what it lacks."""
        parts = {}
        for name, old in vars(self).items():
            now = getattr(new, name)
            if changed := {k: now.get(k) for k in {**now, **old} if now.get(k) != old.get(k)}:
                parts[name] = changed
        return parts

    def altered(self, **parts: Mapping[str, Any]) -> "Outline":
        merged = {name: {**old, **parts.get(name, {})} for name, old in vars(self).items()}
        kept = {n: {k: v for k, v in part.items() if v is not None} for n, part in merged.items()}
        return Outline(**kept)

    def kind(self, path: str) -> str:
        return str(self.states.get(path, {}).get("kind", ""))

    def labels(self, path: str, part: str) -> list[str]:
        return list(self.states.get(path, {}).get(part, ()))

    def with_labels(self, path: str, part: str, labels: list[str]) -> "Outline":
        state = {**self.states.get(path, {}), part: sorted(labels)}
        state = {key: value for key, value in state.items() if value}
        return self.altered(states={path: state if state or path else None})

    def invocations(self) -> list[str]:
        paths = self.states
        return [work_name(p, label) for p in paths for label in self.labels(p, "invocations")]

    def leaves(self) -> list[str]:
        paths = [path for path in self.states if path and self.kind(path) != "history"]
        parents = {path.rpartition(".")[0] for path in paths}
        return [path for path in paths if path not in parents]

    def defers(self) -> bool:
        return any(state.get("defers") for state in self.states.values())

    def has_memory(self) -> bool:
        """Whether rows keep anything about states that they have left."""
        timers = (label for path in self.states for label in self.labels(path, "timers"))
        has_ticks = any(label.startswith(f"{REPEATING} since") for label in timers)
        return has_ticks or "history" in map(self.kind, self.states)

    def fields(self, event: str | None) -> Mapping[str, str]:
        """Of an event's payload, or of the context."""
        return self.context if event is None else self.payloads.get(event, {})

    def with_fields(self, event: str | None, fields: Mapping[str, str]) -> "Outline":
        if event is None:
            return Outline(self.states, fields, self.payloads)
        return self.altered(payloads={event: fields}) if event in self.payloads else self


def _state(node: Node) -> dict[str, Any]:
    state = {
        "kind": "" if node.kind in ("atomic", "compound") else node.kind,
        "timers": sorted(map(_timer, node.timers)),
        "invocations": sorted(invocation_labels(node)),
        "defers": bool(node.deferred),
    }
    return {key: value for key, value in state.items() if value}


def invocation_labels(node: Node) -> list[str]:
    return [each.label for each in node.invocations] + [join.label for join in node.joins]


def _timer(timer: Timer) -> str:
    """Without its duration, which may come from settings."""
    if isinstance(timer.delay, At):
        return f"at {timer.delay.field}"
    if isinstance(timer.delay, Every):
        return f"{REPEATING} since {timer.field}" if timer.field else REPEATING
    return timer.label if callable(timer.delay) else FIXED


def is_named(label: str) -> bool:
    """Whether work is stored under this label: an invocation, or a timer with a function."""
    return not label.startswith((FIXED, REPEATING, "at "))


def _starts_calls(machine: BaseMachine, event: str) -> bool:
    """Whether a pending call can hold this event's payload."""
    nodes = machine.chart.nodes.values()
    # An `always` transition passes on the payload of whichever event came before it.
    transitions = (t for node in nodes for t in (*node.candidates(event), *node.always))
    return any(node.invocations for t in transitions for node in _may_enter(machine, t))


def _may_enter(machine: BaseMachine, transition: Transition) -> Iterator[Node]:
    source = transition.source
    for target in transition.targets:
        top = target.parent if target.kind == "history" and target.parent else target
        for ancestor in target.ancestors():
            if not ancestor.contains(source):
                top = ancestor
        yield from (n for n in machine.chart.nodes.values() if n is top or top.contains(n))
