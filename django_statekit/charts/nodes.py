"""A compiled chart: a tree of nodes, built once and shared by every row."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

from django_statekit.middleware import Call, Middleware
from django_statekit.retry import Retry

from .codecs import ContextCodec
from .definition import Action, At, BaseState, Children, Delay, Every, Guard, History, Invoke

Kind = Literal["atomic", "compound", "parallel", "final", "history"]

# Events that the library makes start with this, and can never be sent.
INTERNAL = "statekit."


def work_name(path: str, name: str) -> str:
    """The stable name of a timer or invocation. No state's name holds the separator."""
    return f"{path}|{name}"


def owner_of(work: str) -> str:
    """The path of the state that a timer or invocation belongs to."""
    return work.partition("|")[0]


def internal_event(kind: str, path: str, name: str = "") -> str:
    return INTERNAL + ".".join(part for part in (kind, path, name) if part)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    key: str
    path: str
    parent: Node | None
    kind: Kind
    order: int
    definition: BaseState | History
    label: Any
    last: int = 0  # the order of the last descendant
    children: dict[str, Node] = field(default_factory=dict)  # without history states
    histories: dict[str, Node] = field(default_factory=dict)
    finals: tuple[Node, ...] = ()
    initial: tuple[Node, ...] = ()  # for a history state, its default
    entry: tuple[Action, ...] = ()
    exit: tuple[Action, ...] = ()
    tags: frozenset[str] = frozenset()
    output: Any = None  # in stored form, unless it is a function
    on: dict[str, tuple[Transition, ...]] = field(default_factory=dict)  # internal events too
    wildcards: tuple[str, ...] = ()  # keys of `on`, longest first
    always: tuple[Transition, ...] = ()
    deferred: tuple[str, ...] = ()  # names and wildcards
    timers: tuple[Timer, ...] = ()
    invocations: tuple[Invocation, ...] = ()
    joins: tuple[Join, ...] = ()

    def __repr__(self) -> str:
        return f'state "{self.path}"' if self.parent else "the root state"

    @property
    def done_event(self) -> str:
        return internal_event("done", self.path)

    def contains(self, other: Node) -> bool:
        """Whether `other` is a proper descendant."""
        return self.order < other.order <= self.last

    def ancestors(self) -> Iterator[Node]:
        """Proper ancestors, nearest first."""
        node = self.parent
        while node:
            yield node
            node = node.parent

    def can_coexist(self, other: Node) -> bool:
        """Whether the two lie in different regions of one parallel state."""
        if self is other or self.contains(other) or other.contains(self):
            return False
        return next(up for up in self.ancestors() if up.contains(other)).kind == "parallel"

    def transitions(self) -> Iterator[Transition]:
        for branches in (*self.on.values(), self.always):
            yield from branches

    def defers(self, event: str) -> bool:
        if not event or event.startswith(INTERNAL):
            return False
        return any(names_event(descriptor, event) for descriptor in self.deferred)

    def candidates(self, event: str) -> tuple[Transition, ...]:
        """This state's transitions for an event, in the order in which they are tried."""
        found = self.on.get(event, ())
        for wildcard in self.wildcards:
            if wildcard != event and wildcard_matches(wildcard, event):
                found += self.on[wildcard]
        return found


def is_wildcard(descriptor: str) -> bool:
    return descriptor == "*" or descriptor.endswith(".*")


def wildcard_matches(wildcard: str, event: str) -> bool:
    return f"{event}.".startswith(wildcard[:-1])


def names_event(descriptor: str, event: str) -> bool:
    return wildcard_matches(descriptor, event) if is_wildcard(descriptor) else descriptor == event


@dataclass(eq=False, slots=True)
class Transition:
    source: Node
    event: str  # empty for `always`
    targets: tuple[Node, ...]
    guard: Guard | None
    actions: tuple[Action, ...]
    reenter: bool
    description: str
    explicit_reenter: bool = False  # written with `reenter=True`, not given it by default
    is_version_4: bool = False  # see `Version4To`
    compensate: bool | None = None  # None if the chart does not say


@dataclass(eq=False, slots=True)
class Timer:
    name: str
    node: Node
    event: str
    delay: Delay
    label: str
    role: str = ""  # see `timer_roles`

    @property
    def field(self) -> str | None:
        """The row's field that it follows."""
        if isinstance(self.delay, Every):
            return self.delay.since
        return self.delay.field if isinstance(self.delay, At) else None


@dataclass(eq=False, slots=True)
class Invocation:
    name: str
    node: Node
    done_event: str
    error_event: str
    definition: Invoke
    timeout: timedelta
    middleware: tuple[Middleware, ...]  # the machine's, then its own
    label: str


@dataclass(eq=False, slots=True)
class Join:
    """A `Children`. A snapshot keeps it among its invocations."""

    name: str
    node: Node
    done_event: str
    definition: Children
    until: tuple[str, ...]
    on_exit: str | None
    label: str


@dataclass(eq=False, slots=True)
class Listener:
    output: str  # a name or a wildcard
    name: str
    fn: Callable[[Call], Any]
    retry: Retry
    timeout: timedelta
    queue: str | None
    middleware: tuple[Middleware, ...]


@dataclass(frozen=True, slots=True)
class Finding:
    """Something in a chart that runs, but probably not as meant."""

    code: str
    message: str
    state: str  # its path

    def __str__(self) -> str:
        return self.message


@dataclass(eq=False, slots=True)
class Chart:
    name: str
    root: Node
    nodes: dict[str, Node]  # by path, in document order; the root's path is empty
    timers: dict[str, Timer]
    invocations: dict[str, Invocation]
    context_codec: ContextCodec
    tolerated: list[Finding]  # faults that an imported chart can run with
    joins: dict[str, Join] = field(default_factory=dict)
