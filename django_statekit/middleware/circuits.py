"""Where `ThrottleErrors` keeps its counts."""

import threading
from datetime import datetime, timedelta
from typing import Protocol


class CircuitStore(Protocol):
    """Holds `(failures, open_until)` for each key."""

    def open_until(self, key: str, now: datetime) -> datetime | None:
        """The end of the key's cool-down, if that is after `now`."""

    def record_failure(self, key: str, now: datetime, threshold: int, cooldown: timedelta) -> None:
        """Add one failure, atomically. At `threshold` or more, open until `now + cooldown`."""

    def record_success(self, key: str, now: datetime) -> None:
        """Forget the key, unless it is open at `now`: a straggler must not end a cool-down."""


class MemoryCircuitStore:
    """Circuits for the threads of one process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failures: dict[str, int] = {}
        self._open_until: dict[str, datetime] = {}

    def open_until(self, key: str, now: datetime) -> datetime | None:
        until = self._open_until.get(key, now)
        return until if until > now else None

    def record_failure(self, key: str, now: datetime, threshold: int, cooldown: timedelta) -> None:
        with self._lock:
            self._failures[key] = self._failures.get(key, 0) + 1
            if self._failures[key] >= threshold:
                self._open_until[key] = now + cooldown

    def record_success(self, key: str, now: datetime) -> None:
        with self._lock:
            if self.open_until(key, now) is None:
                self._failures.pop(key, None)
                self._open_until.pop(key, None)
