"""Where a machine is, and what one step asks its driver to do."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from .configuration import Configuration, HistoryValues
from .context_keys import Record
from .errors import EventRefused, suggestion
from .names import plain
from .nodes import Chart, Join, Node
from .values import decode


class TimerState(NamedTuple):
    """A timer in this visit to its state. `due` is None while it is switched off."""

    due: datetime | None
    fired: bool = False
    role: str = ""  # once it has fired; see `timer_roles`

    @property
    def pending(self) -> datetime | None:
        return None if self.fired else self.due


class TickState(NamedTuple):
    """How far an `Every` has got. With `since`, this outlasts the visit to its state."""

    entered: datetime | None  # where ticks count from; None if they count from a field
    after: datetime  # the ticks up to this moment are used up
    series: str | None = None  # see `series_name`; None until it has been worked out
    number: int = 0  # of the next tick in that series


class InvocationState(NamedTuple):
    """What an invocation was started with. `payload` and `input` are in their stored form."""

    event: str
    payload: Any
    input: Any
    key: str = ""  # an executor's `call.key`; a row's is its job's id


# The `input` of a join. One that is done stays until its state is left, so that it fires once.
JOIN_WAITING, JOIN_DONE = "waiting", "done"


def missing_joins(snapshot: Snapshot) -> list[Join]:
    """The joins that the chart has for the active states, and the snapshot lacks."""
    configuration = snapshot.configuration
    if not configuration.chart.joins or configuration.done:
        return []
    joins = (join for node in configuration.nodes for join in node.joins)
    return [join for join in joins if join.name not in snapshot.invocations]


class DeferredEvent(NamedTuple):
    """`payload` is in its stored form. `actor` is an `Actor` once it has been stored."""

    event: str
    payload: Any
    actor: Any
    reason: str
    created_at: datetime
    is_raised: bool = False  # by the chart itself, in a step that `actor` caused


class Output(NamedTuple):
    name: str
    payload: Any


class Message(NamedTuple):
    row: Any
    event: str
    payload: Any
    field: str | None


class Unknown(NamedTuple):
    """What was stored, perhaps by newer code, that a snapshot only carries to its next dump."""

    keys: Mapping[str, Any]  # of the stored snapshot itself
    records: Sequence[Record]  # of its context


class Snapshot:
    """Steps never change a snapshot, and neither should you.

    Two are equal if their states, context and history memory are, whatever their timers' times.
    """

    __slots__ = (
        "configuration",
        "context",
        "deferred",
        "history",
        "invocations",
        "ticks",
        "timers",
        "unknown",
    )

    def __init__(
        self,
        configuration: Configuration,
        context: Any,
        history: HistoryValues,
        timers: Mapping[str, TimerState],
        invocations: Mapping[str, InvocationState],
        unknown: Unknown | None,
        ticks: Mapping[str, TickState],
        deferred: tuple[DeferredEvent, ...],
    ) -> None:
        self.configuration = configuration
        self.context = context
        self.history = history
        self.timers = timers
        self.invocations = invocations
        self.unknown = unknown
        self.ticks = ticks
        self.deferred = deferred  # oldest first

    def replace(self, **changes: Any) -> Snapshot:
        return Snapshot(**{name: getattr(self, name) for name in self.__slots__} | changes)

    @property
    def value(self) -> str:
        return self.configuration.value

    @property
    def leaves(self) -> list[str]:
        return self.configuration.leaves.copy()

    @property
    def done(self) -> bool:
        return self.configuration.done

    @property
    def output(self) -> Any:
        """Once the machine has finished: the root's `output`, or else its final state's."""
        root = self.configuration.chart.root
        ends = (root, *(node for node in root.finals if node.path in self.configuration.paths))
        given = (node.output for node in ends if self.done and node.output is not None)
        return decode(next(given, None))

    @property
    def tags(self) -> frozenset[str]:
        return frozenset(tag for node in self.configuration.nodes for tag in node.tags)

    def matches(self, path: str) -> bool:
        return is_active(self.configuration, path)

    def without_deferred(self, index: int) -> Snapshot:
        return self.replace(deferred=self.deferred[:index] + self.deferred[index + 1 :])

    def has_free_events(self) -> bool:
        """Whether a change to the chart has left an event stored that nothing holds back."""
        found = (self.configuration.choices_for(each.event) for each in self.deferred)
        return any(choices.unguarded or not choices.is_deferred for choices in found)

    def next_to_release(self, start: int = 0) -> int | None:
        """The index of the oldest deferred event that is free, or that a transition may take."""
        for index in range(start, len(self.deferred)):
            choices = self.configuration.choices_for(self.deferred[index].event)
            if choices or not choices.is_deferred:
                return index
        return None

    def pending_timers(self) -> list[tuple[datetime, str]]:
        """The due time and name of each timer that has yet to fire, soonest first."""
        pending = [
            (due, name) for name, timer_state in self.timers.items() if (due := timer_state.pending)
        ]
        return sorted(pending)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Snapshot):
            return NotImplemented
        return (self.value, self.context, self.history) == (
            other.value,
            other.context,
            other.history,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Snapshot:
        # The chart is shared, not copied.
        parts = (self.context, self.history, self.timers, self.invocations, self.unknown)
        return Snapshot(self.configuration, *deepcopy((*parts, self.ticks), memo), self.deferred)

    def __repr__(self) -> str:
        return f"<Snapshot {self.value}>"


def is_active(configuration: Configuration, path: str) -> bool:
    return (
        path in configuration.paths or known_path(configuration.chart, path) in configuration.paths
    )


def known_path(chart: Chart, path: str) -> str:
    """A state's path from the root. A misspelt one raises, so it is not taken for inactive."""
    name = str(plain(path)).removeprefix("#")
    if name not in chart.nodes or chart.nodes[name].kind == "history":
        raise ValueError(
            f'Machine "{chart.name}" has no state "{name}".{suggestion(name, chart.nodes)}'
        )
    return name


@dataclass(slots=True)
class Result:
    """The new snapshot, and the work to stop and then start. Timers and invocations go by name."""

    snapshot: Snapshot
    stopped: Sequence[str] = ()
    timers: Sequence[tuple[str, datetime]] = ()
    invocations: Sequence[tuple[str, InvocationState]] = ()
    outputs: Sequence[Output] = ()
    messages: Sequence[Message] = ()
    entered: Sequence[Node] = ()
    handled: bool = True
    kept: Collection[str] = ()  # the invocations whose effect is not to be compensated
    deferred: bool = False  # the event was stored, and nothing else happened
    refusal: EventRefused | None = None  # why a deferred event was dropped
