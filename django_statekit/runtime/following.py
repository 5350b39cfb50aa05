"""Setting `At` timers from the values that a save or an update has just stored."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from django.db.models import Model

from django_statekit.charts.errors import Stranded

from .batches import Batch
from .binding import Binding
from .commit import complete
from .record import own_data
from .row import LockedRow, lock_row, row_in_step


def follow_save(db: str, binding: Binding, instance: Model) -> None:
    if row := row_in_step(db, binding, instance):
        if row.instance is not instance:  # A step sees to what is saved through its own instance.
            row.queue(partial(_rearm, binding=binding))
        return
    with lock_row(db, binding, type(instance), binding.key_of(instance)) as row:
        is_current = binding.data_field.attname in vars(instance) and (
            _step_of(binding, instance) == _step_of(binding, row.instance)
        )
        _rearm(row, binding)
    row.writes.flush()
    if is_current:
        row.copy_to(instance)


def follow_update(db: str, binding: Binding, model: type[Model], keys: Sequence[Any]) -> None:
    def work(row: LockedRow) -> None:
        outermost = row_in_step(db, binding, row.instance)
        if outermost and outermost is not row:
            outermost.queue(partial(_rearm, binding=binding))
        else:
            _rearm(row, binding)

    for _, outcome in Batch(db, binding, model, work).run_in_chunks(keys):
        if isinstance(outcome, Exception):
            raise outcome


def _step_of(binding: Binding, instance: Model) -> tuple[Any, Any]:
    data = own_data(binding, instance)
    return data.get("run"), data.get("version")


def _rearm(row: LockedRow, binding: Binding) -> None:
    with suppress(Stranded):
        complete(row, binding)
