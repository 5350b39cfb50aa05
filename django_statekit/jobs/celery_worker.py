"""A worker process inside a Celery worker, supervised by the task that woke it.

The task lasts as long as its calls, so Celery never recycles or stops a process that has any, nor
gives it a task whose time limit could kill them. Meanwhile the process looks for itself at
everything that its Celery worker serves, since no message can reach it.
"""

import mmap
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from django_statekit.conf import options
from django_statekit.db import clock
from django_statekit.rows.pending_writes import Wake
from django_statekit.tables import Job

from . import sweeps
from .broker import RUN_TASK, routing
from .databases import candidate_databases
from .threads import ThreadPool
from .wakeups import SLOT, next_tick, wake
from .worker_loops import POLL, Duty
from .worker_process import WorkerProcess

_TASK_SECONDS = 10  # after which the project's own tasks get a turn
_LONGEST_OVERTIME = 600
_LINGER_SECONDS = 1


class _Host:
    """The Celery worker, as its main process saw it. A prefork pool's children inherit this."""

    def __init__(self, controller: Any = None) -> None:
        self.controller = controller
        self._stopping = mmap.mmap(-1, 1)  # Shared memory, since Celery tells its children nothing.

    def stop(self) -> None:
        self._stopping[0] = 1

    def is_stopping(self) -> bool:
        return bool(self._stopping[0])

    def concurrency(self) -> int:
        """By default, as many calls as the process could have had tasks."""
        pool = getattr(self.controller, "pool_cls", None)
        is_shared = getattr(pool, "__module__", "").endswith((".thread", ".gevent", ".eventlet"))
        return options().CONCURRENCY or (int(self.controller.concurrency) if is_shared else 1)

    def duties(self) -> dict[str, Duty]:
        """All that a message could ask of this worker."""
        if self.controller is None:
            return {}
        return {db: self._duty(db) for db in candidate_databases()}

    def _duty(self, db: str) -> Duty:
        amqp = self.controller.app.amqp
        queues = set(amqp.queues.consume_from)
        route = amqp.router.route(routing(), RUN_TASK, (db, Job.Lane.STEPS.value, "", None), {})
        return Duty(True, queues | {""}) if route["queue"].name in queues else Duty(False, queues)


class _Task:
    def __init__(self) -> None:
        self.started = time.monotonic()

    @property
    def age(self) -> float:
        return time.monotonic() - self.started


class _TakenOver(Exception):
    """In a pool of threads or greenlets the newest task supervises, and the one before it ends."""


class _Supervisor:
    def __init__(self, host: _Host) -> None:
        self.host = host
        self.process = process = WorkerProcess(host.concurrency())
        self.task: _Task | None = None
        self.offered: set[tuple[str, str, str]] = set()
        self.offered_at = 0.0
        self.is_leaving = False
        self.last_published: Future[bool] | None = None
        self.publisher = ThreadPool("statekit offers", most=1, keeps_connections=False)
        process.shared.may_start_calls = lambda: not (self.is_leaving or host.is_stopping())
        process.shared.offer = self.offer
        process.shared.look_ahead = SLOT

    def serve(self, duties: dict[str, Duty]) -> None:
        process = self.process
        with process.changed, suppress(_TakenOver):
            if self.task is None:
                process.reset_ticks()
            self.task = task = _Task()
            self.is_leaving, self.offered = False, set()
            process.changed.notify_all()
            try:
                process.assign(duties)
                self._work(task)
                self._leave(task)
            finally:
                if self.task is task:
                    self.task = None
                    process.dismiss()

    def _work(self, task: _Task) -> None:
        process, pool = self.process, self.process.pool

        def is_over(seconds: float) -> bool:
            return process.is_quiet() or self.host.is_stopping() or task.age > seconds

        self._supervise(task, lambda: is_over(POLL))
        if not is_over(_TASK_SECONDS):
            process.assign(self.host.duties())
        self._supervise(task, lambda: is_over(_TASK_SECONDS))
        # The task cannot end before these do, so the other slots may as well be used.
        long = set(pool.running) if pool.size > 1 else set()
        self._supervise(task, lambda: long.isdisjoint(pool.running) or is_over(_LONGEST_OVERTIME))

    def _leave(self, task: _Task) -> None:
        process = self.process
        if not process.is_quiet() or self.host.is_stopping():
            self.is_leaving = True
            if process.pool.running:
                self.hand_on(Job.Lane.CALLS.value)
            self._supervise(task, lambda: not process.pool.running)
            self.hand_on(*Job.Lane.values)
        process.dismiss()
        self._supervise(task, process.is_quiet)

    def _supervise(self, task: _Task, until: Callable[[], bool]) -> None:
        def check() -> bool:
            if self.task is not task:
                raise _TakenOver
            self.process.shared.lingers = task.age < _LINGER_SECONDS
            if task.age > options().SWEEP_INTERVAL:
                self.process.do_chores(_sweep_if_late)
            return until()

        self.process.supervise(check)

    def hand_on(self, *lanes: str) -> None:
        """Wake other workers for whatever this one may be leaving."""
        for db, desk in self.process.desks.items():
            queues = {Job.Lane.CALLS.value: desk.duty.queues or ()}
            queues[Job.Lane.STEPS.value] = [""] * desk.duty.steps
            for lane in lanes:
                for queue in queues[lane]:
                    self.publish(db, Wake(lane, queue, clock.estimate(db)))

    def offer(self, db: str, lane: str, queue: str) -> None:
        """Once for each message, so that a backlog keeps one in the broker and no more."""
        if (db, lane, queue) not in self.offered:
            self.offered.add((db, lane, queue))
            # A pool of threads may get its own message back, which must not go round and round.
            is_again = time.monotonic() < self.offered_at + POLL
            self.offered_at = time.monotonic()
            self.publish(db, Wake(lane, queue, next_tick(db) if is_again else clock.estimate(db)))

    def publish(self, db: str, message: Wake) -> None:
        self.last_published = self.publisher.submit(lambda: wake(db, [message], again=True))


def _sweep_if_late(db: str) -> None:
    """While calls keep every process in a task, the sweep's own task cannot run."""
    late = clock.read(db) - timedelta(seconds=2 * options().SWEEP_INTERVAL)
    if (last := sweeps.last_heartbeat(db)) is None or last < late:
        sweeps.sweep(db)


_host = _Host()
_supervisor: _Supervisor | None = None
_lock = threading.Lock()


def _forget_threads() -> None:
    global _supervisor, _lock
    _supervisor, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def on_worker_init(sender: Any, **signal: object) -> None:
    global _host
    _host = _Host(sender)


def on_worker_shutting_down(**signal: object) -> None:
    _host.stop()


def on_process_exit(**signal: object) -> None:
    global _supervisor
    supervisor, _supervisor = _supervisor, None
    # With a task still in it, the process is being ended by force.
    if supervisor and supervisor.task is None and not supervisor.process.pool.running:
        with supervisor.process.changed:
            supervisor.process.close()


def _serve(duties: dict[str, Duty]) -> None:
    global _supervisor
    with _lock:
        supervisor = _supervisor = _supervisor or _Supervisor(_host)
    supervisor.serve(duties)
    if published := supervisor.last_published:
        published.result()  # Celery may end the process as soon as the task returns.


def run_woken(db: str, lane: str, queue: str, due: float | None) -> None:
    """Answer a wake-up, and leave another for whatever this one cannot finish."""
    if due is not None and 0 < (early := due - clock.estimate(db).timestamp()) <= SLOT:
        time.sleep(early)
    _serve({db: Duty(steps=True) if lane == Job.Lane.STEPS else Duty(queues={queue})})
    if due is not None and due > clock.estimate(db).timestamp() + SLOT / 5:
        # This worker's clock is ahead of the database's.
        wake(db, [Wake(lane, queue, datetime.fromtimestamp(due, UTC))], again=True)


def run_unwoken(databases: list[str]) -> None:
    """For a sweep that could not publish. Other workers' queues are not this one's to run."""
    duties = _host.duties()
    _serve({db: duties.get(db, Duty(True, {""})) for db in databases})
