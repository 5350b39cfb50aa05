"""Asking Celery to look at the job table at a certain time.

A message names a lane and a time, never a job, so jobs due together share one, and a lost, early
or repeated message does no harm.
"""

import math
import os
import threading
import time
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from celery import current_app

from django_statekit.conf import options
from django_statekit.db import clock
from django_statekit.rows.pending_writes import Wake

from .broker import RUN_TASK, Broker

SLOT = 0.025
_BURST_GAP = 0.01  # Jobs that fall due closer together than this are a burst.
_BURST_SLOT = 0.05  # A message costs Celery as much as several quick calls.
_TICK = 0.25
_REMEMBERED = 10_000


_Arguments = tuple[str, str, str, float | None]  # database, lane, queue and time


class _PlannedWakeup(NamedTuple):
    arguments: _Arguments
    countdown: float | None
    covers: dict[_Arguments, float]  # for how many seconds each of these need not be published


def next_tick(db: str) -> datetime:
    """A moment soon, on a grid, so that the wake-ups that ask for it merge into one."""
    tick = (clock.estimate(db).timestamp() // _TICK + 1) * _TICK
    return datetime.fromtimestamp(tick, UTC)


def has_broker() -> bool:
    return bool(current_app.conf.broker_write_url)


class _Waker:
    """This process's messages. It remembers until when each is still ahead."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.broker = Broker()
        self.ahead: dict[_Arguments, float] = {}

    def message_for(self, db: str, wake: Wake, again: bool) -> _PlannedWakeup | None:
        """None if it is beyond the horizon, or a message that will do is on its way."""
        lane, queue, horizon = wake.lane, wake.queue, options().HORIZON
        due, now = wake.due.timestamp(), clock.estimate(db).timestamp()
        if due > now + horizon:
            return None
        # Of those due now, a burst's first goes at once and the rest share a slot.
        burst = (db, lane, queue, None)
        if due <= now and (again or not horizon or not self.is_ahead(burst)):
            return _PlannedWakeup(burst, None, {burst: _BURST_GAP})
        width = SLOT if due > now else _BURST_SLOT
        slot = (math.floor(max(due, now) / width) + 1) * width
        key, wait = (db, lane, queue, slot), slot - now
        if self.is_ahead(key) and not again:
            return None
        covers: dict[_Arguments, float] = {key: wait}
        if due <= now:
            covers[burst] = wait + _BURST_GAP
        return _PlannedWakeup(key, wait, covers)

    def wake(self, db: str, wakes: Iterable[Wake], again: bool) -> bool:
        all_sent = True
        with self.lock:
            for wake in wakes:
                if not (message := self.message_for(db, wake, again)):
                    continue
                sent_at = time.monotonic()
                if self.broker.publish(message.arguments, wake.queue, message.countdown):
                    for key, seconds in message.covers.items():
                        self.remember(key, sent_at + seconds)
                else:
                    all_sent = False
        return all_sent

    def is_ahead(self, key: _Arguments) -> bool:
        # Not by the estimate of the database's clock, which lags: the message may have run.
        return time.monotonic() < self.ahead.get(key, 0)

    def remember(self, key: _Arguments, until: float) -> None:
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
    _waker.broker.cool_off_until = 0


def wake(db: str, wakes: Collection[Wake], *, again: bool = False, **signal: object) -> bool:
    """Call after the commit. `again` publishes even what this process has published before.

    False if a message should have gone to the broker and did not.
    """
    # Celery's settings are slow to read, and in a burst most steps have nothing to publish.
    if clock.virtual or not any(_waker.message_for(db, wake, again) for wake in wakes):
        return True
    if current_app.conf.task_always_eager:
        _run_eagerly(db, wakes)
        return True
    return not has_broker() or _waker.wake(db, wakes, again)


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
