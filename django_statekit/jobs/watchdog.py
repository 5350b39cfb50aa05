"""Keeping a step that hangs from holding up any other."""

import time
from typing import Any
from uuid import UUID

from django.db import connections

from django_statekit.conf import options
from django_statekit.db.interrupt import end_transaction
from django_statekit.logs import log_error, logger
from django_statekit.rows.batches import LONGEST_HOLD

from .run_steps import set_aside
from .threads import ThreadPool
from .worker_loops import Desk, StepLoop

_SLOW = 2 * LONGEST_HOLD  # After this, a new loop takes over from the one that is held up.
_BATCH_TIMEOUT = 4.0  # A batch holds many rows, so its steps are soon tried one at a time instead.
_MOST_SLOW = 4


class Watchdog:
    """For one database. It never waits for that database itself."""

    def __init__(self, desk: Desk) -> None:
        self.desk = desk
        self._threads = ThreadPool("statekit watchdog", keeps_connections=False)
        self._rescues: list[Any] = []

    @property
    def is_idle(self) -> bool:
        is_rescuing = not all(future.done() for future in self._rescues)
        return not is_rescuing and all(loop.is_idle for loop in self.desk.slow)

    def check(self) -> None:
        """Call with the lock of `Shared.changed`."""
        self._rescues = [future for future in self._rescues if not future.done()]
        busy = [loop for loop in self.desk.slow if not loop.is_idle]
        self.desk.slow = [loop for loop in busy if not self._cut_off(loop)]
        loop = self.desk.steps
        is_slow = (progress := loop.progress) and time.monotonic() > progress[0] + _SLOW
        if self._cut_off(loop):
            self._replace(loop)
        elif is_slow and len(self.desk.slow) < _MOST_SLOW:
            self.desk.slow.append(loop)
            self._replace(loop)

    def _replace(self, loop: StepLoop) -> None:
        loop.retire()
        self.desk.steps = StepLoop(self.desk)
        self.desk.steps.look()

    def _cut_off(self, loop: StepLoop) -> bool:
        """Says whether the loop has run out of time, and is no longer waited for."""
        if not (progress := loop.progress):
            return False
        since, keys = progress
        limit = min(options().STEP_TIMEOUT, _BATCH_TIMEOUT if len(keys) > 1 else float("inf"))
        if time.monotonic() < since + limit:
            return False
        if keys:  # Otherwise it has committed, and a receiver is slow.
            loop.is_cut_off = True
            machine = loop.steps[keys[0]][0].machine
            rescue = self._threads.submit(
                self._rescue, loop.connection, machine, loop.culprit(keys)
            )
            self._rescues.append(rescue)
        return True

    def _rescue(self, connection: Any, machine: str, culprit: UUID | None) -> None:
        try:
            try:
                # Once the job is free, any worker that gets to it first will hang on it again.
                connections[self.desk.db].ensure_connection()
            finally:
                end_transaction(connection)
            if culprit:
                limit = options().STEP_TIMEOUT
                why = f'Its step took more than STATEKIT["STEP_TIMEOUT"], {limit:g} seconds.'
                set_aside(self.desk.db, culprit, why)
            else:
                logger.warning("A batch of %s hung. Its steps will run singly.", machine)
        except Exception as error:
            log_error("Could not set aside a step that hangs", error)
