"""Telling a parent that one of its children may no longer be open, without taking its lock.

A notice is a job of the parent's, committed with the child's change. The parent looks at its
children only after that commit, so of two children that finish together, it sees both. A child
cannot tell whether its parent is about to start waiting, so it always leaves one.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import Model

from django_statekit.db import clock, select_sql
from django_statekit.db.querysets import all_rows, chunks
from django_statekit.db.save_hooks import Names
from django_statekit.tables import Job

from .baseline import is_in
from .bound_machine import BoundMachine, machines_of
from .child_relations import Relation
from .locked_row import LockedRow, rows_in_step
from .new_jobs import new_notice
from .pending_writes import PendingWrites
from .state_data import StateData


def relations_of_child(model: type[Model]) -> list[Relation]:
    return [relation for bound in machines_of(model) for relation in bound.parents]


def notify_of_step(row: LockedRow, bound: BoundMachine, before: StateData | None) -> None:
    """Call once a child's step is written. `before` is None if another of its machines took it."""
    for relation in bound.parents:
        name = relation.foreign_key.attname
        was = row.first_read.values.get(name) if row.first_read else None
        if was != getattr(row.instance, name, None):  # An action has given it another parent.
            _add_notice(row.writes, relation, was, row.now)
        was_open = before and relation.is_open(before.value)
        if was_open and not relation.is_open(row.state(bound).value):
            _add_notice(
                row.writes, relation, relation.stored_foreign_key(row.db, row.instance), row.now
            )
    if before and not before.version:
        for creator in rows_in_step():
            if creator is not row:
                creator.created.add((bound, row.key))


def may_leave_parent(instance: Model, table: type[Model], names: Names) -> bool:
    """Whether a save of this table can overwrite a foreign key to a parent."""
    for bound in machines_of(type(instance)):
        for relation in bound.parents:
            if relation.model is table and (names is None or is_in(relation.foreign_key, names)):
                return getattr(instance, table._meta.pk.attname) is not None
    return False


@contextmanager
def notifying_save(instance: Model, table: type[Model], db: str, raw: bool) -> Iterator[None]:
    """Around the save of a table that holds the foreign key. The instance may not know its row."""
    with transaction.atomic(using=db, savepoint=False):
        writes, (stored, now) = PendingWrites(db), _lock(db, table, instance)
        for relation in relations_of_child(type(instance)) if stored else ():
            name = relation.foreign_key.attname
            was = getattr(stored, name, None)
            # A fixture can set the state as well, and takes no step to do it.
            if raw or was != getattr(instance, name, None):
                _add_notice(writes, relation, was, now)
        yield
        writes.flush()


def notify_of_deletion(sender: type[Model], instance: Model, using: str, **signal: Any) -> None:
    """A `pre_delete` receiver, so it runs in the transaction of the DELETE."""
    relations = [
        relation
        for relation in relations_of_child(sender)
        if relation.model is sender._meta.concrete_model
    ]
    if not relations:
        return
    writes, (stored, now) = PendingWrites(using), _lock(using, sender, instance)
    for relation in relations if stored else ():
        if relation.is_open(getattr(stored, relation.child.name)):
            _add_notice(writes, relation, getattr(stored, relation.foreign_key.attname), now)
    writes.flush()


def notify_old_parents(db: str, relations: Iterable[Relation], keys: Sequence[Any]) -> None:
    """Call in the transaction that is about to update the foreign key of these rows."""
    writes = PendingWrites(db)
    for relation in relations:
        select_sql.lock_database(db, relation.model)
        rows = all_rows(relation.model, db).select_for_update().order_by("pk")
        values: set[Any] = set()
        for chunk in chunks(sorted(map(relation.model._meta.pk.to_python, keys))):
            locked = rows.filter(pk__in=chunk)
            values.update(locked.values_list(relation.foreign_key.attname, flat=True))
        now = clock.read(db)
        for value in values:
            _add_notice(writes, relation, value, now)
    writes.flush()


def _lock(db: str, model: type[Model], instance: Model) -> tuple[Model | None, datetime]:
    pk = model._meta.pk
    found, now = select_sql.select(db, model, pk, [getattr(instance, pk.attname)], "wait")
    return next(iter(found), None), now


def _add_notice(writes: PendingWrites, relation: Relation, foreign_key: Any, now: datetime) -> None:
    if object_id := relation.parent_id(writes.db, foreign_key):
        name = relation.join.definition.relation
        writes.add_notice(new_notice(writes.db, relation.parent, object_id, name, now))


def take_notices(row: LockedRow, bound: BoundMachine) -> dict[str, datetime]:
    """Remove a locked parent's notices, and return the time of each relation's latest."""
    notices = all_rows(Job, row.db).filter(
        object_id=row.state(bound).object_id, run="", machine=bound.label, kind=Job.Kind.NOTICE
    )
    with row.writes.own_queries():
        found = list(notices.order_by("created_at").values_list("id", "name", "created_at"))
    for job_id, _, _ in found:
        row.writes.drop_job(job_id)
        row.jobs[job_id] = None
    return {relation: created_at for _, relation, created_at in found}
