"""What an invoked function and its middleware are given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic

from typing_extensions import TypeVar

from django_statekit.retry import Retry

from .circuits import CircuitStore
from .outcomes import Outcome

RowT = TypeVar("RowT", covariant=True, default=Any)
ContextT = TypeVar("ContextT", covariant=True, default=Any)
PayloadT = TypeVar("PayloadT", covariant=True, default=Any)


@dataclass
class Notes:
    """What the layers of one attempt tell its runner. Copies of a call share them."""

    permanent: Exception | None = None  # the error that a `FailOn` named
    calls: int = 0  # of the function itself, which a middleware may call never or several times
    errors: list[Exception] = field(default_factory=list)  # that those calls raised
    cut_off: bool = False
    observers: list[Callable[[Outcome], None]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Call(Generic[RowT, ContextT, PayloadT]):
    """One attempt at an invocation. Middleware passes on changes with `dataclasses.replace`."""

    machine: str
    name: str
    event: str = ""  # the output that a listener hears, or the event that started an invocation
    instance: RowT = field(repr=False)
    context: ContextT = field(repr=False)
    payload: PayloadT = field(repr=False)
    input: Any = field(default=None, repr=False)
    entry: Any = field(default=None, repr=False)  # the step that an `on_transition` listener hears
    attempt: int
    key: str
    deadline: datetime
    result: Any = field(default=None, repr=False)
    compensating: bool = False
    retry: Retry = field(repr=False)
    started_at: datetime
    clock: Callable[[], datetime] = field(repr=False)
    is_cancelled: Callable[[], bool] = field(repr=False)
    circuits: CircuitStore = field(repr=False)
    _trace: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    _notes: Notes = field(default_factory=Notes, repr=False, compare=False)

    def cancelled(self) -> bool:
        """Whether the state that started this call has been left."""
        return self.is_cancelled()


Proceed = Callable[[Call], Any]
Middleware = Callable[[Call, Proceed], Any]
