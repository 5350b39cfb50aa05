"""Recognising a timer that has fired after its duration, and so its name, has changed.

A timer's role says what it does, such as "delay remind 2/3" for the second of three reminders.
A snapshot keeps the role of each timer that has fired.
"""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, timedelta

from .definition import At, Every
from .names import function_name
from .nodes import Node, Timer, owner_of
from .snapshot import TimerState

_KINDS: dict[type, str] = {At: "at", Every: "every"}


def assign_roles(node: Node) -> None:
    alike: dict[str, list[Timer]] = defaultdict(list)
    for timer in sorted(node.timers, key=_duration):
        words = [_KINDS.get(type(timer.delay), "delay")]
        for transition in node.on.get(timer.event, ()):
            words += [f"#{target.path}" for target in transition.targets]
            words += map(function_name, transition.actions)
        alike[" ".join(filter(None, words))].append(timer)
    for task, timers in alike.items():
        for number, timer in enumerate(timers, 1):
            timer.role = f"{task} {number}/{len(timers)}"


def match_fired(
    node: Node, stored: Mapping[str, TimerState], entered: datetime | None
) -> dict[str, Timer]:
    """For each fired timer of a state, by its stored name, the chart's timer that it is now."""
    fired = {name: t for name, t in stored.items() if t.fired and owner_of(name) == node.path}
    by_role = {timer.role: timer for timer in node.timers}
    found = {name: by_role[t.role] for name, t in fired.items() if t.role in by_role}
    for timer in node.timers:
        if timer.name in fired and timer not in found.values():
            found.setdefault(timer.name, timer)
    # Left over: those of 0.1.0, which have no role, and those that have gained or lost a twin.
    for name in sorted(fired.keys() - found.keys()):
        due, _, role = fired[name][:3]
        waited = due - entered if due and entered else timedelta(0)
        distances = {
            timer: abs(_duration(timer) - waited)
            for timer in node.timers
            if timer.name not in stored and timer not in found.values()
            if (_task(timer.role) == _task(role) if role else _is_fixed_like(timer, name))
        }
        if distances:
            found[name] = min(distances, key=distances.__getitem__)
    return found


def _duration(timer: Timer) -> timedelta:
    if isinstance(timer.delay, At):
        return timer.delay.shift
    return timer.delay if isinstance(timer.delay, timedelta) else timedelta(0)


def _task(role: str) -> str:
    return role.rpartition(" ")[0]


def _is_fixed_like(timer: Timer, name: str) -> bool:
    """Whether the two can differ only in a duration that is written in the chart."""
    label = name.partition("|after ")[2]
    if isinstance(timer.delay, At):
        return label.replace("-", "+").partition("+")[0] == timer.delay.field
    return isinstance(timer.delay, timedelta) and label[:1].isdigit()


def as_fired(timer: Timer, name: str, stored: TimerState, instance: object) -> TimerState:
    """The state of `timer`, which fired under `name`."""
    due = stored.due
    # A new offset is not a new deadline, which would make the timer fire again.
    if name != timer.name and isinstance(timer.delay, At) and _is_fixed_like(timer, name):
        due = timer.delay.due(getattr(instance, timer.delay.field, None))
    return stored._replace(due=due, role=timer.role)
