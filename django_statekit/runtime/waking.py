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
from typing import Any, NamedTuple

from celery import current_app
from celery.utils.quorum_queues import detect_quorum_queues

from django_statekit.conf import options

from . import clock
from .logs import logger

RUN_TASK = "statekit.run"
SWEEP_TASK = "statekit.sweep"

SLOT = 0.025
COOL_OFF = 10
_TIMEOUT = 1
_REMEMBERED = 10_000


class Wake(NamedTuple):
    lane: str
    queue: str
    due: datetime


def has_broker() -> bool:
    return bool(current_app.conf.broker_write_url)


class _Publisher:
    """A connection of its own, since Celery's default ones can block for ever on a dead broker."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.producer: Any = None
        self.app: Any = None
        self.whole_seconds = False
        self.resting_until = 0.0
        self.published: dict[tuple[str, str, str, int, bool], None] = {}

    def wake(self, db: str, wakes: Iterable[Wake], again: bool) -> None:
        horizon = options().HORIZON
        with self.lock:
            now = clock.estimate(db).timestamp()
            for lane, queue, moment in wakes:
                due = moment.timestamp()
                if due > now + horizon or time.monotonic() < self.resting_until:
                    continue
                # The margin keeps a shared message from being taken before this commit was.
                slot = math.ceil(max(due, now + SLOT / 5) / SLOT)
                # Of those due now, a slot's first goes at once and the rest share one at its end.
                at_once = due <= now and (
                    again or not horizon or (db, lane, queue, slot, True) not in self.published
                )
                key = (db, lane, queue, slot, at_once)
                if at_once or again or key not in self.published:
                    self.publish(db, lane, queue, None if at_once else slot * SLOT)
                    if len(self.published) >= _REMEMBERED:
                        self.published.clear()
                    self.published[key] = None

    def publish(self, db: str, lane: str, queue: str, due: float | None) -> None:
        reused, started = self.producer is not None, time.monotonic()
        try:
            self.send(db, lane, queue, due)
        except Exception as error:
            self.disconnect()
            if reused and time.monotonic() - started < _TIMEOUT / 2:
                # Most likely the broker closed an idle connection.
                return self.publish(db, lane, queue, due)
            self.resting_until = time.monotonic() + COOL_OFF
            logger.warning(
                "Could not reach the broker (%s). Jobs are stored, and the sweep will run them.",
                type(error).__name__,
            )

    def send(self, db: str, lane: str, queue: str, due: float | None) -> None:
        app = current_app._get_current_object()  # type: ignore[attr-defined]
        if self.producer is None or self.app is not app:
            self.connect(app)
        countdown = None if due is None else max(due - clock.estimate(db).timestamp(), 0)
        if countdown and self.whole_seconds:
            countdown = math.ceil(countdown)
        app.send_task(
            RUN_TASK,
            (db, lane, queue, due),
            countdown=countdown,
            producer=self.producer,
            retry=False,
            ignore_result=True,
            **({"queue": name} if (name := queue or options().QUEUE) else {}),
        )

    def connect(self, app: Any) -> None:
        self.disconnect()
        bounds: dict[str, Any] = {"max_retries": 0}
        driver = app.connection_for_write().transport.driver_type
        if driver in ("redis", "amqp"):
            names = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")
            bounds |= dict.fromkeys(names, _TIMEOUT)
        connection = app.connection_for_write(connect_timeout=_TIMEOUT, transport_options=bounds)
        # Delays on quorum queues are cut down to whole seconds, which would make them early.
        self.whole_seconds = detect_quorum_queues(app, driver)[0]
        self.app, self.producer = app, app.amqp.Producer(connection, auto_declare=False)

    def disconnect(self) -> None:
        if self.producer is not None:
            # Unlike close(), this says nothing to a broker that may not answer.
            self.producer.connection.collect(socket_timeout=_TIMEOUT)
        self.producer = None


_publisher = _Publisher()
_eager = threading.local()


def _reset() -> None:
    global _publisher
    _publisher = _Publisher()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)


def wake(db: str, wakes: Iterable[Wake], *, again: bool = False) -> None:
    """Call after the commit. `again` publishes even what this process has published before."""
    if clock.virtual:
        return
    if current_app.conf.task_always_eager:
        _run_eagerly(db, wakes)
    elif has_broker():
        _publisher.wake(db, wakes, again)


def _run_eagerly(db: str, wakes: Iterable[Wake]) -> None:
    """Eager Celery ignores delays, so only what is due now runs. The outermost run does it all."""
    now = clock.estimate(db)
    if not getattr(_eager, "running", False) and any(wake.due <= now for wake in wakes):
        _eager.running = True
        try:
            current_app.tasks[RUN_TASK].apply((db,), throw=False)
        finally:
            _eager.running = False
