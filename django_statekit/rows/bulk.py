"""Working through a queryset in key order, a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db.models import Model, QuerySet

from django_statekit import metrics
from django_statekit.charts.errors import EventRefused
from django_statekit.db.querysets import for_writing, key_chunks, without_peer_conditions
from django_statekit.query_caches import uncached
from django_statekit.tables import Entry

from .batches import Batch
from .bound_machine import BoundMachine
from .locked_row import LockedRow
from .send import SendRequest
from .write_step import fit_unless_stranded


@dataclass
class BulkResult:
    """`refused` and `failed` hold each row's error by its primary key.

    `deferred` is how many of the `applied` have stored the event for later.
    """

    applied: int = 0
    refused: dict[Any, EventRefused] = field(default_factory=dict)
    failed: dict[Any, Exception] = field(default_factory=dict)
    deferred: int = 0


def send_to_all(
    rows: QuerySet[Any], request: SendRequest, progress: Callable[[BulkResult], object] | None
) -> BulkResult:
    result = BulkResult()
    for outcomes in send_in_chunks(rows, request):
        for key, outcome in outcomes.items():
            if isinstance(outcome, EventRefused):
                result.refused[key] = outcome.with_traceback(None)
            elif isinstance(outcome, Exception):
                result.failed[key] = outcome
            else:
                result.applied += 1
                result.deferred += isinstance(outcome, Entry) and bool(outcome.deferred)
        if progress:
            progress(result)
    return result


def send_in_chunks(rows: QuerySet[Any], request: SendRequest) -> Iterator[dict[Any, object]]:
    """For each chunk, each row's entry or error by its key. One that has left `rows` has none."""
    if rows.query.is_sliced:
        raise TypeError("Cannot send to a slice, since the filter is checked again under the lock.")
    bound, rows = request.bound, for_writing(rows)
    key, recheck = bound.model._meta.pk.attname, without_peer_conditions(rows)

    def still_matching(locked: list[Any]) -> list[Any]:
        if not recheck.query.where:
            return locked
        between = recheck.filter(**{f"{key}__gte": locked[0], f"{key}__lte": locked[-1]})
        matching = set(uncached(between).values_list(key, flat=True))
        return [row_key for row_key in locked if row_key in matching]

    batch = Batch(rows.db, bound, rows.model, request.deliver, still_matching)
    # A project's own transaction may mend a deferred constraint later. An outside caller cannot.
    batch.checks_deferred = request.external
    for chunk in key_chunks(rows, key):
        outcomes = batch.run(chunk)
        for outcome in outcomes.values():
            if isinstance(outcome, EventRefused):
                metrics.refusal(bound.machine.name, outcome.code)
        yield outcomes


def fit_all(
    db: str, bound: BoundMachine, model: type[Model], keys: Sequence[Any]
) -> Iterator[tuple[Any, LockedRow]]:
    """Start or adopt rows and move their deadlines. Yields each key with its row as it was left."""

    def work(row: LockedRow) -> LockedRow:
        fit_unless_stranded(row, bound)
        return row

    for key, outcome in Batch(db, bound, model, work).run_in_chunks(keys):
        if isinstance(outcome, Exception):
            raise outcome
        if outcome:  # or else it is queued behind a step of that row
            yield key, outcome
