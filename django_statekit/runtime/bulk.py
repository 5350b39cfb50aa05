"""Working through a queryset in key order, a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db.models import Model, QuerySet

from django_statekit import metrics
from django_statekit.charts.errors import EventRefused

from .batches import Batch
from .binding import Binding
from .commit import complete
from .paging import key_chunks
from .row import LockedRow, is_in_step, row_in_step
from .sending import Command


@dataclass
class BulkResult:
    """`refused` and `failed` hold each row's error by its primary key."""

    applied: int = 0
    refused: dict[Any, EventRefused] = field(default_factory=dict)
    failed: dict[Any, Exception] = field(default_factory=dict)


def send_to_all(
    rows: QuerySet[Any], command: Command, progress: Callable[[BulkResult], object] | None
) -> BulkResult:
    if rows.query.is_sliced:
        raise TypeError("Cannot send to a slice, since the filter is checked again under the lock.")
    binding = command.binding
    rows = rows.all()
    rows._for_write = True  # type: ignore[attr-defined]
    rows = rows.using(rows.db)
    key = binding.model._meta.pk.attname

    def still_matching(locked: list[Any]) -> list[Any]:
        if not rows.query.where:
            return locked
        between = rows.filter(**{f"{key}__gte": locked[0], f"{key}__lte": locked[-1]})
        matching = set(between.values_list(key, flat=True).order_by())
        return [row_key for row_key in locked if row_key in matching]

    def deliver_unless_stepping(row: LockedRow) -> object:
        outermost = row_in_step(row.db, binding, row.instance)
        return command.deliver(row) if outermost is row else outermost

    work = deliver_unless_stepping if is_in_step() else command.deliver
    batch = Batch(rows.db, binding, rows.model, work, still_matching)
    result = BulkResult()
    for chunk in key_chunks(rows, key):
        for row_key, outcome in batch.run(chunk).items():
            if isinstance(outcome, EventRefused):
                result.refused[row_key] = outcome.with_traceback(None)
                metrics.refusal(binding.machine.name, outcome.code)
            elif isinstance(outcome, Exception):
                result.failed[row_key] = outcome
            else:
                if isinstance(outcome, LockedRow):
                    # This was called from one of that row's own steps.
                    outcome.queue(command.deliver_or_raise)
                result.applied += 1
        if progress:
            progress(result)
    return result


def complete_all(
    db: str, binding: Binding, model: type[Model], keys: Sequence[Any]
) -> Iterator[tuple[Any, LockedRow | Exception]]:
    """Start or repair rows. Yields each key with its row as it was left, or with its error."""

    def work(row: LockedRow) -> LockedRow:
        complete(row, binding)
        return row

    return Batch(db, binding, model, work).run_in_chunks(keys)
