"""Putting a row in a state with no guard or action."""

from dataclasses import replace
from typing import Any

from django_statekit.charts import adopt_and_force
from django_statekit.charts.errors import Stranded
from django_statekit.charts.names import plain
from django_statekit.charts.snapshot import known_path
from django_statekit.tables import Entry

from . import state_data
from .access import identify
from .bound_machine import BoundMachine
from .history_entries import Cause
from .locked_row import LockedRow
from .send import checked_reason
from .write_step import fit_to_chart, write_step


def force(
    row: LockedRow,
    bound: BoundMachine,
    state: str,
    actor: Any,
    reason: str,
    *,
    settle: bool = True,
    context: Any = None,
) -> Entry:
    machine = bound.machine
    value = "|".join(known_path(machine.chart, path) for path in str(plain(state)).split("|"))
    try:
        row.state(bound)
    except Stranded:
        # Its old state is gone, so treat it as already standing in the new one.
        stranded = getattr(row.instance, bound.field.attname)
        row.states[bound] = replace(state_data.read(bound, row.instance, value), value=stranded)
    else:
        fit_to_chart(row, bound, settle=False)
    old = row.state(bound).snapshot
    if context is not None:
        context = machine.context_codec.parse(context)[0]
        old = old.replace(context=context)
    result = adopt_and_force.force(
        machine, old, value, settle=settle, instance=row.instance, actor=actor, now=row.now
    )
    cause = Cause(adopt_and_force.FORCED, identify(actor), reason=checked_reason("force", reason))
    entry = write_step(row, bound, result, cause)
    fit_to_chart(row, bound)
    return entry
