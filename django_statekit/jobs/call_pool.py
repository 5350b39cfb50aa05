"""Where a process's calls run, and how many may run at once."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.db import connections

from django_statekit.db.interrupt import end_transaction
from django_statekit.logs import log_error
from django_statekit.middleware import Call, CircuitStore, Failed, Outcome, Retrying
from django_statekit.middleware.runner import Canceller, is_on_event_loop
from django_statekit.tables import Job

from .claims import Claim
from .event_loop import EventLoop
from .threads import ThreadPool

_MESSAGE_THREADS = 4


@dataclass(eq=False)
class RunningCall:
    claim: Claim
    on_end: Callable[["RunningCall", Outcome | None], None]
    started: float = field(default_factory=time.monotonic)
    renewed: float = field(default_factory=time.monotonic)
    canceller: Canceller = field(default_factory=Canceller)
    connection: Any = None  # on which a message is being delivered

    @property
    def deadline(self) -> float:
        return self.started + self.claim.function.timeout.total_seconds()


class CallPool:
    """Async functions share an event loop, and others get a thread each."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.running: set[RunningCall] = set()
        self.overdue: set[RunningCall] = set()  # given up for lost, but they may yet return
        self._reserved = 0
        self._lock = threading.Lock()
        self._event_loop: EventLoop | None = None
        # With many threads, a connection that one call opened would sit idle through the next.
        self._threads = ThreadPool("statekit call", keeps_connections=size == 1)
        self._queries = ThreadPool("statekit query", most=2, keeps_connections=True)
        self._use_new_message_threads()

    def _use_new_message_threads(self) -> None:
        # A message is all database work, so more threads would only mean more connections.
        self._messages = ThreadPool(
            "statekit message", most=_MESSAGE_THREADS, keeps_connections=True
        )

    @property
    def free(self) -> int:
        return max(self.size - len(self.running) - self._reserved, 0)

    def reserve(self, most: int) -> int:
        """Hold slots during a claim, since each database has a loop that makes them."""
        with self._lock:
            count = min(most, self.free)
            self._reserved += count
        return count

    def unreserve(self, count: int) -> None:
        with self._lock:
            self._reserved -= count

    def start(self, attempt: RunningCall) -> None:
        with self._lock:
            self.running.add(attempt)
        try:
            future = self._submit(attempt)
        except RuntimeError as error:  # The system has no more threads to give.
            future = Future()
            future.set_exception(error)
        future.add_done_callback(partial(self._ended, attempt))

    def _submit(self, attempt: RunningCall) -> Future[Outcome]:
        job, function, call = attempt.claim.job, attempt.claim.function, attempt.claim.call
        if job.kind == Job.Kind.MESSAGE:
            return self._messages.submit(self._deliver, attempt)
        if function.needs_no_thread:
            call = replace(call, is_cancelled=lambda: attempt.canceller.is_cancelled)
            return self._start_on_loop(function.arun(call, attempt.canceller), Context())
        call = replace(
            call,
            is_cancelled=partial(self._is_cancelled, attempt, call),
            circuits=_CircuitsOnThreads(call.circuits, self._queries),
        )
        run = Context().run  # Nothing that one call sets may reach the next on its thread.
        return self._threads.submit(run, function.attempt, call, self._wait, attempt.canceller)

    def _deliver(self, attempt: RunningCall) -> Outcome:
        attempt.connection = connections[attempt.claim.job.data["database"]]
        try:
            return attempt.claim.function.attempt(attempt.claim.call)
        finally:
            attempt.connection = None

    def _start_on_loop(self, coroutine: Any, context: Context) -> Future[Any]:
        with self._lock:
            self._event_loop = self._event_loop or EventLoop()
            return self._event_loop.start(coroutine, context)

    def _wait(self, coroutine: Any) -> Any:
        """For middleware's thread, whose context variables the function must see."""
        return self._start_on_loop(coroutine, copy_context()).result()

    def retire_event_loop(self) -> None:
        """The next async call gets a new one."""
        with self._lock:
            if self._event_loop:
                self._event_loop.retire()
            self._event_loop = None

    def _is_cancelled(self, attempt: RunningCall, call: Call) -> bool:
        if attempt.canceller.task or is_on_event_loop():
            return attempt.canceller.is_cancelled
        return self._queries.submit(call.is_cancelled).result()

    def _ended(self, attempt: RunningCall, future: Future[Outcome]) -> None:
        outcome = None
        if error := future.exception():
            log_error(f"The {attempt.claim.job} ended without an outcome", error)
        else:
            outcome = future.result()
        is_error = isinstance(outcome, Failed | Retrying)
        if is_error and (loop := self._event_loop) and time.monotonic() > attempt.deadline - 0.1:
            loop.replace_sync_thread_if_busy()
        attempt.on_end(attempt, outcome)

    def free_slot(self, attempt: RunningCall) -> None:
        """For `on_end`, once it has the outcome in hand."""
        self.running.discard(attempt)
        self.overdue.discard(attempt)

    def give_up(self, attempt: RunningCall) -> None:
        """Free the slot of an attempt that is past its timeout. Nothing can stop its thread."""
        self.overdue.add(attempt)
        self.running.discard(attempt)
        if connection := attempt.connection:
            self._use_new_message_threads()
            self._threads.submit(end_transaction, connection)
        elif self._event_loop and self._event_loop.is_blocked():
            self.retire_event_loop()


@dataclass
class _CircuitsOnThreads:
    """So that `ThrottleErrors` leaves no connection open on a thread that goes on to wait."""

    store: CircuitStore
    threads: ThreadPool

    def open_until(self, key: str, now: datetime) -> datetime | None:
        return self.threads.submit(self.store.open_until, key, now).result()

    def record_failure(self, key: str, now: datetime, threshold: int, cooldown: timedelta) -> None:
        self.threads.submit(self.store.record_failure, key, now, threshold, cooldown).result()

    def record_success(self, key: str, now: datetime) -> None:
        self.threads.submit(self.store.record_success, key, now).result()
