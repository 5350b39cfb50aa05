"""When and where an executor's due jobs run: on threads, or inside a virtual clock's `advance`."""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from django_statekit.charts.errors import NeverSettles

from .event_queue import this_thread
from .virtual_clock import Source, VirtualClock

# Waking this often notices a changed system clock, and that nothing is left to wait for.
_LONGEST_SLEEP = 1.0


class Inline:
    def __init__(self, source: Source, clock: VirtualClock) -> None:
        self._source = source
        self._clock = clock
        self.now = clock.now
        self._attached = False

    def wake(self) -> None:
        if not self._attached:
            self._attached = True
            self._clock.attach(self._source)

    def start(self, function: Callable[[], None]) -> None:
        function()

    def close(self) -> None:
        if this_thread.state.busy:
            return  # what is left runs when the clock next moves
        self._source.run_due()
        if self._source.next_due() is None:
            self._clock.detach(self._source)


class Threads:
    """One thread waits for the next due time, if there is one, and each call gets another."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lock = threading.RLock()
        self._changed = threading.Event()
        self._waiting = False
        self._threads: list[threading.Thread] = []
        self._prune_at = 0

    @staticmethod
    def now() -> datetime:
        return datetime.now(UTC)

    def wake(self) -> None:
        with self._lock:
            self._changed.set()
            if not self._waiting:
                self.start(self._wait)
                self._waiting = True

    def start(self, function: Callable[[], None]) -> None:
        def run() -> None:
            with suppress(NeverSettles):  # it is in the log and in the executor's `failures`
                function()

        thread = threading.Thread(target=run, name="statekit-executor", daemon=True)
        with self._lock:
            if len(self._threads) >= self._prune_at:
                self._threads = [other for other in self._threads if other.is_alive()]
                self._prune_at = 2 * len(self._threads)
            thread.start()
            self._threads.append(thread)

    def close(self) -> None:
        """Wait for every thread, unless one of them might be waiting for the caller."""
        self._changed.set()
        if this_thread.state.busy or threading.current_thread() in self._alive():
            return
        while alive := self._alive():
            for thread in alive:
                thread.join()

    def _alive(self) -> list[threading.Thread]:
        with self._lock:
            return [thread for thread in self._threads if thread.is_alive()]

    def _wait(self) -> None:
        while True:
            self._changed.clear()
            due = self._source.next_due()
            if due is None:
                with self._lock:
                    if not self._changed.is_set():
                        self._waiting = False
                        return
            elif (seconds := (due - self.now()).total_seconds()) > 0:
                self._changed.wait(min(seconds, _LONGEST_SLEEP))
            else:
                with suppress(NeverSettles):
                    self._source.run_due()
