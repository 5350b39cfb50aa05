"""The event loop that a worker's async functions share."""

import _queue
import _thread
import asyncio
import sys
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextvars import Context
from functools import partial
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext

from .threads import IDLE, close_connections, tidy_connections

_BEAT = 0.2


def _unpatched(name: str) -> Any:
    """Not gevent's: beside a running loop, Django would refuse every other greenlet's queries."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original("_thread", name)
    return getattr(_thread, name)


class _SyncThread(Executor):
    """Where `sync_to_async`, and so the async ORM, runs. All calls share its connections.

    The thread ends when it is idle, and new work starts another.
    """

    def __init__(self) -> None:
        # The module `queue` is one that gevent patches.
        self._queue: _queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = (
            _queue.SimpleQueue()
        )
        self._lock = _unpatched("allocate_lock")()
        self._has_thread = False
        self.is_busy = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        with self._lock:
            if not self._has_thread:
                _unpatched("start_new_thread")(self._run, ())
                self._has_thread = True
            self._queue.put((partial(fn, *args, **kwargs), future := Future[Any]()))
        return future

    def _run(self) -> None:
        while True:
            try:
                self._do(*self._queue.get(timeout=IDLE))
            except _queue.Empty:
                with self._lock:
                    if self._queue.empty():
                        self._has_thread = False
                        break
        close_connections()

    def _do(self, work: Callable[[], Any], future: Future[Any]) -> None:
        if future.set_running_or_notify_cancel():
            self.is_busy = True
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            self.is_busy = False
            tidy_connections()


class EventLoop:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()  # The loop holds them only weakly.
        self._is_retired = False
        self._use_new_sync_thread()
        ready: Future[None] = Future()
        _unpatched("start_new_thread")(self._run, (ready,))
        ready.result()

    def _run(self, ready: Future[None]) -> None:
        self._loop = asyncio.new_event_loop()
        self._beat()
        ready.set_result(None)
        self._loop.run_forever()
        self._loop.close()

    def retire(self) -> None:
        """The thread ends once the calls that it has been given have. Start no more."""
        assert self._loop
        self._loop.call_soon_threadsafe(setattr, self, "_is_retired", True)

    def _use_new_sync_thread(self) -> None:
        self._sync_thread = thread = _SyncThread()
        self._sync_context = context = ThreadSensitiveContext()
        SyncToAsync.context_to_thread_executor[context] = thread

    def replace_sync_thread_if_busy(self) -> None:
        """Call when an attempt has timed out, since that may be where it hangs."""
        if self._sync_thread.is_busy:
            self._use_new_sync_thread()

    def is_blocked(self) -> bool:
        """By a function that has not awaited anything for a long time."""
        return time.monotonic() > self._beat_at + 3 * _BEAT

    def _beat(self) -> None:
        assert self._loop
        self._beat_at = time.monotonic()
        if self._is_retired and not self._tasks:
            self._loop.stop()
        else:
            self._loop.call_later(_BEAT, self._beat)

    def start(self, coroutine: Coroutine[Any, Any, Any], context: Context) -> Future[Any]:
        assert self._loop
        future: Future[Any] = Future()
        context.run(SyncToAsync.thread_sensitive_context.set, self._sync_context)
        self._loop.call_soon_threadsafe(self._start_task, coroutine, future, context=context)
        return future

    def _start_task(self, coroutine: Coroutine[Any, Any, Any], future: Future[Any]) -> None:
        async def run() -> None:
            try:
                result = await coroutine
            except BaseException as error:  # Even SystemExit must not stop the loop.
                future.set_exception(error)
            else:
                future.set_result(result)

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)
