"""What the endpoints answer. The OpenAPI schema is made from these types."""

from collections.abc import Iterator
from typing import Any, Literal, NotRequired

from django.db.models import Model
from rest_framework.fields import ReadOnlyField
from typing_extensions import TypedDict

from django_statekit.charts.errors import Stranded
from django_statekit.charts.nodes import Kind, owner_of
from django_statekit.facade import access, machine_of
from django_statekit.machine import Machine
from django_statekit.models import Handle
from django_statekit.presentation import (
    HistoryEntry,
    StateSummary,
    as_json,
    payload_schema,
    show_state,
)

Trigger = Literal["event", "timer", "result", "error", "done", "always"]


class MachineSummary(StateSummary):
    events: list[str]


class Deadline(TypedDict):
    state: str
    name: str
    due_at: str


class RowState(MachineSummary):
    done: bool
    deadlines: list[Deadline]


class Sent(RowState):
    entry: HistoryEntry
    replayed: bool


class HistoryPage(TypedDict):
    results: list[HistoryEntry]
    next: str | None
    pruned: int


class ErrorBody(TypedDict):
    code: str
    detail: str
    errors: NotRequired[dict[str, list[str]]]


class RefusedRow(ErrorBody):
    id: str


class BulkOutcome(TypedDict):
    applied: int
    deferred: NotRequired[int]
    refused: dict[str, RefusedRow]
    failed: list[str]


class ChartState(TypedDict):
    path: str
    label: str
    kind: Kind
    initial: list[str]


class ChartEvent(TypedDict):
    name: str
    label: str
    payload: dict[str, Any]


class ChartTransition(TypedDict):
    source: str
    targets: list[str]
    trigger: Trigger
    event: str | None
    guarded: bool


class ChartBody(TypedDict):
    name: str
    initial: str
    states: list[ChartState]
    events: list[ChartEvent]
    transitions: list[ChartTransition]


def summary(handle: Handle, user: Any) -> MachineSummary:
    return {**show_state(handle), "events": handle.available_events(actor=user, external=True)}


class MachineField(ReadOnlyField):
    """The state, label, version and events open to the request's user, from the row as loaded."""

    def __init__(self, field: str | None = None, **kwargs: Any) -> None:
        self.state_field = field
        super().__init__(**{"source": "*", **kwargs})

    def to_representation(self, value: Model) -> MachineSummary:
        handle = Handle(machine_of(value._meta.model, self.state_field), value)
        return summary(handle, getattr(self.context.get("request"), "user", None))


def row_state(handle: Handle, user: Any) -> RowState:
    try:
        snapshot = handle.snapshot
    except Stranded:
        return {**summary(handle, user), "done": False, "deadlines": []}
    timers = handle.machine.chart.timers
    deadlines: list[Deadline] = [
        {"state": owner_of(name), "name": timers[name].label, "due_at": as_json(due)}
        for due, name in snapshot.pending_timers()
        if name in timers
    ]
    return {**summary(handle, user), "done": snapshot.done, "deadlines": deadlines}


class _Id(str):
    """A key that is data. Camel-case renderers rewrite only keys that contain an underscore."""

    def __contains__(self, part: object) -> bool:
        return part != "_" and super().__contains__(part)  # type: ignore[operator]


def bulk_outcome(
    applied: int, deferred: int, refused: dict[str, ErrorBody], failed: list[str]
) -> BulkOutcome:
    by_id: dict[str, RefusedRow] = {
        _Id(given) if "_" in given else given: {**body, "id": given}
        for given, body in refused.items()
    }
    outcome: BulkOutcome = {"applied": applied, "refused": by_id, "failed": failed}
    if deferred:
        outcome["deferred"] = deferred
    return outcome


def event(machine: Machine, name: str) -> ChartEvent:
    label = str(machine.events[name].label)
    return {"name": name, "label": label, "payload": payload_schema(machine, name)}


def chart(machine: Machine) -> ChartBody:
    """Not `to_xstate`, whose export includes the context and private events."""
    return {
        "name": machine.name,
        "initial": machine.configurations.initial.value,
        "states": [
            {
                "path": node.path,
                "label": str(node.label),
                "kind": node.kind,
                "initial": [first.path for first in node.initial],
            }
            for node in machine.chart.nodes.values()
            if node.parent
        ],
        "events": [event(machine, name) for name in access.public_events(machine)],
        "transitions": list(_transitions(machine)),
    }


def _transitions(machine: Machine) -> Iterator[ChartTransition]:
    nodes, public = machine.chart.nodes.values(), access.public_events(machine)
    triggers: dict[str, Trigger] = {node.done_event: "done" for node in nodes}
    for timer in machine.chart.timers.values():
        triggers[timer.event] = "timer"
    for call in machine.chart.invocations.values():
        triggers |= {call.done_event: "result", call.error_event: "error"}
    for join in machine.chart.joins.values():
        triggers[join.done_event] = "result"
    for node in nodes:
        found: list[tuple[Trigger, str | None, Any]] = [("always", None, node.always)]
        found += [("event", name, node.candidates(name)) for name in public]
        found += [(triggers[name], None, node.on[name]) for name in node.on if name in triggers]
        for trigger, name, branches in found:
            for branch in branches:
                yield {
                    "source": node.path,
                    "targets": [target.path for target in branch.targets],
                    "trigger": trigger,
                    "event": name,
                    "guarded": branch.guard is not None,
                }
