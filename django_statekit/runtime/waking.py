"""Asking Celery to look at the job table at a certain time.

A message names a lane and a time, never a job, so jobs due together share one, and a lost, early
or repeated message does no harm.
"""

import math
import os
import threading
import time
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from celery import current_app

from django_statekit.conf import options

from . import clock
from .broker import RUN_TASK, Broker

SLOT = 0.025
_REMEMBERED = 10_000


class Wake(NamedTuple):
    lane: str
    queue: str
    due: datetime


def has_broker() -> bool:
    return bool(current_app.conf.broker_write_url)


class _Waker:
    """This process's messages. It remembers until when each is still ahead."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.broker = Broker()
        self.ahead: dict[tuple[str, str, str, int | None], float] = {}

    def wake(self, db: str, wakes: Iterable[Wake], again: bool) -> None:
        horizon = options().HORIZON
        with self.lock:
            for lane, queue, moment in wakes:
                due, now = moment.timestamp(), clock.estimate(db).timestamp()
                if due > now + horizon:
                    continue
                # Of those due now, a burst's first goes at once and the rest share a slot.
                burst = (db, lane, queue, None)
                if due <= now and (again or not horizon or not self.is_ahead(burst)):
                    if self.broker.publish((db, lane, queue, None), queue, None):
                        self.remember(burst, time.monotonic() + SLOT)
                    continue
                slot = math.floor(max(due, now) / SLOT) + 1
                key, wait = (db, lane, queue, slot), slot * SLOT - now
                if again or not self.is_ahead(key):
                    until = time.monotonic() + wait
                    if self.broker.publish((db, lane, queue, slot * SLOT), queue, wait):
                        self.remember(key, until)
                        if due <= now:
                            self.remember(burst, until + SLOT)

    def is_ahead(self, key: tuple[str, str, str, int | None]) -> bool:
        # Not by the estimate of the database's clock, which lags: the message may have run.
        return time.monotonic() < self.ahead.get(key, 0)

    def remember(self, key: tuple[str, str, str, int | None], until: float) -> None:
        if len(self.ahead) >= _REMEMBERED:
            self.ahead.clear()
        self.ahead[key] = until


class _Eager(threading.local):
    def __init__(self) -> None:
        self.databases: list[str] = []


_waker = _Waker()
_eager = _Eager()


def _reset() -> None:
    global _waker
    _waker = _Waker()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)


def end_cool_off() -> None:
    """Call when a message has just arrived, which shows that the broker is back."""
    _waker.broker.resting_until = 0


def wake(db: str, wakes: Iterable[Wake], *, again: bool = False) -> None:
    """Call after the commit. `again` publishes even what this process has published before."""
    if clock.virtual:
        return
    if current_app.conf.task_always_eager:
        _run_eagerly(db, wakes)
    elif has_broker():
        _waker.wake(db, wakes, again)


def _run_eagerly(db: str, wakes: Iterable[Wake]) -> None:
    """Eager Celery ignores delays, so only what is due now runs. The outermost run does it all."""
    now, databases = clock.estimate(db), _eager.databases
    if db in databases or not any(wake.due <= now for wake in wakes):
        return
    databases.append(db)
    if len(databases) > 1:
        return
    try:
        while databases:
            current_app.tasks[RUN_TASK].apply((databases[0],), throw=False)
            del databases[0]
    finally:
        databases.clear()
