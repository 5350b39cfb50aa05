"""What guards, actions and delays are given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic

from typing_extensions import TypeVar

RowT = TypeVar("RowT", covariant=True, default=Any)
ContextT = TypeVar("ContextT", default=Any)
PayloadT = TypeVar("PayloadT", covariant=True, default=Any)


@dataclass(frozen=True)
class Refuse:
    """A guard's false answer, with a reason for people, and perhaps messages by payload field."""

    reason: Any
    errors: Mapping[str, str | Sequence[str]] | None = field(default=None, hash=False)

    def __bool__(self) -> bool:
        return False


class Step(ABC, Generic[RowT, ContextT, PayloadT]):
    """One event being applied. While a raised event is handled, `event` and `payload` are its."""

    __slots__ = ()

    event: str
    instance: RowT
    actor: Any

    @property
    @abstractmethod
    def context(self) -> ContextT:
        """This step's own copy: change it in place, or assign a new one."""

    @context.setter
    @abstractmethod
    def context(self, context: ContextT) -> None: ...

    @property
    @abstractmethod
    def payload(self) -> PayloadT: ...

    @property
    @abstractmethod
    def now(self) -> datetime:
        """The time of this step, in UTC. It stands still while the step runs."""

    @abstractmethod
    def matches(self, path: str) -> bool:
        """Whether a state is active. Entry actions see the new states, all else the old."""

    @abstractmethod
    def raise_event(self, name: str, payload: Any = None) -> None:
        """Handle another event before this step ends. If no state handles it, it is dropped."""

    @abstractmethod
    def emit(self, name: str, payload: Any = None) -> None:
        """Tell the listeners of an output, once this step is committed."""

    @abstractmethod
    def send_to(
        self, row: Any, event: str, payload: Any = None, *, field: str | None = None
    ) -> None:
        """Send an event to another row, once this step is committed."""
