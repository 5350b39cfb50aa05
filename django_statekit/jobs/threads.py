"""The kinds of thread that a worker is made of. All are daemons, since any of them may hang."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from django.db import Error, connections

from django_statekit.db.transaction import reset_if_broken
from django_statekit.logs import log_error

from .databases import is_served

IDLE = 2.0  # seconds without work, after which a thread closes its connections
_ERROR_PAUSE = 1.0

T = TypeVar("T")


def close_connections() -> None:
    for connection in connections.all(initialized_only=True):
        reset_if_broken(connection.alias)
        with suppress(Error):
            connection.close()


def tidy_connections() -> None:
    """Between pieces of work. Keeps the connections that are sound, unless a pool wants them."""
    for connection in connections.all(initialized_only=True):
        reset_if_broken(connection.alias)
        if connection.settings_dict["OPTIONS"].get("pool"):
            with suppress(Error):
                connection.close()


class ThreadPool:
    """Starts threads as they are needed, and ends those that are idle."""

    def __init__(self, name: str, *, most: int | None = None, keeps_connections: bool) -> None:
        self._name = name
        self._most = most
        self._after_work = tidy_connections if keeps_connections else close_connections
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._spare = 0  # idle threads, less the work that is queued

    def submit(self, work: Callable[..., T], *args: Any) -> Future[T]:
        with self._lock:
            if self._spare > 0 or self._threads == self._most:
                self._spare -= 1
            else:
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._threads += 1
            self._queue.put((partial(work, *args), future := Future[T]()))
        return future

    def _run(self) -> None:
        while True:
            try:
                self._do(*self._queue.get(timeout=IDLE))
            except Empty:
                with self._lock:
                    if self._spare > 0:
                        self._spare -= 1
                        self._threads -= 1
                        break
        close_connections()

    def _do(self, work: Callable[[], Any], future: Future[Any]) -> None:
        try:
            answer = partial(future.set_result, work())
        except BaseException as error:
            answer = partial(future.set_exception, error)
        self._after_work()
        with self._lock:
            self._spare += 1  # before the answer, which may bring more work at once
        answer()


class Loop:
    """A thread that works on one database, a turn at a time, whenever it is woken."""

    def __init__(self, db: str, changed: threading.Condition) -> None:
        self.db = db
        self.is_idle = True
        self.is_retired = False
        self.error: BaseException | None = None  # of its last turn
        self._changed = changed  # guards `is_idle`
        self._woken = threading.Event()
        self._is_served = False
        self._resting_until = 0.0
        name = f"statekit {type(self).__name__} {db}"
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def turn(self) -> float | None:
        """Returns the seconds to wait before the next one, or None if there is no more to do."""
        raise NotImplementedError

    def has_work_in_hand(self) -> bool:
        """If so, it keeps trying while the database is down."""
        return False

    def wake(self) -> None:
        with self._changed:
            self.is_idle = False
            self._woken.set()
            if self._thread.ident is None:
                self._thread.start()

    def retire(self) -> None:
        """The thread ends after its turn."""
        self.is_retired = True
        self._woken.set()

    def _run(self) -> None:
        pause: float | None = None
        while not self.is_retired:
            if not self._woken.wait(IDLE if pause is None else pause) and pause is None:
                close_connections()
                self._woken.wait()
            self._woken.clear()
            pause = None if self.is_retired else self._try_turn()
            with self._changed:
                if self.is_retired or (pause is None and not self._woken.is_set()):
                    self.is_idle = True
                    self._changed.notify_all()
        self.is_idle = True
        close_connections()

    def _try_turn(self) -> float | None:
        if time.monotonic() < self._resting_until:
            return _ERROR_PAUSE / 4 if self.has_work_in_hand() else None
        try:
            self._is_served = self._is_served or is_served(self.db)
            if not self._is_served:
                self._resting_until = time.monotonic() + _ERROR_PAUSE
                return None
            pause, self.error = self.turn(), None
            tidy_connections()
            return pause
        except BaseException as error:  # Even an action's sys.exit() must not end the thread.
            if not self.is_retired:
                log_error(f'Could not work on the database "{self.db}"', error)
            close_connections()
            # The first error is most often a connection that the server has closed.
            if self.error:
                self._resting_until = time.monotonic() + _ERROR_PAUSE
            self.error = error
            return 0
