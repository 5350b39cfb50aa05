"""Publishing a wake-up without ever failing, or waiting long for a broker that is down."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from celery import current_app
from celery.utils.quorum_queues import detect_quorum_queues

from django_statekit.conf import options
from django_statekit.logs import log_error, logger
from django_statekit.rows.bound_machine import all_machines

RUN_TASK = "statekit.run"
SWEEP_TASK = "statekit.sweep"

COOL_OFF = 10
_TIMEOUT = 1
_LONGEST_WAIT = 1.5  # for a sender
_TIMEOUT_OPTIONS = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")
_HUNG_AFTER = timedelta(hours=1)


def routing(queue: str = "") -> dict[str, str]:
    """Celery's options for reaching a queue. With none named, the project's routes decide."""
    name = queue or options().QUEUE
    # Given the queue alone, Celery would still take these two from `task_routes`.
    return {"queue": name, "exchange": "", "routing_key": name} if name else {}


def _time_limit() -> float:
    """In place of the project's own limit, which could end a call that is within its timeout."""
    timeouts = [timedelta(0)]
    for bound in all_machines():
        machine = bound.machine
        timeouts += (invocation.timeout for invocation in machine.chart.invocations.values())
        timeouts += (one.timeout for named in machine.listeners.values() for one in named.values())
    return (max(timeouts) + _HUNG_AFTER).total_seconds()


class Broker:
    """Publishes from a thread, since not every transport has a time-out, nor has a DNS lookup."""

    def __init__(self) -> None:
        self.cool_off_until = 0.0
        self._publisher: _Publisher | None = None

    def publish(self, args: tuple[object, ...], queue: str, countdown: float | None) -> bool:
        """False if the message is not known to have gone. A slow broker may yet get it."""
        now = time.monotonic()
        if now < self.cool_off_until:
            return False
        stalled_at = self._publisher.stalled_at if self._publisher else 0
        if stalled_at and now > stalled_at + COOL_OFF:
            self.close()
        publisher = self._publisher = self._publisher or _Publisher(self)
        app = current_app._get_current_object()  # type: ignore[attr-defined]
        sent = publisher.submit(_Message(app, args, queue, countdown and now + countdown))
        try:
            return sent.result(0 if publisher.stalled_at else _LONGEST_WAIT)
        except TimeoutError:
            if not publisher.stalled_at:
                publisher.stalled_at = time.monotonic()
                logger.warning("The broker is slow to answer. Sends no longer wait for it.")
            return False

    def close(self) -> None:
        if self._publisher:
            self._publisher.retire()
        self._publisher = None


class _Message(NamedTuple):
    app: Any
    args: tuple[object, ...]
    queue: str
    due: float | None  # by `time.monotonic()`


class _Publisher:
    """A thread, and a connection of its own with short time-outs."""

    def __init__(self, broker: Broker) -> None:
        self.stalled_at = 0.0  # when a sender gave up waiting, if the thread has yet to catch up
        self._broker = broker
        self._app: Any = None
        self._producer: Any = None
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        threading.Thread(target=self._run, name="statekit-broker", daemon=True).start()

    def submit(self, message: _Message) -> Future[bool]:
        sent: Future[bool] = Future()
        # Tracers read the sender's context when a task is published.
        self._tasks.put(partial(copy_context().run, self._answer, message, sent))
        return sent

    def retire(self) -> None:
        self._tasks.put(None)

    def _run(self) -> None:
        while task := self._tasks.get():
            task()
        self._disconnect()

    def _answer(self, message: _Message, sent: Future[bool]) -> None:
        is_sent = time.monotonic() >= self._broker.cool_off_until and self._publish(message)
        if self._tasks.empty():
            self.stalled_at = 0
        sent.set_result(is_sent)

    def _publish(self, message: _Message) -> bool:
        started = time.monotonic()
        reused = self._producer is not None and self._app is message.app
        try:
            if not reused:
                self._connect(message.app)
            self._send(message)
        except Exception as error:
            answered = self._producer is not None and time.monotonic() - started < _TIMEOUT
            self._disconnect()
            if reused and (answered or self._has_failover):
                # Most likely the broker closed an idle connection, or one node of several is down.
                return self._publish(message)
            if answered:
                # Such as a queue that the project has not declared. Others must not suffer.
                log_error(f'Could not publish to the queue "{message.queue or "default"}"', error)
            else:
                self._broker.cool_off_until = time.monotonic() + COOL_OFF
                logger.warning(
                    "Could not reach the broker (%s). Jobs are stored for the sweep to run.",
                    type(error).__name__,
                )
            return False
        return True

    def _send(self, message: _Message) -> None:
        countdown = max(message.due - time.monotonic(), 0) if message.due else 0
        self._app.send_task(
            RUN_TASK,
            message.args,
            countdown=(math.ceil(countdown) if self._whole_seconds else countdown) or None,
            producer=self._producer,
            retry=False,
            ignore_result=True,
            add_to_parent=False,
            time_limit=self._time_limit,
            soft_time_limit=self._time_limit,
            **routing(message.queue),
        )

    def _connect(self, app: Any) -> None:
        self._disconnect()
        usual = app.connection_for_write()
        driver, others = usual.transport.driver_type, max(len(usual.alt) - 1, 0)
        # kombu moves on to the next URL only when it retries.
        bounds = {"max_retries": others, "connect_retries_timeout": None}
        if driver in ("redis", "amqp"):
            bounds |= dict.fromkeys(_TIMEOUT_OPTIONS, _TIMEOUT)
        connection = app.connection_for_write(
            connect_timeout=_TIMEOUT, transport_options=bounds, failover_strategy="round-robin"
        )
        # Delays on quorum queues are cut down to whole seconds, which would make them early.
        self._whole_seconds = detect_quorum_queues(app, driver)[0]
        self._time_limit, self._has_failover, self._app = _time_limit(), bool(others), app
        self._producer = app.amqp.Producer(connection.default_channel, auto_declare=False)

    def _disconnect(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            # Unlike close(), this says nothing to a broker that may not answer.
            with suppress(Exception):
                producer.connection.collect(socket_timeout=_TIMEOUT)
