"""Publishing a wake-up without ever failing, or waiting long for a broker that is down."""

import math
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from celery import current_app
from celery.utils.quorum_queues import detect_quorum_queues

from django_statekit.conf import options
from django_statekit.logs import log_error, logger
from django_statekit.rows.bound_machine import all_machines

RUN_TASK = "statekit.run"
SWEEP_TASK = "statekit.sweep"

COOL_OFF = 10
_TIMEOUT = 1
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
    """A connection of its own, since Celery's default ones can block for ever on a dead broker."""

    def __init__(self) -> None:
        self.app: Any = None
        self.producer: Any = None
        self.cool_off_until = 0.0

    def publish(self, args: tuple[object, ...], queue: str, countdown: float | None) -> bool:
        started = time.monotonic()
        if started < self.cool_off_until:
            return False
        app = current_app._get_current_object()  # type: ignore[attr-defined]
        reused = self.producer is not None and self.app is app
        try:
            if not reused:
                self._connect(app)
            self._send(args, queue, countdown)
        except Exception as error:
            answered = self.producer is not None and time.monotonic() - started < _TIMEOUT
            self._disconnect()
            if answered and reused:
                # Most likely the broker closed an idle connection.
                return self.publish(args, queue, countdown)
            if answered:
                # Such as a queue that the project has not declared. Others must not suffer.
                log_error(f'Could not publish to the queue "{queue or "default"}"', error)
            else:
                self.cool_off_until = time.monotonic() + COOL_OFF
                logger.warning(
                    "Could not reach the broker (%s). Jobs are stored for the sweep to run.",
                    type(error).__name__,
                )
            return False
        return True

    def _send(self, args: tuple[object, ...], queue: str, countdown: float | None) -> None:
        self.app.send_task(
            RUN_TASK,
            args,
            countdown=math.ceil(countdown) if countdown and self.whole_seconds else countdown,
            producer=self.producer,
            retry=False,
            ignore_result=True,
            add_to_parent=False,
            time_limit=self.time_limit,
            soft_time_limit=self.time_limit,
            **routing(queue),
        )

    def _connect(self, app: Any) -> None:
        self._disconnect()
        bounds = {"max_retries": 0}
        driver = app.connection_for_write().transport.driver_type
        if driver in ("redis", "amqp"):
            bounds |= dict.fromkeys(_TIMEOUT_OPTIONS, _TIMEOUT)
        connection = app.connection_for_write(connect_timeout=_TIMEOUT, transport_options=bounds)
        # Delays on quorum queues are cut down to whole seconds, which would make them early.
        self.whole_seconds = detect_quorum_queues(app, driver)[0]
        self.time_limit = _time_limit()
        self.app = app
        self.producer = app.amqp.Producer(connection.default_channel, auto_declare=False)

    def _disconnect(self) -> None:
        producer, self.producer = self.producer, None
        if producer is not None:
            # Unlike close(), this says nothing to a broker that may not answer.
            with suppress(Exception):
                producer.connection.collect(socket_timeout=_TIMEOUT)
