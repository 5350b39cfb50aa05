"""What forcing a state would leave out and set off, found without running any user code."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from .adopt_and_force import forced_move
from .configuration import Configuration, Configurations, entry_set
from .definition import Action, Guard
from .nodes import Chart, Invocation, Join, Node, Timer, Transition

Entered = dict[Transition, frozenset[Node]]


class Preview(NamedTuple):
    # What the chart's own ways to the state would have run
    actions: list[Action]
    guards: list[Guard]
    bypassed: list[Invocation]
    # What forcing does
    stopped: list[Invocation]
    calls: list[Invocation]
    timers: list[Timer]
    joins: list[Join]
    moves_on: bool


@lru_cache(maxsize=32)
def previews(family: Configurations, source: Configuration | None) -> dict[Node, Preview]:
    """For each state. With no `source`, the row counts as already standing in that state."""
    chart = family.chart
    entered = {
        t: _entered_by(chart, t) for node in chart.nodes.values() for t in node.transitions()
    }
    states = (node for node in chart.nodes.values() if node.kind != "history")
    return {node: _preview(source or family.complete([node]), node, entered) for node in states}


def _entered_by(chart: Chart, transition: Transition) -> frozenset[Node]:
    if not transition.targets:
        return frozenset()
    lineage = (transition.source, *transition.source.ancestors())
    domain = next((up for up in lineage if all(map(up.contains, transition.targets))), None)
    return frozenset(entry_set(chart, domain, transition.targets, {}))


def _preview(source: Configuration, goal: Node, entered: Entered) -> Preview:
    target, staying = forced_move(source, [goal])
    left = [node for node in reversed(source.nodes) if node not in staying]
    started = [node for node in target.nodes if node not in staying]
    ways = [] if goal in source.nodes else _ways(source.nodes, goal, entered)
    ends = {*source.nodes, *started}
    passed = dict.fromkeys(each.source for each in ways if each.source not in ends)
    actions = [action for node in left if not source.done for action in node.exit]
    actions += (action for transition in ways for action in transition.actions)
    actions += (action for node in passed for action in (*node.entry, *node.exit))
    actions += (action for node in started for action in node.entry)
    working = [] if target.done else started
    return Preview(
        _once_each(actions),
        _once_each(transition.guard for transition in ways if transition.guard),
        [call for node in passed for call in node.invocations],
        [call for node in (source.nodes if target.done else left) for call in node.invocations],
        [call for node in working for call in node.invocations],
        [timer for node in working for timer in node.timers],
        [join for node in working for join in node.joins],
        target.has_always or any(node.kind == "final" for node in working),
    )


def _once_each(functions: Iterable[Action]) -> list[Action]:
    return list({id(function): function for function in functions}.values())


def _ways(active: Collection[Node], goal: Node, entered: Entered) -> list[Transition]:
    """The transitions on any way to the goal that does not come back to where the row is."""
    arrivals: dict[Node, list[Transition]] = defaultdict(list)
    taken = list(_reachable(active, goal, entered))
    for transition in taken:
        for node in entered[transition]:
            arrivals[node].append(transition)
    wanted, useful = [goal], set()
    for node in wanted:
        for transition in arrivals.pop(node, ()):
            useful.add(transition)
            wanted += (each for each in _needs(transition) if each not in active)
    return [transition for transition in taken if transition in useful]


def _needs(transition: Transition) -> Iterator[Node]:
    """The states that a row must have reached to take it."""
    yield (source := transition.source)
    if transition.event == source.done_event:
        for region in source.children.values() if source.kind == "parallel" else [source]:
            yield from region.finals


def _reachable(active: Collection[Node], goal: Node, entered: Entered) -> Iterator[Transition]:
    """Nearest first, going no further than the goal."""
    reached, known = list(active), set(active)
    for node in reached:
        for transition in node.transitions():
            yield transition
            if goal not in entered[transition]:
                reached += sorted(entered[transition] - known, key=lambda each: each.order)
                known |= entered[transition]
