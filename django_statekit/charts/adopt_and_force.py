"""Moves that no event causes: fitting a snapshot to today's chart, and forcing a state."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from .configuration import entry_plan
from .definition import SYSTEM
from .machine import BaseMachine
from .macrostep import Macrostep
from .nodes import INTERNAL, owner_of
from .snapshot import JOIN_WAITING, Result, Snapshot, known_path, missing_joins

ADOPTED = f"{INTERNAL}adopt"
FORCED = f"{INTERNAL}force"

# During a deploy, a timer that this process does not know may be new rather than removed.
UNKNOWN_TIMER_GRACE = timedelta(hours=1)


def catch_up(
    machine: BaseMachine,
    snapshot: Snapshot,
    entered: Mapping[str, datetime],
    instance: Any,
    now: datetime,
) -> Result:
    """Give the active states the timers and joins that the chart has for them, running no action.

    A new timer counts from its state's time in `entered`, or from now. Invocations are never
    started here: nobody knows whether a row that was put in a state has had its work done.
    """
    configuration = snapshot.configuration
    step = Macrostep(machine, snapshot, ADOPTED, None, None, instance, SYSTEM, now)
    work = (*snapshot.timers, *snapshot.invocations)
    obsolete = {name for name in work if owner_of(name) not in configuration.paths}
    for name, timer_state in snapshot.timers.items():
        due = timer_state.pending
        # An unknown timer that has fired stays, or the code that knows it would start it again.
        if name not in machine.chart.timers and due and now >= due + UNKNOWN_TIMER_GRACE:
            obsolete.add(name)
    step.forget(obsolete)
    for timer in () if configuration.done else configuration.timers:
        if timer.name not in snapshot.timers:
            step.start_timers([timer], entered.get(timer.node.path))
    for join in missing_joins(snapshot):
        step.set_join(join, JOIN_WAITING)
    return step.result()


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
    configurations = machine.configurations
    paths = [known_path(machine.chart, path) for path in value.split("|")]
    targets = configurations.named("|".join(paths))
    if targets is None:
        raise ValueError(f'In machine "{machine.name}", "{value}" cannot all be active at once.')
    source = snapshot.configuration
    kept = [leaf for leaf in source.leaf_nodes if all(map(leaf.can_coexist, targets))]
    target = configurations.complete([*targets, *kept])
    restarted = {node for top in targets for node in (top, *target.inside(top))}
    # A finished machine has no timers or invocations left, so all its states start again.
    staying = set() if source.done else set(source.nodes).intersection(target.nodes) - restarted
    plan = entry_plan(target, set(target.nodes) - staying)
    staying_paths = {node.path for node in staying}
    owners = frozenset(map(owner_of, (*snapshot.timers, *snapshot.invocations)))
    step = Macrostep(machine, snapshot, FORCED, None, None, instance, actor, now)
    step.follow(replace(plan, exited=owners - staying_paths), entry_actions=False)
    if settle and not target.done:
        step.settle()
    return step.result()
