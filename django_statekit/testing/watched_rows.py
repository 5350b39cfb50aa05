"""What a run can see in the database: the rows that have taken part, their steps, and the jobs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from django.db.models import Model

from django_statekit.db import select_sql
from django_statekit.db.clock import history_time
from django_statekit.db.querysets import write_database
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label, machines_of
from django_statekit.tables import Entry, Job

T = TypeVar("T", Entry, Job)

_CALLS = (Job.Kind.INVOCATION, Job.Kind.COMPENSATION, Job.Kind.OUTPUT, Job.Kind.MESSAGE)


@dataclass
class WatchedRow:
    """One machine on one row. `name` is the same in every run, which a key is not."""

    name: str
    db: str
    model: type[Model]
    bound: BoundMachine
    object_id: str
    value: str
    visits: Counter[str] = field(default_factory=Counter)
    deferred: set[str] = field(default_factory=set)

    def load(self) -> Model | None:
        pk, key = self.bound.model._meta.pk, self.bound.key_from(self.object_id)
        return next(iter(select_sql.select(self.db, self.model, pk, [key], "none")[0]), None)


class WatchedJob(NamedTuple):
    row: str
    kind: str
    name: str
    status: str
    effect: str
    attempts: int
    due_at: datetime | None

    def has_work(self, now: datetime) -> bool:
        if self.status in (Job.Status.FAILED, Job.Status.PARKED):
            return False
        if self.kind in _CALLS:
            return True  # One that waits for a limit has no due time.
        return self.status != Job.Status.WAITING and self.due_at is not None and self.due_at <= now

    def is_in_hand(self, now: datetime) -> bool:
        """A failed call that may have taken effect is in an operator's hands."""
        return self.has_work(now) or (self.kind == Job.Kind.INVOCATION and bool(self.effect))


class WatchedRows:
    """The explored row, and every other that is created or takes a step after `start`."""

    def __init__(self, databases: Sequence[str], start: datetime) -> None:
        self._databases = databases
        self._start = start
        self._seen = {entry.id for db in databases for entry in _entries_at(db, start)}
        self._numbers: dict[tuple[str, type[Model]], dict[str, int]] = {}
        self.rows: dict[tuple[str, str, str], WatchedRow] = {}
        self.own: list[WatchedRow] = []
        self.jobs: list[WatchedJob] = []

    def add_own(self, instance: Model) -> None:
        db, model = write_database(instance), type(instance)
        for bound in machines_of(model):
            self.own.append(row := self._row(db, bound, bound.object_id(instance), is_own=True))
            row.model = model
        self.look(self._start)
        stored = self.own[0].load()
        for row in self.own:
            row.value = getattr(stored, row.bound.field.attname, None) or ""

    def _row(self, db: str, bound: BoundMachine, key: str, is_own: bool = False) -> WatchedRow:
        if (db, bound.label, key) not in self.rows:
            numbers = self._numbers.setdefault((db, bound.model), {})
            number = numbers.setdefault(key, len(numbers) + 1)
            name = bound.model.__name__
            if len(machines_of(bound.model)) > 1:
                name += f".{bound.name}"
            name = name if is_own else f"{name} {number}"
            row = WatchedRow(name, db, bound.model, bound, key, "")
            self.rows[db, bound.label, key] = row
        return self.rows[db, bound.label, key]

    def look(self, now: datetime) -> list[tuple[WatchedRow, str]]:
        """Catch up with the database. Returns each row that moved, with the state it moved to.

        Call it before the clock moves on, since it finds new steps by their time.
        """
        moved = [step for db in self._databases for step in self._new_steps(db, now)]
        self.jobs = [job for db in self._databases for job in self._jobs(db)]
        return moved

    def _new_steps(self, db: str, now: datetime) -> Iterator[tuple[WatchedRow, str]]:
        for entry in _entries_at(db, now):
            if entry.id in self._seen or (bound := machine_by_label(entry.machine)) is None:
                continue
            self._seen.add(entry.id)
            row = self._row(db, bound, entry.object_id)
            (row.deferred.add if entry.deferred else row.deferred.discard)(entry.event)
            if row.value != entry.target:
                row.value = entry.target
                row.visits[row.value] += 1
                yield row, row.value

    def _jobs(self, db: str) -> Iterator[WatchedJob]:
        keys = {row.object_id for row in self.rows.values() if row.db == db}
        for job in _select(db, Job, "object_id", list(keys)) if keys else ():
            row = self.rows.get((db, job.machine, job.object_id))
            if row and job.status not in Job.FINISHED:
                yield WatchedJob(
                    row.name, job.kind, job.name, job.status, job.effect, job.attempts, job.due_at
                )


def _entries_at(db: str, now: datetime) -> list[Entry]:
    return _select(db, Entry, "created_at", [history_time(now)])


def _select(db: str, table: type[T], column: str, values: list[Any]) -> list[T]:
    """Oldest first. Querysets would take a third of the time of a run."""
    field: Any = table._meta.get_field(column)
    return sorted(select_sql.select(db, table, field, values, "none")[0], key=attrgetter("id"))
