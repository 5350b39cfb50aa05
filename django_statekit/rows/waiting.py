"""Waiting for a row to reach a state, or for its calls to end.

Any process may take the step, and a send must not pay for announcing it, so waiters poll.
"""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from django.db import connections
from django.db.models import Model, Q
from django.db.models.fields.json import KeyTransform
from django.db.transaction import TransactionManagementError

from django_statekit.charts.snapshot import known_path
from django_statekit.db import clock, select_sql
from django_statekit.db.querysets import all_rows, chunks, write_database
from django_statekit.db.transaction import is_in_transaction
from django_statekit.tables import Entry, Job

from . import baseline
from .bound_machine import BoundMachine
from .locked_row import require_saved
from .state_data import STAMP, own_data

POLL = 0.02  # seconds


class Watch:
    """Follows one row from the version that an instance has."""

    def __init__(self, bound: BoundMachine, instance: Model, paths: Sequence[str]) -> None:
        self.bound, self.model, self.db = bound, type(instance), write_database(instance)
        self.key = require_saved(bound, instance)
        self.paths = [known_path(bound.machine.chart, path) for path in paths]
        data = own_data(bound, instance)
        self.object_id, self.run = bound.object_id(instance), data.get("run")
        self.version = data.get("version", 0)
        value = getattr(instance, bound.field.attname)
        # The row's state, version and stamp at the last look. Unless the instance is already in a
        # wanted state, its own will do for the first.
        self.seen: Any = [] if self._wanted_in(value) else [value, self.version, data.get(STAMP)]
        self.stored: Model | None = None
        self.found: str | None = None

    def look(self, mark: Any) -> bool:
        """`mark` is the row's, from `read_marks`. Says whether a wanted state has been found."""
        if mark == self.seen:
            return False
        stored = self.read()
        entries = all_rows(Entry, self.db).filter(object_id=self.object_id, run=self.run or "")
        entries = entries.filter(version__gt=self.version).order_by("version")
        version = own_data(self.bound, stored).get("version", 0) if stored else None
        if version is not None:
            # The instance is refreshed to this version, so later steps are left for its next wait.
            entries = entries.filter(version__lte=version)
        values = [] if version == self.version else [*entries.values_list("target", flat=True)]
        values += [getattr(stored, self.bound.field.attname)] if stored else []
        self.found = next(filter(None, map(self._wanted_in, values)), None)
        if not (stored or self.found):
            raise self.model.DoesNotExist(  # type: ignore[attr-defined]
                f'{self.model.__name__} {self.key} is no longer in the database "{self.db}".'
            )
        self.seen, self.stored, self.version = mark, stored, version
        return self.found is not None

    def read(self) -> Model | None:
        """The row, unless it has been deleted, even if another now has its key."""
        pk = self.bound.model._meta.pk
        for stored in select_sql.select(self.db, self.model, pk, [self.key], "none")[0]:
            run = own_data(self.bound, stored).get("run")
            self.run = self.run or run
            if run == self.run:
                return stored
        return None

    def _wanted_in(self, value: str | None) -> str | None:
        configuration = self.bound.machine.configurations.parse(value or "")
        active = configuration.paths if configuration else ()
        return next((path for path in self.paths if path in active), None)

    def finish(self, instance: Model) -> str | None:
        if self.stored:
            baseline.merge(instance, self.stored, is_whole=True)
        return self.found


def read_marks(db: str, bound: BoundMachine, keys: Sequence[Any]) -> dict[Any, Any]:
    """For each row that exists, something small that changes with every step."""
    parts = (KeyTransform(key, bound.data_field.name) for key in ("version", STAMP))
    rows = all_rows(bound.model, db).order_by().values_list("pk", bound.name, *parts)
    return {key: mark for chunk in chunks(keys) for key, *mark in rows.filter(pk__in=chunk)}


def refuse_transaction(db: str, method: str) -> None:
    if is_in_transaction(connections[db]):
        raise TransactionManagementError(
            f"{method}() cannot wait inside atomic(): no worker sees the transaction's steps until "
            "it commits. Call it after the block. With ATOMIC_REQUESTS, mark the view "
            "@transaction.non_atomic_requests."
        )


def outside_transaction(db: str, wait: Callable[[], None]) -> None:
    """Wait once workers can see the caller's steps. Virtual time's can at once."""
    if is_in_transaction(connections[db]) and not clock.virtual:
        connections[db].on_commit(wait)
    else:
        wait()


def wait_for(watch: Watch, timeout: timedelta) -> None:
    def is_found() -> bool:
        return watch.look(read_marks(watch.db, watch.bound, [watch.key]).get(watch.key))

    _wait_until(is_found, timeout)


def wait_for_calls(bound: BoundMachine, instance: Model, timeout: timedelta) -> None:
    """Until no invocation is in hand. One that has failed or is parked waits for a person."""
    watch = Watch(bound, instance, ())
    jobs = all_rows(Job, watch.db).filter(object_id=watch.object_id, run=watch.run or "")
    calls = Q(kind=Job.Kind.INVOCATION, abandoned=False)
    calls &= ~Q(status__in=(*Job.FINISHED, Job.Status.FAILED, Job.Status.PARKED))
    # A join that has found an open child may wait for days.
    in_hand = jobs.filter(calls | Q(kind=Job.Kind.JOIN, status=Job.Status.PENDING))
    _wait_until(lambda: not in_hand.exists(), timeout)
    watch.stored = watch.read()
    watch.finish(instance)


def _wait_until(is_over: Callable[[], bool], timeout: timedelta) -> None:
    if clock.advance_virtual:
        clock.advance_virtual(timeout, is_over)
        return
    deadline = time.monotonic() + timeout.total_seconds()
    while not is_over() and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(POLL, left))
