"""Starting or adopting a row, and fitting its timers and calls to today's chart and fields."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime

from django_statekit.changes.paths import entered_key
from django_statekit.charts import adopt_and_force
from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.errors import Unstorable
from django_statekit.charts.machine import CREATED
from django_statekit.charts.snapshot import Result, missing_joins

from . import new_invocations
from .access import NOBODY, identify
from .bound_machine import BoundMachine
from .history_entries import Cause
from .locked_row import LockedRow
from .state_data import StateData
from .write_state import next_state, write_state

_ID_LENGTH = 255


def fit(
    row: LockedRow,
    bound: BoundMachine,
    settle: bool,
    drop: Collection[str],
    calls: new_invocations.LastCalls | None,
) -> Iterator[tuple[Result, Cause]]:
    """Yields the steps that this takes. The caller writes each before it asks for the next."""
    machine, state = bound.machine, row.state(bound)
    snapshot = state.snapshot
    configuration = snapshot.configuration
    if not state.version:
        if len(state.object_id) > _ID_LENGTH:
            raise Unstorable(f"The key of {row} is longer than the limit of {_ID_LENGTH}.")
        if state.inserted and configuration is machine.configurations.initial:
            result = machine.start(instance=row.instance, now=row.now)
            yield result, Cause(CREATED, NOBODY)
            return
    column = getattr(row.instance, bound.field.attname)
    moved = not state.version or not column == state.value == configuration.value
    if (
        adopt_and_force.has_its_timers(snapshot)
        and not moved
        and not drop
        and not new_invocations.is_asked(snapshot)
        and not (configuration.done and state.jobs)
        and not bound.deadline_fields
        and not (machine.chart.joins and missing_joins(snapshot))
    ):
        return
    entered = {key[1:]: datetime.fromtimestamp(at, UTC) for key, at in state.entered.items()}
    fitted, start = new_invocations.take(row, bound, calls)
    result = adopt_and_force.fit_snapshot(
        machine, fitted, entered, row.instance, row.now, drop=drop, start=start
    )
    if moved:
        event = CREATED if state.inserted and not state.version else adopt_and_force.ADOPTED
        yield result, Cause(event, NOBODY)
        if settle and (settled := _settle(row, bound, state)):
            yield settled, Cause(adopt_and_force.SETTLED, identify(SYSTEM))
    elif (
        result.snapshot.timers != snapshot.timers
        or result.snapshot.ticks != snapshot.ticks
        or result.invocations
        or result.stopped
        or fitted.unknown != snapshot.unknown
    ):
        write_state(
            row,
            bound,
            next_state(row, bound, state, result, state.version),
            is_transition=False,
        )


def _settle(row: LockedRow, bound: BoundMachine, before: StateData) -> Result | None:
    row.reload_if_stale()
    snapshot = row.state(bound).snapshot
    new = [n for n in snapshot.configuration.nodes if entered_key(n.path) not in before.entered]
    return adopt_and_force.settle(bound.machine, snapshot, new, row.instance, row.now)
