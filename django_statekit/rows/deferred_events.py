"""What a row adds to the events that its states defer. `apply_deferred` applies them."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from django.apps import apps
from django.db import router, transaction
from django.db.models import QuerySet

from django_statekit.charts.actors import Actor, as_sent, identify
from django_statekit.charts.snapshot import DeferredEvent, Snapshot
from django_statekit.charts.storage import dump_deferred
from django_statekit.charts.values import conceal, decode
from django_statekit.db.querysets import all_rows, pages
from django_statekit.lifecycle import hooks, rules
from django_statekit.logs import log_error
from django_statekit.tables import Job

from .bound_machine import BoundMachine, all_machines
from .locked_row import LockedRow
from .new_jobs import new_job
from .pending_writes import PendingWrites


class WaitingEvent(NamedTuple):
    """A deferred event as history would show it, with its secrets masked."""

    event: str
    payload: Any
    actor: Actor | None
    reason: str
    created_at: datetime


def waiting_events(snapshot: Snapshot) -> list[WaitingEvent]:
    return [
        WaitingEvent(event, decode(conceal(payload)), actor if actor.kind else None, reason, at)
        for event, payload, actor, reason, at, _ in snapshot.deferred
    ]


def with_stored_actors(snapshot: Snapshot, reason: str) -> Snapshot:
    """`reason` is for the events that this step has deferred."""
    deferred = tuple(
        each
        if isinstance(each.actor, Actor)
        else each._replace(actor=identify(each.actor), reason=reason)
        for each in snapshot.deferred
    )
    return snapshot.replace(deferred=deferred)


def find_actor(row: LockedRow, actor: Actor) -> Any:
    """The sender as they are now. One who has been deleted stays an `Actor`."""
    if actor.kind == "anonymous" and apps.is_installed("django.contrib.auth"):
        from django.contrib.auth.models import AnonymousUser

        return AnonymousUser()
    try:
        model = apps.get_model(actor.kind)
    except (LookupError, ValueError):
        return as_sent(actor)
    rows = all_rows(model, router.db_for_write(model, instance=row.instance))
    with row.writes.own_queries():
        return (actor.key and rows.filter(pk=actor.key).first()) or actor


def add_failed_job(
    row: LockedRow, bound: BoundMachine, deferred: DeferredEvent, error: Exception
) -> None:
    data = dump_deferred(deferred)
    job = new_job(row, bound, row.state(bound), Job.Kind.EVENT, deferred.event, row.now, data=data)
    vars(job).update(rules.release_raised(job.state, error)._asdict())
    row.writes.add_job(job)
    log_error(f"The {job} raised, and has failed", error)
    hooks.step_raised(f"the deferred {job}", error)


def forget_sender(db: str, kind: str, key: str) -> None:
    """Blank a person on the events that wait in rows, and on those that have failed."""

    def blank(stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {"actor": [kind, "", ""]} if stored["actor"][:2] == [kind, key] else stored

    for bound in all_machines():
        defers = any(node.deferred for node in bound.machine.chart.nodes.values())
        if defers and router.allow_migrate_model(db, bound.model):
            column = bound.data_field.name
            rows = all_rows(bound.model, db).filter(**{f"{column}__has_key": "deferred"})
            _rewrite(
                rows, column, lambda data: data | {"deferred": [*map(blank, data["deferred"])]}
            )
    _rewrite(all_rows(Job, db).filter(lane=Job.Lane.STEPS, kind=Job.Kind.EVENT), "data", blank)


def _rewrite(rows: QuerySet[Any], column: str, change: Callable[[Any], Any]) -> None:
    """Lock and write only the rows whose JSON this changes, one at a time."""
    for page in pages(rows, [rows.model._meta.pk.attname], column):
        for key in [key for key, data in page if change(data) != data]:
            with transaction.atomic(using=rows.db):
                writes = PendingWrites(rows.db)
                for data in rows.filter(pk=key).select_for_update().values_list(column, flat=True):
                    writes.change(rows.model, key, {column: change(data)})
                writes.flush()
