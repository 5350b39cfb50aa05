"""A machine's two columns after a step or a repair, with the jobs that go with them."""

from django_statekit.changes.paths import entered_key
from django_statekit.charts.errors import Unstorable
from django_statekit.charts.snapshot import Result
from django_statekit.query_caches import invalidate_row

from .bound_machine import BoundMachine
from .locked_row import LockedRow
from .new_jobs import update_jobs
from .save_row import save_step
from .state_data import StateData, to_data


def next_state(
    row: LockedRow, bound: BoundMachine, before: StateData, result: Result, version: int
) -> StateData:
    snapshot, now = result.snapshot, row.now.timestamp()
    value, entered, again = snapshot.configuration.value, {}, set(result.entered)
    for node in snapshot.configuration.nodes:
        key = entered_key(node.path)
        entered[key] = now if node in again else before.entered.get(key, now)
    room = bound.field.max_length
    if room and len(value) > room:
        raise Unstorable(
            f'{row} would be in "{value}", which is longer than the max_length of '
            f"{room}. Raise it on the StateField."
        )
    identity = (before.run, before.object_id, before.model)
    after = StateData(*identity, version, before.inserted, value, entered, before.jobs, snapshot)
    if result.stopped or result.timers or result.invocations or result.outputs or result.messages:
        update_jobs(row, bound, before, after, result)
    return after


def write_state(
    row: LockedRow, bound: BoundMachine, state: StateData, *, is_transition: bool
) -> None:
    data = to_data(bound, state)
    before, row.states[bound] = row.state(bound), state
    save_step(row, bound, state.value, data, is_transition)
    invalidate_row(row.db, row.instance, {bound.field.attname: before.value})
