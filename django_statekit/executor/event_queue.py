"""What one thread is doing with executors.

A thread holds one executor's lock at a time. What it asks of any executor meanwhile is noted here
and done once that lock is free, so executors that send to each other cannot deadlock.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from django_statekit.charts.errors import NeverSettles

if TYPE_CHECKING:
    from .executor import Executor


class QueuedEvent(NamedTuple):
    """A queued event. `depth` is the length of the chain of sends that led to it."""

    to: Executor
    event: str
    payload: Any
    actor: Any
    depth: int


class Turn:
    __slots__ = ("busy", "delivered", "depth", "later", "queued", "runaway")

    def __init__(self) -> None:
        self.busy = False
        self.queued: list[QueuedEvent] = []  # not yet posted, since their step may still raise
        self.later: dict[Callable[[], object], None] = {}
        self.depth = self.delivered = 0
        self.runaway: NeverSettles | None = None

    def run(self, work: Callable[[], object]) -> None:
        self.later[work] = None
        if not self.busy:
            self.finish()

    def finish(self) -> None:
        """Do the work that was put off, and any that it leads to."""
        self.busy = True
        self.queued.clear()  # only a step that raised leaves any
        try:
            while self.later:
                batch, self.later = self.later, {}
                for work in batch:
                    work()
            if self.runaway:
                raise self.runaway
        finally:
            self.busy, self.runaway = False, None
            self.depth = self.delivered = 0


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.turn = Turn()


this_thread = _ThisThread()
