"""What guards, actions and delays are given."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from . import limits
from .codecs import ANY_PAYLOAD
from .errors import ChartError, NeverSettles
from .names import name_problem, plain
from .nodes import Node
from .snapshot import InvocationState, Message, Output, Snapshot, TimerState, is_active

if TYPE_CHECKING:
    from .machine import BaseMachine


@dataclass(frozen=True)
class Refuse:
    """A guard's false answer, with a reason for people."""

    reason: Any

    def __bool__(self) -> bool:
        return False


class PendingWork(NamedTuple):
    """A step's own copy of a snapshot's pending work."""

    timers: dict[str, TimerState]
    invocations: dict[str, InvocationState]


class Step:
    """One event being applied. An event that it raises takes over `event` and `payload`."""

    __slots__ = (
        "_before",
        "_configuration",
        "_context",
        "_entered",
        "_history",
        "_machine",
        "_messages",
        "_now",
        "_outputs",
        "_payload",
        "_raised",
        "_sends",
        "_stored_payload",
        "_work",
        "actor",
        "event",
        "instance",
        "refusal",
    )

    def __init__(
        self,
        machine: BaseMachine,
        snapshot: Snapshot,
        event: str,
        payload: Any,
        stored_payload: Any,
        instance: Any,
        actor: Any,
        now: datetime | None,
    ) -> None:
        self.event = event
        self.instance = instance
        self.actor = actor
        self._machine = machine
        self._before = snapshot
        self._configuration = snapshot.configuration
        self._context = snapshot.context
        self._payload = payload
        self._stored_payload = stored_payload
        self._now = now
        self._history = snapshot.history
        self._entered: Sequence[Node] = ()
        self._sends = 0
        # Most steps need none of these, so each is made on first use.
        self.refusal: Refuse | None = None
        self._work: PendingWork | None = None
        self._raised: deque[tuple[str, Any, Any]] | None = None
        self._outputs: list[Output] | None = None
        self._messages: list[Message] | None = None

    @property
    def payload(self) -> Any:
        return self._payload

    @property
    def context(self) -> Any:
        """This step's own copy: change it in place, or assign a new one."""
        if self._context is self._before.context:
            self._context = self._machine.context_codec.copy(self._context)
        return self._context

    @context.setter
    def context(self, context: Any) -> None:
        self._context = context

    @property
    def now(self) -> datetime:
        """The time of this step, in UTC. It stands still while the step runs."""
        if self._now is None:
            self._now = datetime.now(UTC)
        return self._now

    def matches(self, path: str) -> bool:
        """Whether a state is active. Entry actions see the new states, all else the old."""
        return is_active(self._configuration, path)

    def raise_event(self, name: str, payload: Any = None) -> None:
        """Handle another event before this step ends. If no state handles it, it is dropped."""
        name = self._admit("raised event", name)
        self._enqueue(name, *self._machine.parse(name, payload))

    def emit(self, name: str, payload: Any = None) -> None:
        """Tell the listeners of an output, once this step is committed."""
        output = Output(self._admit("output", name), ANY_PAYLOAD.parse(payload)[0])
        self._outputs = self._outputs or []
        self._outputs.append(output)

    def send_to(
        self, row: Any, event: str, payload: Any = None, *, field: str | None = None
    ) -> None:
        """Send an event to another row, once this step is committed."""
        event = self._admit("message", event)
        message = Message(row, event, ANY_PAYLOAD.parse(payload)[0], field)
        self._messages = self._messages or []
        self._messages.append(message)

    def _enqueue(self, event: str, payload: Any = None, stored: Any = None) -> None:
        self._raised = self._raised or deque()
        self._raised.append((event, payload, stored))

    def _admit(self, what: str, name: str) -> str:
        if problem := name_problem(plain(name)):
            raise ChartError(f'Machine "{self._machine.name}": the name of the {what} {problem}')
        self._sends += 1
        if self._sends > limits.SENDS_PER_EVENT:
            raise NeverSettles(
                f'Machine "{self._machine.name}" passed the limit of {limits.SENDS_PER_EVENT:,} '
                f'raised events, outputs and messages for one event, with the {what} "{name}" in '
                f'state "{self._configuration.value}". Look for a loop in its actions.'
            )
        return str(plain(name))
