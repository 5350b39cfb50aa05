"""What guards, actions and delays are given."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from .errors import ChartError
from .names import name_problem, plain
from .shapes import ANY_PAYLOAD
from .snapshot import Message, Output, Snapshot, is_active

if TYPE_CHECKING:
    from .machine import Machine


@dataclass(frozen=True)
class Refuse:
    """A guard's false answer, with a reason for people."""

    reason: Any

    def __bool__(self) -> bool:
        return False


class Step:
    """One event being applied. An event that it raises takes over `event` and `payload`."""

    # Most steps never set these, and class defaults cost nothing per event.
    _copied = False
    _raised: tuple[tuple[str, Any, Any], ...] = ()
    _outputs: tuple[Output, ...] = ()
    _messages: tuple[Message, ...] = ()

    def __init__(
        self,
        machine: Machine,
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

    @property
    def payload(self) -> Any:
        return self._payload

    @property
    def context(self) -> Any:
        """This step's own copy: change it in place, or assign a new one."""
        if not self._copied:
            self._context = self._machine.context_shape.copy(self._context)
            self._copied = True
        return self._context

    @context.setter
    def context(self, context: Any) -> None:
        self._context = context
        self._copied = True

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
        name = self._name("raised event", name)
        self._raised += ((name, *self._machine.parse(name, payload)),)

    def emit(self, name: str, payload: Any = None) -> None:
        """Tell the listeners of an output, once this step is committed."""
        self._outputs += (Output(self._name("output", name), ANY_PAYLOAD.parse(payload)[0]),)

    def send_to(
        self, row: Any, event: str, payload: Any = None, *, field: str | None = None
    ) -> None:
        """Send an event to another row, once this step is committed."""
        event = self._name("message", event)
        self._messages += (Message(row, event, ANY_PAYLOAD.parse(payload)[0], field),)

    def _name(self, what: str, name: str) -> str:
        if problem := name_problem(plain(name)):
            raise ChartError(f'Machine "{self._machine.name}": the name of the {what} {problem}')
        return str(plain(name))
