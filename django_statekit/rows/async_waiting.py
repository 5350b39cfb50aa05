"""Waiting in an event loop. One thread for each database looks for all of a process's waiters.

It asks about all their rows at once, and ends, closing its connection, when the last has gone.
"""

import asyncio
import os
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from django.db import InterfaceError, OperationalError, connections

from .bound_machine import BoundMachine
from .waiting import POLL, Watch, read_marks


@dataclass(eq=False)
class _Waiter:
    watch: Watch
    deadline: float
    future: Future[None] = field(default_factory=Future)

    def end(self, error: Exception | None = None) -> None:
        with suppress(InvalidStateError):  # Its task has been cancelled.
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(None)


class _Pollers:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.waiters: dict[str, list[_Waiter]] = {}  # by database, while it has a thread

    def add(self, db: str, waiter: _Waiter) -> None:
        with self.lock:
            if db not in self.waiters:
                name = f"statekit waiters on {db}"
                threading.Thread(target=self._run, args=(db,), name=name, daemon=True).start()
            self.waiters.setdefault(db, []).append(waiter)

    def _remaining(self, db: str) -> list[_Waiter]:
        with self.lock:
            waiters = [waiter for waiter in self.waiters.pop(db) if not waiter.future.done()]
            if waiters:
                self.waiters[db] = waiters.copy()
            return waiters

    def _run(self, db: str) -> None:
        while waiters := self._remaining(db):
            by_machine = defaultdict(list)
            for waiter in waiters:
                by_machine[waiter.watch.bound].append(waiter)
            for bound, group in by_machine.items():
                _poll(db, bound, group)
            time.sleep(POLL)
        connections.close_all()


def _poll(db: str, bound: BoundMachine, waiters: list[_Waiter]) -> None:
    now = time.monotonic()
    try:
        marks = read_marks(db, bound, list({waiter.watch.key for waiter in waiters}))
    except Exception as error:
        # One lost connection must not end every wait in the process.
        connections[db].close()
        for waiter in waiters:
            if now >= waiter.deadline or not isinstance(error, InterfaceError | OperationalError):
                waiter.end(error)
        return
    for waiter in waiters:
        try:
            if waiter.watch.look(marks.get(waiter.watch.key)) or now >= waiter.deadline:
                waiter.end()
        except Exception as error:
            waiter.end(error)


_pollers = _Pollers()


def _reset() -> None:
    global _pollers
    _pollers = _Pollers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)


async def await_for(watch: Watch, timeout: timedelta) -> None:
    waiter = _Waiter(watch, time.monotonic() + timeout.total_seconds())
    _pollers.add(watch.db, waiter)
    await asyncio.wrap_future(waiter.future)
