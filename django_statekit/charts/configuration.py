"""Sets of active states, and the moves between them.

This is the structural half of the SCXML algorithm. It runs no user code, so its answers are
cached: a familiar event costs a few dict lookups.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from .definition import At, Every, History
from .nodes import Chart, Node, Transition, is_wildcard

HistoryValues = Mapping[str, Sequence[str]]  # the paths that each history state remembers

ALWAYS = ""
_CACHE_SIZE = 2048
# Bounds the memory of cached configurations: each counts its states, plus a fixed overhead.
_CACHE_WEIGHT, _FIXED_WEIGHT = 200_000, 20
_document_order = attrgetter("order")


def _cache(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _CACHE_SIZE:
        cache.clear()
    cache[key] = value


class Configurations:
    """The configurations of one chart, cached by their stored value."""

    def __init__(self, chart: Chart) -> None:
        self.chart = chart
        self._by_value: dict[str, Configuration] = {}
        self._weight = 0
        self.initial = self.complete([])

    def of(self, nodes: Iterable[Node]) -> Configuration:
        made = Configuration(self, nodes)
        if known := self._by_value.get(made.value):
            return known
        if self._weight > _CACHE_WEIGHT:
            evicted, self._by_value, self._weight = self._by_value, {}, 0
            # Plans link configurations to each other, which would keep the evicted ones alive.
            for configuration in list(evicted.values()):
                configuration.plans.clear()
                configuration.choices.clear()
        self._weight += len(made.nodes) + _FIXED_WEIGHT
        self._by_value[made.value] = made
        return made

    def complete(self, nodes: Iterable[Node]) -> Configuration:
        """The configuration that holds these states, and the defaults for the rest."""
        return self.of(entry_set(self.chart, None, nodes, {}))

    def named(self, value: str) -> list[Node] | None:
        """The states that a stored value names, or None if they cannot be active together."""
        nodes = []
        chosen: dict[Node, Node] = {}
        for path in value.split("|"):
            node = self.chart.nodes.get(path)
            if node is None or node.kind == "history":
                return None
            nodes.append(node)
            while parent := node.parent:
                if parent.kind == "compound" and chosen.setdefault(parent, node) is not node:
                    return None
                node = parent
        return nodes

    def parse(self, value: str) -> Configuration | None:
        """Read a stored value, completing one that predates a child state or a region."""
        if known := self._by_value.get(value):
            return known
        nodes = self.named(value)
        return None if nodes is None else self.complete(nodes)


class Choices:
    """For each leaf, the transitions to try in turn: its own, then its ancestors'."""

    __slots__ = ("chains", "is_deferred", "only", "unguarded")

    def __init__(self, chains: Iterable[tuple[Transition, ...]], is_deferred: bool) -> None:
        self.is_deferred = is_deferred  # the event is stored if no transition takes it
        self.chains = tuple(chains)
        self.only = self.chains[0] if len(self.chains) == 1 else None
        first = tuple(dict.fromkeys(chain[0] for chain in self.chains))
        # The selected transitions, when no guard needs asking.
        self.unguarded = None if any(t.guard is not None for t in first) else first

    def __bool__(self) -> bool:
        return bool(self.chains)


class Configuration:
    def __init__(self, family: Configurations, nodes: Iterable[Node]) -> None:
        self.family = family
        self.chart = family.chart
        self.nodes = tuple(sorted(nodes, key=_document_order))
        self.paths = frozenset(node.path for node in self.nodes)
        self.leaf_nodes = tuple(node for node in self.nodes if not node.children)
        self.leaves = sorted(node.path for node in self.leaf_nodes if node.parent)
        self.value = "|".join(self.leaves)
        self.done = _is_finished(family.chart.root, frozenset(self.nodes))
        self.has_always = not self.done and any(node.always for node in self.nodes)
        self.timers = tuple(timer for node in self.nodes for timer in node.timers)
        self.moving_timers = tuple(t for t in self.timers if isinstance(t.delay, At | Every))
        self.timer_names = frozenset(() if self.done else (timer.name for timer in self.timers))
        self.plans: dict[tuple[Transition, ...], Plan] = {}
        self.choices: dict[str, Choices] = {}
        self._handlers: dict[str, list[Node]] | None = None
        self._deferring = () if self.done else tuple(node for node in self.nodes if node.deferred)

    def inside(self, node: Node) -> tuple[Node, ...]:
        """The active proper descendants of a state."""
        start = bisect_right(self.nodes, node.order, key=_document_order)
        return self.nodes[start : bisect_right(self.nodes, node.last, key=_document_order)]

    def choices_for(self, event: str) -> Choices:
        if (known := self.choices.get(event)) is not None:
            return known
        deferring = [node for node in self._deferring if node.defers(event)]
        # A state that defers an event hides it from its ancestors.
        hidden = {above for node in deferring for above in node.ancestors()}
        own = {
            node: node.always if event == ALWAYS else node.candidates(event)
            for node in self._possible_handlers(event)
            if node not in hidden
        }
        below = {node for top in own if own[top] for node in (top, *self.inside(top))}
        chains = dict.fromkeys(
            tuple(t for node in (leaf, *leaf.ancestors()) for t in own.get(node, ()))
            for leaf in sorted(below, key=_document_order)
            if not leaf.children
        )
        _cache(self.choices, event, found := Choices(chains, bool(deferring)))
        return found

    def _possible_handlers(self, event: str) -> Sequence[Node]:
        """Uses an index, since a scan for each region's done event would take quadratic time."""
        if self._handlers is None:
            handlers: dict[str, list[Node]] = {}
            for node in () if self.done else self.nodes:
                for key in node.on:
                    handlers.setdefault("*" if is_wildcard(key) else key, []).append(node)
                if node.always:
                    handlers.setdefault(ALWAYS, []).append(node)
            self._handlers = handlers
        return [*self._handlers.get(event, ()), *self._handlers.get("*", ())]

    def plan(self, selected: tuple[Transition, ...], memory: HistoryValues) -> Plan:
        if known := self.plans.get(selected):
            return known
        planner = _Planner(self, memory)
        plan = planner.plan(selected)
        if not planner.memory.was_read:
            _cache(self.plans, selected, plan)
        return plan


@dataclass(frozen=True, slots=True)
class Plan:
    """One microstep, worked out ahead of running it."""

    target: Configuration
    exited: frozenset[str]
    remembered: HistoryValues
    actions: tuple[Any, ...]  # exit actions, then the transitions'
    entered: tuple[Node, ...]
    entering: tuple[tuple[Node, tuple[str, ...]], ...]  # nodes with work, and their done events
    kept: frozenset[str]  # the invocations that it leaves without compensating


def entry_plan(target: Configuration, entered: Iterable[Node]) -> Plan:
    return _plan(target, [], {}, (), entered)


def _plan(
    target: Configuration,
    exited: Sequence[Node],
    remembered: HistoryValues,
    actions: tuple[Any, ...],
    entered: Iterable[Node],
    kept: frozenset[str] = frozenset(),
) -> Plan:
    ordered = tuple(sorted(entered, key=_document_order))
    active = set(target.nodes)
    entering = []
    for node, following in zip_longest(ordered, ordered[1:]):
        finished = _finished_by(node, following, active) if node.kind == "final" else ()
        if finished or node.entry or node.timers or node.invocations or node.joins:
            entering.append((node, finished))
    exits = tuple(action for node in exited for action in node.exit)
    paths = frozenset(node.path for node in exited)
    return Plan(target, paths, remembered, exits + actions, ordered, tuple(entering), kept)


def _is_finished(node: Node, active: frozenset[Node] | set[Node]) -> bool:
    if node.kind == "parallel":
        return all(_is_finished(region, active) for region in node.children.values())
    if node.kind == "final":
        return node in active
    return any(final in active for final in node.finals)


def _finished_by(final: Node, following: Node | None, active: set[Node]) -> tuple[str, ...]:
    """The done events that entering a final state raises, innermost first."""
    events = []
    for node in final.ancestors():
        if following and node.contains(following):
            break  # not all of it has been entered yet
        counts = node is final.parent or node.kind == "parallel"
        if node.parent is None or not counts or not _is_finished(node, active):
            break
        events.append(node.done_event)
    return tuple(events)


def effective_targets(chart: Chart, targets: Iterable[Node], memory: HistoryValues) -> list[Node]:
    """The targets with each history state replaced by what it stands for."""
    found: list[Node] = []
    for target in targets:
        if target.kind != "history" or not target.parent:
            found.append(target)
            continue
        # States that have left the chart since they were remembered are forgotten.
        known = (chart.nodes.get(path) for path in memory.get(target.path, ()))
        restored: Iterable[Node] = (
            [node for node in known if node and node.kind != "history"]
            or target.initial
            or target.parent.initial
            or target.parent.children.values()
        )
        found += effective_targets(chart, restored, memory)
    return found


def entry_set(
    chart: Chart, domain: Node | None, targets: Iterable[Node], memory: HistoryValues
) -> list[Node]:
    """The states to enter below `domain`, or from the root, to reach the targets."""
    chosen: dict[Node, Node] = {}

    def choose(nodes: Iterable[Node]) -> None:
        for node in effective_targets(chart, nodes, memory):
            while node.parent:
                chosen.setdefault(node.parent, node)
                node = node.parent

    choose(targets)
    visited = [domain or chart.root]
    for node in visited:
        if node.kind == "parallel":
            visited += node.children.values()
        elif node.children:
            if node not in chosen:
                choose(node.initial)
            visited.append(chosen[node])
    return visited[1:] if domain else visited


def _common_state(nodes: Sequence[Node]) -> Node:
    """The innermost state that is, or holds, each of these."""
    lineage = (nodes[0], *nodes[0].ancestors())
    return next(up for up in lineage if all(up is node or up.contains(node) for node in nodes))


class _TrackedHistory(dict[str, Sequence[str]]):
    """Records whether it was read. A plan that depends on history cannot be cached."""

    was_read = False

    def get(self, key: str, default: Any = None, /) -> Any:
        self.was_read = True
        return super().get(key, default)


class _Planner:
    def __init__(self, source: Configuration, memory: HistoryValues) -> None:
        self.source = source
        self.chart = source.chart
        self.memory = _TrackedHistory(memory)

    def plan(self, selected: Sequence[Transition]) -> Plan:
        if selected[0].event != ALWAYS:
            # A state that handles an event hides it from its ancestors, in every region.
            hidden = {node for transition in selected for node in transition.source.ancestors()}
            selected = [transition for transition in selected if transition.source not in hidden]
        domains = {transition: self.domain(transition) for transition in selected}
        taken = self.without_conflicts(domains)
        moves = [
            (t, domains[t], *self.kept_by_version_4(t, domains[t])) for t in taken if t.targets
        ]
        leaving = {
            node
            for _, domain, _, staying in moves
            for node in self.exit_set(domain)
            if node not in staying
        }
        exited = sorted(leaving, key=_document_order, reverse=True)
        remembered = {
            history.path: self.to_remember(node, history)
            for node in exited
            for history in node.histories.values()
        }
        self.memory.update(remembered)
        entered = {
            node
            for transition, domain, kept, staying in moves
            for node in entry_set(self.chart, domain, (*transition.targets, *kept), self.memory)
            if node not in staying
        }
        target = self.source.family.of(set(self.source.nodes).difference(exited) | entered)
        actions = tuple(action for transition in taken for action in transition.actions)
        keeping = [transition for transition in taken if transition.compensate is False]
        calls = frozenset(name for t in keeping for name in self.calls_left(t, domains[t], target))
        return _plan(target, exited, remembered, actions, entered, calls)

    def calls_left(
        self, transition: Transition, domain: Node | None, target: Configuration
    ) -> list[str]:
        """The invocations that a transition ends. Its own failure ends one, even with no target."""
        left = self.exit_set(None if target.done else domain) if transition.targets else ()
        return [
            call.name
            for node in self.source.nodes
            for call in node.invocations
            if node in left or call.error_event == transition.event
        ]

    def domain(self, transition: Transition) -> Node | None:
        """The state inside which the transition happens; None if it leaves the root too."""
        source = transition.source
        targets = effective_targets(self.chart, transition.targets, self.memory)
        if not transition.reenter and all(t is source or source.contains(t) for t in targets):
            return source
        for node in source.ancestors():
            if all(map(node.contains, targets)):
                return node
        return None if transition.reenter else self.chart.root

    def exit_set(self, domain: Node | None) -> tuple[Node, ...]:
        return self.source.inside(domain) if domain else self.source.nodes

    def kept_by_version_4(
        self, transition: Transition, domain: Node | None
    ) -> tuple[list[Node], set[Node]]:
        """The active states of untargeted regions, and all those that are not re-entered."""
        if not transition.is_version_4:
            return [], set()
        source = transition.source
        targets = effective_targets(self.chart, transition.targets, self.memory)
        active = set(self.exit_set(domain))
        beside = [node for node in active if all(map(node.can_coexist, targets))]
        staying = active.intersection(entry_set(self.chart, domain, targets + beside, {}))
        for target in transition.targets if transition.reenter else ():
            # XState 4 restarts a target that holds the source, or a source that comes first.
            top = target if target.contains(source) else source
            if top.order <= target.order:
                staying -= {top, *self.source.inside(top)}
        return beside, staying

    def without_conflicts(self, domains: dict[Transition, Node | None]) -> list[Transition]:
        """When two transitions exit the same state, a descendant's wins, or else the earlier."""
        taken: dict[Transition, None] = {}
        # Their domains are disjoint and in document order, so conflicts are always at the end.
        exiting: list[tuple[Transition, Node]] = []
        for transition, inner in domains.items():
            domain = inner or self.chart.root
            if transition.is_version_4:
                domain = _common_state((transition.source, *transition.targets))
            if not transition.targets or not (domain.children or transition.reenter):
                taken[transition] = None
                continue
            keep = len(exiting)
            while keep and exiting[keep - 1][1].last >= domain.order:
                keep -= 1
                if not exiting[keep][0].source.contains(transition.source):
                    break
            else:
                for loser, _ in exiting[keep:]:
                    del taken[loser]
                exiting[keep:] = [(transition, domain)]
                taken[transition] = None
        return list(taken)

    def to_remember(self, parent: Node, history: Node) -> list[str]:
        deep = isinstance(history.definition, History) and history.definition.deep
        inside = self.source.inside(parent)
        return [n.path for n in inside if (not n.children if deep else n.parent is parent)]
