"""What a diagram says, in whichever format."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from django_statekit.charts.compiler import timer_label
from django_statekit.charts.definition import Every
from django_statekit.charts.names import function_name
from django_statekit.charts.nodes import Chart, Node, Transition
from django_statekit.charts.snapshot import Snapshot

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_LONGEST = 300


class Arrow(NamedTuple):
    source: Node
    target: Node
    caption: str
    timed: bool


def printable(text: Any) -> str:
    line = _UNPRINTABLE.sub(" ", str(text))
    return line if len(line) <= _LONGEST else f"{line[:_LONGEST]}…"


def active_paths(active: str | Snapshot | None) -> set[str]:
    """The paths to highlight. For a state that no longer exists, its ancestors still show."""
    value = active.value if isinstance(active, Snapshot) else active or ""
    leaves = [leaf.split(".") for leaf in value.split("|")]
    return {".".join(keys[: end + 1]) for keys in leaves for end in range(len(keys))} - {""}


def _names(functions: tuple[Any, ...]) -> str:
    return ", ".join(function_name(function) or "action" for function in functions)


class Captions:
    """The arrows of a chart, and the lines of text inside each state."""

    def __init__(self, chart: Chart) -> None:
        self._triggers = {"": "always"}
        for timer in chart.timers.values():
            label = timer_label(timer.delay) or "a delay"
            repeats = isinstance(timer.delay, Every)
            self._triggers[timer.event] = label if repeats else f"after {label}"
        self._timed = set(self._triggers) - {""}
        for call in chart.invocations.values():
            self._triggers[call.done_event] = f"{call.label} done"
            self._triggers[call.error_event] = f"{call.label} failed"
        for join in chart.joins.values():
            self._triggers[join.done_event] = f"{join.label} done"
        self._done = {node.done_event: node for node in chart.nodes.values() if node.children}
        self.arrows: list[Arrow] = []
        self.lines = {node: list(map(printable, self._read(node))) for node in chart.nodes.values()}

    def _read(self, node: Node) -> Iterator[str]:
        if node.entry:
            yield f"entry / {_names(node.entry)}"
        for call in node.invocations:
            yield f"invoke {call.label}"
        for join in node.joins:
            until = f" until {', '.join(join.until)}" if join.until else ""
            yield f"wait for {join.label}{until}"
            if join.on_exit:
                yield f"exit / {join.on_exit} open {join.label}"
        if node.deferred:
            yield f"defer {', '.join(node.deferred)}"
        if node.exit:
            yield f"exit / {_names(node.exit)}"
        for transition in node.transitions():
            caption = self.caption(transition)
            if not transition.targets:
                yield caption
            for target in transition.targets:
                if target is node and (node.children or not node.parent):
                    yield f"{caption} (restarts)"  # neither format can loop a box to itself
                else:
                    timed = transition.event in self._timed
                    self.arrows.append(Arrow(node, target, printable(caption), timed))

    def caption(self, transition: Transition) -> str:
        caption = self._triggers.get(transition.event, transition.event)
        if finished := self._done.get(transition.event):
            caption = "done" if finished is transition.source else f"{finished.key} done"
        if transition.guard is not None:
            caption += f" [{function_name(transition.guard) or 'guard'}]"
        if transition.compensate is False:
            caption += " (no compensation)"
        return f"{caption} / {_names(transition.actions)}" if transition.actions else caption


def history_mark(node: Node) -> str:
    return "H*" if getattr(node.definition, "deep", False) else "H"
