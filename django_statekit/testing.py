"""Helpers for a project's own tests."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from django.db import connections
from django.db.models import Model
from django.test.testcases import DatabaseOperationForbidden, TestCase

from .charts.definition import SYSTEM
from .db import clock
from .db.querysets import write_database
from .db.transaction import callback_count, drop_callbacks
from .executor.virtual_clock import VirtualClock
from .jobs import worker
from .jobs.databases import candidate_databases, is_served
from .rows.bound_machine import machine_of
from .rows.force import force
from .rows.locked_row import run_or_queue
from .tables import Job

__all__ = ["place", "virtual_time"]

M = TypeVar("M", bound=Model)


class _Jobs:
    """The jobs of every database that the test may use, as work for a virtual clock."""

    def __init__(self) -> None:
        self.databases = []
        for db in candidate_databases():
            with suppress(DatabaseOperationForbidden):
                connections[db].cursor().close()
                if is_served(db):
                    self.databases.append(db)

    def next_due(self) -> datetime | None:
        times = (worker.next_due(db, lane) for db in self.databases for lane in Job.Lane.values)
        return min(filter(None, times), default=None)

    def run_due(self) -> None:
        for db in self.databases:
            # A test's transaction never commits, but a worker's would have.
            earlier = callback_count(connections[db])
            with TestCase.captureOnCommitCallbacks(using=db, execute=True):
                worker.run_round(db)
            drop_callbacks(connections[db], keep=earlier)


@contextmanager
def virtual_time(start: datetime | None = None) -> Iterator[VirtualClock]:
    """Stop the machines' clock. `advance()` runs whatever falls due, in order, with no broker."""
    virtual, outer = VirtualClock(start or (clock.virtual and clock.virtual())), clock.virtual
    virtual.attach(_Jobs())
    outer_advance = clock.advance_virtual
    clock.virtual, clock.advance_virtual = virtual.now, virtual.advance
    try:
        yield virtual
    finally:
        clock.virtual, clock.advance_virtual = outer, outer_advance


def place(instance: M, state: str, *, context: Any = None, field: str | None = None) -> M:
    """Put a stored row in a state with its timers and invocations, running no guard or action."""
    bound = machine_of(type(instance), field)
    work = partial(
        force,
        bound=bound,
        state=state,
        actor=SYSTEM,
        reason="Placed by a test.",
        settle=False,
        context=context,
    )
    run_or_queue(write_database(instance), bound, instance, work)
    return instance
