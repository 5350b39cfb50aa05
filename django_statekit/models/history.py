"""Asking history where rows were, and taking a person out of it."""

from datetime import date, datetime, time
from typing import Any

from django.conf import settings
from django.db.models import CharField, F, IntegerField, OuterRef, QuerySet, Subquery, TextField
from django.db.models.fields.json import KeyTextTransform
from django.db.models.functions import Cast, Coalesce
from django.utils import timezone

from django_statekit.db.clock import history_time
from django_statekit.db.querysets import all_rows, chunks
from django_statekit.jobs.databases import candidate_databases, is_served
from django_statekit.rows.access import identify
from django_statekit.rows.bound_machine import BoundMachine
from django_statekit.rows.deferred_events import forget_sender
from django_statekit.tables import Entry, RenamedState


def state_at(entries: QuerySet[Entry], moment: Any) -> QuerySet[Any]:
    """The one value, if any, that a row's entries give for a moment, under today's names."""
    renamed = RenamedState.objects.filter(
        machine=OuterRef("machine"), stored=OuterRef("target"), until__gte=OuterRef("created_at")
    )
    today = Subquery(renamed.order_by("until", "id").values("today")[:1])
    last = entries.filter(created_at__lte=moment).order_by("-version")
    return last.values_list(Coalesce(today, "target"), flat=True)[:1]


def state_of_each_row_at(bound: BoundMachine, moment: Any) -> Subquery:
    def from_data(key: str) -> KeyTextTransform:
        return KeyTextTransform(key, OuterRef(bound.data_field.name))

    pk = bound.model._meta.pk
    column = pk
    while column.remote_field:
        column = column.target_field  # type: ignore[attr-defined]
    object_id: Any = OuterRef(pk.attname)
    if isinstance(column, IntegerField):
        object_id = _Digits(object_id, CharField())
    elif not isinstance(column, CharField) or column.db_collation:
        # The databases would spell or compare other keys, such as UUIDs, in their own ways.
        object_id = from_data("row")
    entries = Entry.objects.filter(object_id=object_id, run=from_data("run"))
    moment = OuterRef(moment.name) if isinstance(moment, F) else as_moment(moment)  # type: ignore[attr-defined]
    return Subquery(state_at(entries, moment), output_field=TextField())


class _Digits(Cast):
    def as_mysql(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        # A cast has the connection's collation, which may clash. CONCAT takes the column's.
        return self.as_sql(compiler, connection, template="CONCAT(%(expressions)s)")


def as_moment(moment: date) -> datetime:
    """A date stands for its start, and a naive time is local, as in a filter."""
    if not isinstance(moment, date):
        raise TypeError(f"History is asked about a datetime or a date, not {moment!r}.")
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time.min)
    if timezone.is_aware(moment):
        return history_time(moment)
    return timezone.make_aware(moment) if settings.USE_TZ else moment


def forget_actor(actor: Any) -> int:
    """Blank a person's label and key on every database. Returns how many entries had them."""
    kind, key, _ = identify(actor)
    if not key or getattr(actor, "pk", key) is None:
        raise ValueError(
            f"forget_actor() cannot tell who {actor!r} was. Pass a user or a name. For a user who "
            "has been deleted, pass User(pk=...)."
        )
    count = 0
    for db in filter(is_served, candidate_databases()):
        forget_sender(db, kind, key)  # first, since releasing an event writes an entry
        entries = all_rows(Entry, db)
        found = entries.filter(actor_kind=kind, actor_key=key).values_list("id", "actor_key")
        # Compared again, since MySQL ignores case.
        for ids in chunks([entry_id for entry_id, stored in found if stored == key]):
            # The request's hash covers the key, and could be matched against every user's.
            count += entries.filter(id__in=ids).update(
                actor_key="", actor_label="", request_hash=""
            )
    return count
