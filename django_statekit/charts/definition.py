"""What a chart is written with. These are plain records; `compiler` checks and links them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from enum import Enum
from typing import Any, TypeAlias

from dateutil.relativedelta import relativedelta

from django_statekit.middleware import Call, Middleware
from django_statekit.retry import Retry

from .step import Step

Action: TypeAlias = Callable[[Step], object]
Actions: TypeAlias = Action | Sequence[Action]
Guard: TypeAlias = Callable[[Step], object]
Transitions: TypeAlias = "str | To | Sequence[str | To]"
Delay: TypeAlias = (
    "timedelta | float | At | Every | Callable[[Step], timedelta | float | datetime | None]"
)

DEFAULT_RETRY = Retry()
DEFAULT_TIMEOUT = timedelta(minutes=5)


class System(Enum):
    SYSTEM = "system"

    def __str__(self) -> str:
        return self.value


SYSTEM = System.SYSTEM
"""The actor that trusted code passes. It holds every permission."""


@dataclass(frozen=True)
class To:
    """A transition. Several targets must lie in different regions of a parallel state.

    With `compensate=False`, the calls that it leaves keep their effect.
    """

    target: str | Sequence[str] | None = None
    guard: Guard | None = None
    do: Actions = ()
    reenter: bool | None = None
    description: str = ""
    _: KW_ONLY
    compensate: bool | None = None


class Version4To(To):
    """A transition as XState 4 takes it: states that can stay active are not restarted."""


@dataclass(frozen=True)
class At:
    """A deadline that follows a date or datetime field of the row."""

    field: str
    offset: timedelta | float = 0

    def due(self, value: date | None) -> datetime | None:
        if value is None:
            return None
        # A naive time is local, and Django sets the process's zone to TIME_ZONE.
        if isinstance(value, datetime):
            return value.astimezone(UTC) + self.shift
        # After a date the offset counts on the wall clock, so that days end at midnight.
        return (datetime.combine(value, time.min) + self.shift).astimezone(UTC)

    @property
    def shift(self) -> timedelta:
        return self.offset if isinstance(self.offset, timedelta) else timedelta(seconds=self.offset)


@dataclass(frozen=True)
class Every:
    """A timer that repeats. Tick n is at `since + n * period`, from n = 1.

    `since` names a date or datetime field of the row, and defaults to the state's entry. A
    `relativedelta` counts on the wall clock in `tz`, and a `timedelta` is elapsed time.
    """

    period: timedelta | float | relativedelta
    since: str | None = None
    tz: tzinfo | str | Callable[[Step], tzinfo | str | None] | None = None

    def __hash__(self) -> int:
        return hash((self.period, self.since))  # dateutil's zones have no hash


@dataclass(frozen=True)
class Invoke:
    """Work that runs outside the lock while its state is active, and reports back as an event.

    People see it as `label`, and its successful compensation as `compensated_label`.
    """

    fn: Callable[[Call], Any]
    retry: Retry = DEFAULT_RETRY
    timeout: timedelta | float = DEFAULT_TIMEOUT
    on_done: Transitions = ()
    on_error: Transitions = ()
    compensate: Callable[[Call], Any] | None = None
    middleware: Sequence[Middleware] = ()
    queue: str | None = None
    _: KW_ONLY
    name: str | None = None
    input: Any = None
    label: Any = None
    compensated_label: Any = None
    source: str | None = None  # the `src` that an XState config knows it by


@dataclass(frozen=True)
class Children:
    """An `invoke` that is done when each related row has finished, or is in a state of `until`."""

    relation: str
    until: str | Sequence[str] | None = None
    on_done: Transitions = ()
    on_exit: str | None = None  # the event for the open children, if the state is left first
    field: str | None = None  # the children's StateField, if they have several
    _: KW_ONLY
    name: str | None = None
    source: str | None = None  # the `src` that an XState config knows it by


@dataclass(frozen=True, kw_only=True)
class Event:
    """What an event needs beyond its name.

    `assigned` gives, for a user, the `Q` of the rows to which they may send it.
    """

    payload: Any = None
    permission: str | Callable[[Any, Any], object] | None = None
    label: Any = None
    public: bool = True
    assigned: Callable[[Any], object] | None = None
    meta: Any = None

    @property
    def has_own_rule(self) -> bool:
        """Without one, an outside caller needs the model's change permission."""
        return self.permission is not None or self.assigned is not None


@dataclass(frozen=True, kw_only=True)
class BaseState:
    entry: Actions = ()
    exit: Actions = ()
    label: Any = None
    tags: str | Sequence[str] = ()
    description: str = ""
    meta: Any = None
    output: Any = None  # of a final state or the root: a value, or a function of the step


@dataclass(frozen=True, kw_only=True)
class State(BaseState):
    """A simple state or, with `states`, one in which exactly one child is active."""

    on: Mapping[Any, Transitions] = field(default_factory=dict)
    after: Mapping[Any, Transitions] = field(default_factory=dict)
    always: Transitions = ()
    defer: str | Sequence[str] = ()  # events to keep until a later state can take them
    invoke: Invoke | Children | Sequence[Invoke | Children] = ()
    initial: str | None = None
    states: Mapping[Any, BaseState | History] = field(default_factory=dict)
    on_done: Transitions = ()


@dataclass(frozen=True, kw_only=True)
class Parallel(State):
    """A state in which every child is active at once."""


@dataclass(frozen=True, kw_only=True)
class Final(BaseState):
    """Entering it finishes its parent, whose `on_done` gets its `output` as the payload."""


@dataclass(frozen=True)
class History:
    """A target that stands for wherever its parent was when last left."""

    deep: bool = False
    default: str | Sequence[str] | None = None
