"""What one thread is doing with executors.

A thread holds one executor's lock at a time. What it asks of any executor meanwhile is noted here
and done once that lock is free, so executors that send to each other cannot deadlock.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from django_statekit.charts.errors import NeverSettles


class QueuedEvent(NamedTuple):
    event: str
    payload: Any
    actor: Any
    depth: int  # the length of the chain of sends that led to it


class Inbox(deque[QueuedEvent]):
    """An executor's queued events. `read` takes its lock and applies them."""

    def __init__(self, read: Callable[[], object]) -> None:
        super().__init__()
        self.read = read


class ThreadState:
    __slots__ = ("busy", "delivered", "depth", "later", "outbox", "runaway")

    def __init__(self) -> None:
        self.busy = False
        self.outbox: list[tuple[Inbox, QueuedEvent]] = []  # held back, as the step may still raise
        self.later: dict[Callable[[], object], None] = {}
        self.depth = self.delivered = 0
        self.runaway: NeverSettles | None = None

    def queue(self, inbox: Inbox, event: str, payload: Any, actor: Any) -> None:
        self.outbox.append((inbox, QueuedEvent(event, payload, actor, self.depth + 1)))

    def flush_outbox(self) -> None:
        """Call under the sender's lock, so that its events arrive in the order of its steps."""
        for inbox, event in self.outbox:
            inbox.append(event)
            self.later[inbox.read] = None
        self.outbox.clear()

    def run_when_free(self, function: Callable[[], object]) -> None:
        self.later[function] = None
        if not self.busy:
            self.finish()

    def finish(self) -> None:
        """Do what was put off, and whatever that leads to."""
        self.busy = True
        self.outbox.clear()  # only a step that raised leaves any
        try:
            while self.later:
                batch, self.later = self.later, {}
                for function in batch:
                    function()
            if self.runaway:
                raise self.runaway
        finally:
            self.busy, self.runaway = False, None
            self.depth = self.delivered = 0


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


this_thread = _ThisThread()
