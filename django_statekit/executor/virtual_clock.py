"""Time that moves only when told to."""

import threading
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Protocol

from django_statekit.charts import limits
from django_statekit.charts.errors import NeverSettles
from django_statekit.retry import as_timedelta


class Source(Protocol):
    """Something with work that falls due."""

    def next_due(self) -> datetime | None: ...

    def run_due(self) -> None: ...


class VirtualClock:
    """Drives every attached source. It starts at `start`, or else at the real time."""

    def __init__(self, start: datetime | None = None) -> None:
        self._now = (start or datetime.now(UTC)).astimezone(UTC)
        self._sources: list[Source] = []
        self._advancing = threading.RLock()

    def now(self) -> datetime:
        return self._now

    def attach(self, source: Source) -> None:
        self._sources.append(source)

    def detach(self, source: Source) -> None:
        if source in self._sources:
            self._sources.remove(source)

    def advance(self, duration: timedelta | float, until: Callable[[], bool] = bool) -> None:
        """Run all that falls due, in order, each at its own time. Zero runs what is due now.

        An invoked function may call this too, to stand for the time that it takes. The clock stops
        early once `until` is true.
        """
        with self._advancing:
            end = self._now + as_timedelta(duration)
            rounds = 0
            if until():
                return
            while pending := self._due_by(end):
                soonest = min(due for due, _ in pending)
                if soonest > self._now:
                    self._now, rounds = soonest, 0
                if (rounds := rounds + 1) > limits.STEPS_PER_EVENT:
                    raise NeverSettles(
                        f"The clock cannot move on: after {limits.STEPS_PER_EVENT} rounds, work "
                        f"is still falling due at once in {pending[0][1]!r}. Give the timer or "
                        "invocation that loops a delay or a guard."
                    )
                for due, source in pending:
                    if due <= self._now:
                        source.run_due()
                if until():
                    return
            self._now = max(self._now, end)

    def _due_by(self, end: datetime) -> list[tuple[datetime, Source]]:
        asked = ((source.next_due(), source) for source in self._sources.copy())
        return [(due, source) for due, source in asked if due is not None and due <= end]
