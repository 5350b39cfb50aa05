"""Setting `At` timers from the values that a save or an update has just stored."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from django.db.models import Model

from django_statekit.charts.errors import Stranded

from .batches import Batch
from .bound_machine import BoundMachine
from .locked_row import LockedRow, locked, row_in_step
from .state_data import own_data
from .write_step import fit_to_chart


def follow_save(db: str, bound: BoundMachine, instance: Model) -> None:
    if row := row_in_step(db, bound, instance):
        if row.instance is not instance:  # A step sees to what is saved through its own instance.
            row.queue(partial(_rearm, bound=bound))
        return
    with locked(db, bound, type(instance), bound.key_of(instance)) as row:
        is_current = bound.data_field.attname in vars(instance) and (
            _step_of(bound, instance) == _step_of(bound, row.instance)
        )
        _rearm(row, bound)
    if is_current:
        row.copy_to(instance)


def follow_update(db: str, bound: BoundMachine, model: type[Model], keys: Sequence[Any]) -> None:
    work = partial(_rearm, bound=bound)
    for _, outcome in Batch(db, bound, model, work).run_in_chunks(keys):
        if isinstance(outcome, Exception):
            raise outcome


def _step_of(bound: BoundMachine, instance: Model) -> tuple[Any, Any]:
    data = own_data(bound, instance)
    return data.get("run"), data.get("version")


def _rearm(row: LockedRow, bound: BoundMachine) -> None:
    with suppress(Stranded):
        fit_to_chart(row, bound)
