"""Transition counts and time in state, from one grouped query over a machine's history."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from math import ceil
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import (
    BinaryField,
    CharField,
    Count,
    F,
    Func,
    Max,
    Min,
    QuerySet,
    UUIDField,
    Value,
)
from django.db.models.functions import Cast, Floor, Ln, Replace

from django_statekit.charts.machine import DROPPED
from django_statekit.charts.nodes import INTERNAL
from django_statekit.facade import DISCARDED, RETRIED, BoundMachine
from django_statekit.tables import Entry

# Sorting every stay would be slow, and MySQL and SQLite have no percentiles. Stays are counted in
# bands that are each 2% wider than the last instead.
_BANDS_PER_E = 50
_SHORTEST = 0.001
_KEY_BYTES = 500  # MySQL treats a string of over 512 as it does a text column.
# History also records what became of jobs and of deferred events.
_NOT_TRANSITIONS = (RETRIED, DISCARDED, DROPPED, f"{INTERNAL}compensate.", f"{INTERNAL}abandon.")


class Band(NamedTuple):
    stays: int
    shortest: float
    longest: float


class StaySummary(NamedTuple):
    stays: int
    median: float
    p95: float


class Activity(NamedTuple):
    transitions: Counter[tuple[str, str, str]]  # by source, event and target
    stays: dict[str, StaySummary]  # by stored value


def entries_of(bound: BoundMachine, rows: QuerySet[Any], since: datetime | None) -> QuerySet[Entry]:
    """If `rows` is filtered, as for a tenant, the history of other rows is left out."""
    entries = Entry.objects.using(rows.db).filter(machine=bound.label).exclude(deferred=True)
    if since:
        entries = entries.filter(created_at__gte=since)
    if not rows.query.where and rows.model._meta.concrete_model is bound.model:
        return entries
    connection, pk = connections[rows.db], bound.model._meta.pk
    key: Any = F(pk.attname)
    object_id: Any = F("object_id")
    is_uuid = isinstance(getattr(pk, "target_field", pk), UUIDField)
    if connection.vendor == "postgresql":
        key = Cast(key, CharField())
    elif is_uuid and not connection.features.has_native_uuid_field:
        object_id = Replace(object_id, Value("-"))
    return entries.alias(key=object_id).filter(key__in=rows.values(statekit_key=key))


def _groups(entries: QuerySet[Entry]) -> Iterable[tuple[Any, ...]]:
    """Source, event, target and band, then the count and the shortest and longest stay."""
    step = ("source", "event", "target")

    def grouped_by(*columns: Any) -> Iterable[tuple[Any, ...]]:
        band = Floor(Ln(F("stayed") + _SHORTEST) * _BANDS_PER_E)
        figures = {"count": Count("*"), "shortest": Min("stayed"), "longest": Max("stayed")}
        return entries.values_list(*columns, band).annotate(**figures)

    if connections[entries.db].vendor == "mysql":
        # MySQL groups text columns on disk, but one short string of bytes in memory.
        joined = "CONVERT(CONCAT_WS(CHAR(0 USING utf8mb4), %(expressions)s) USING utf8mb4)"
        template = f"SUBSTR(CAST({joined} AS BINARY), 1, {_KEY_BYTES})"
        groups = list(grouped_by(Func(*step, template=template, output_field=BinaryField())))
        if all(len(key) < _KEY_BYTES for key, *_ in groups):
            return [(*key.decode().split("\0"), *figures) for key, *figures in groups]
    return grouped_by(*step)


def activity(entries: QuerySet[Entry]) -> Activity:
    transitions: Counter[tuple[str, str, str]] = Counter()
    bands: dict[str, dict[float, list[Band]]] = defaultdict(lambda: defaultdict(list))
    for source, event, target, band, count, shortest, longest in _groups(entries):
        if source != target or not event.startswith(_NOT_TRANSITIONS):
            transitions[source, event, target] += count
        if band is not None:
            bands[source][band].append(Band(count, shortest, longest))
    stays = {}
    for source, found in bands.items():
        ordered = [_merged(found[band]) for band in sorted(found)]
        total = sum(band.stays for band in ordered)
        middle = (
            _stay_at_rank(ordered, (total + 1) // 2) + _stay_at_rank(ordered, total // 2 + 1)
        ) / 2
        stays[source] = StaySummary(total, middle, _stay_at_rank(ordered, ceil(total * 95 / 100)))
    return Activity(transitions, stays)


def _merged(bands: Iterable[Band]) -> Band:
    stays, shortest, longest = zip(*bands, strict=True)
    return Band(sum(stays), min(shortest), max(longest))


def _stay_at_rank(bands: list[Band], rank: int) -> float:
    """The stay at a rank from 1, taking those in a band to be evenly spread."""
    for band in bands:
        if rank <= band.stays:
            break
        rank -= band.stays
    return band.shortest + (band.longest - band.shortest) * (rank - 1) / max(band.stays - 1, 1)
