"""Middleware that acts when a job is made: its queue and its unique key."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .call import Call, Proceed


class _AtEnqueue:
    def __call__(self, call: Call, proceed: Proceed) -> Any:
        return proceed(call)


@dataclass(frozen=True)
class Route(_AtEnqueue):
    """Choose the Celery queue: a name, or a function of the call that returns one or None."""

    queue: str | Callable[[Call], str | None]

    def __post_init__(self) -> None:
        if not (callable(self.queue) or (isinstance(self.queue, str) and self.queue)):
            raise TypeError(f"Route({self.queue!r}) needs a queue name or a function of the call.")


@dataclass(frozen=True)
class Unique(_AtEnqueue):
    """Refuse a second live job with the same key. A key of None exempts the call."""

    key: Callable[[Call], object]

    def __post_init__(self) -> None:
        if not callable(self.key):
            raise TypeError(f"Unique({self.key!r}) needs a function that returns a call's key.")


@dataclass(frozen=True)
class Placement:
    queue: str | None = None
    unique_key: str | None = None
