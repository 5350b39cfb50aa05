"""Middleware that acts when a job is made, by a method `on_enqueue(call, job)`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from .call import Call, Proceed


@dataclass(slots=True)
class Placement:
    """Where and when a new job is to run. Each `on_enqueue` may change it, the outermost first."""

    queue: str | None = None
    unique_key: str | None = None
    delay: timedelta | float = 0
    limits: dict[str, str] = field(default_factory=dict)  # the job's key under each `Limit`


class EnqueueMiddleware:
    """A base for middleware that leaves the attempts alone."""

    def on_enqueue(self, call: Call, job: Placement) -> None:
        """Runs in the step, under the row's lock. Raising undoes the step."""

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        return proceed(call)


@dataclass(frozen=True)
class Route(EnqueueMiddleware):
    """Choose the Celery queue: a name, or a function of the call that returns one or None."""

    queue: str | Callable[[Call], str | None]

    def __post_init__(self) -> None:
        if not (callable(self.queue) or (isinstance(self.queue, str) and self.queue)):
            raise TypeError(f"Route({self.queue!r}) needs a queue name or a function of the call.")

    def on_enqueue(self, call: Call, job: Placement) -> None:
        job.queue = (self.queue(call) if callable(self.queue) else self.queue) or job.queue


@dataclass(frozen=True)
class Unique(EnqueueMiddleware):
    """Refuse a second live job with the same key. A key of None exempts the call."""

    key: Callable[[Call], object]

    def __post_init__(self) -> None:
        if not callable(self.key):
            raise TypeError(f"Unique({self.key!r}) needs a function that returns a call's key.")

    def on_enqueue(self, call: Call, job: Placement) -> None:
        if (key := self.key(call)) is not None:
            job.unique_key = str(key)
