"""Moves that no event causes: fitting a snapshot to today's chart, and forcing a state."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from .configuration import Configuration, entry_plan
from .definition import SYSTEM
from .machine import BaseMachine
from .macrostep import Macrostep
from .nodes import INTERNAL, Node, Transition, owner_of
from .snapshot import JOIN_WAITING, Result, Snapshot, known_path, missing_joins
from .timer_roles import as_fired, match_fired

ADOPTED = f"{INTERNAL}adopt"
SETTLED = f"{INTERNAL}settle"
FORCED = f"{INTERNAL}force"


def has_its_timers(snapshot: Snapshot) -> bool:
    """Whether the snapshot has the timers of its states and no others, as the chart has them."""
    configuration = snapshot.configuration
    if snapshot.timers.keys() != configuration.timer_names:
        return False
    for name, timer_state in snapshot.timers.items():
        if timer_state.fired and timer_state.role != configuration.chart.timers[name].role:
            return False
    return True


def fit_snapshot(
    machine: BaseMachine,
    snapshot: Snapshot,
    entered: Mapping[str, datetime],
    instance: Any,
    now: datetime,
    *,
    drop: Collection[str] = (),
    start: Collection[str] = (),
) -> Result:
    """Give the active states the timers and joins that the chart has for them, running no action.

    A new timer counts from its state's time in `entered`, or from now. A timer that the chart
    lacks may be newer code's, so it stays unless it is in `drop`. Only the invocations in `start`
    are started: nobody else knows whether a row that was put in a state has had its work done.
    """
    configuration = snapshot.configuration
    step = Macrostep(machine, snapshot, ADOPTED, None, None, instance, SYSTEM, now)
    work = (*snapshot.timers, *snapshot.invocations)
    obsolete = {name for name in work if owner_of(name) not in configuration.paths}
    for name in sorted(snapshot.ticks.keys() & drop):
        step.end_ticks(name)
    step.forget(obsolete.union(drop))
    for node in () if configuration.done else configuration.nodes:
        if node.timers:
            _fit_timers(step, node, entered.get(node.path))
        step.start_invocations(i for i in node.invocations if i.name in start)
    for join in missing_joins(snapshot):
        step.set_join(join, JOIN_WAITING)
    return step.result()


def _fit_timers(step: Macrostep, node: Node, entered: datetime | None) -> None:
    stored = dict(step.timers)
    fired = {
        name: (timer.name, as_fired(timer, name, stored[name], step.instance))
        for name, timer in match_fired(node, stored, entered).items()
    }
    step.forget({name for name, (new_name, _) in fired.items() if new_name != name})
    for name, timer_state in fired.values():
        if step.timers.get(name) != timer_state:
            step.set_timer(name, timer_state)
    step.start_timers([timer for timer in node.timers if timer.name not in step.timers], entered)


class _Settling(Macrostep):
    has_moved = False

    def take(self, selected: tuple[Transition, ...]) -> None:
        self.has_moved = True
        super().take(selected)

    def raise_done_events(self, entered: Iterable[Node]) -> None:
        for _node, events in entry_plan(self._configuration, entered).entering:
            for event in events:
                self._enqueue(event)


def settle(
    machine: BaseMachine, snapshot: Snapshot, entered: Iterable[Node], instance: Any, now: datetime
) -> Result | None:
    """Take the `always` and `on_done` transitions of adopted states. None if none is enabled."""
    if snapshot.done:
        return None
    step = _Settling(machine, snapshot, SETTLED, None, None, instance, SYSTEM, now)
    step.raise_done_events(entered)
    step.settle()
    return step.result() if step.has_moved else None


def forced_move(source: Configuration, targets: list[Node]) -> tuple[Configuration, set[Node]]:
    """Where forcing leads, and the states there that are not entered anew."""
    kept = [leaf for leaf in source.leaf_nodes if all(map(leaf.can_coexist, targets))]
    target = source.family.complete([*targets, *kept])
    restarted = {node for top in targets for node in (top, *target.inside(top))}
    # A finished machine has no timers or invocations left, so all its states start again.
    staying = set() if source.done else set(source.nodes).intersection(target.nodes) - restarted
    return target, staying


def force(
    machine: BaseMachine,
    snapshot: Snapshot,
    value: str,
    *,
    settle: bool,
    instance: Any = None,
    actor: Any = None,
    now: datetime | None = None,
) -> Result:
    """Start a new visit to the states in `value`, with their timers and invocations.

    No guard, exit action or entry action runs, and other regions stay as they are. With `settle`,
    `always` and `on_done` transitions then follow as usual.
    """
    paths = [known_path(machine.chart, path) for path in value.split("|")]
    targets = machine.configurations.named("|".join(paths))
    if targets is None:
        raise ValueError(f'In machine "{machine.name}", "{value}" cannot all be active at once.')
    target, staying = forced_move(snapshot.configuration, targets)
    plan = entry_plan(target, set(target.nodes) - staying)
    staying_paths = {node.path for node in staying}
    owners = frozenset(map(owner_of, (*snapshot.timers, *snapshot.invocations)))
    step = Macrostep(machine, snapshot, FORCED, None, None, instance, actor, now)
    step.follow(replace(plan, exited=owners - staying_paths), entry_actions=False)
    if settle and not target.done:
        step.settle()
    return step.result()
