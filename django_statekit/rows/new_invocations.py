"""Invocations that an `AddInvocation` has asked a waiting row to start."""

from collections.abc import Sequence

from django_statekit.changes.paths import entered_key
from django_statekit.changes.work import TO_START
from django_statekit.charts.nodes import owner_of
from django_statekit.charts.snapshot import Snapshot
from django_statekit.db.querysets import all_rows
from django_statekit.tables import Job

from .bound_machine import BoundMachine
from .locked_row import LockedRow

LastCalls = dict[tuple[str, str], float]  # when a job was last made, by the row's run and its name


def last_calls(db: str, bound: BoundMachine, object_ids: Sequence[str]) -> LastCalls:
    jobs = all_rows(Job, db).filter(machine=bound.label, object_id__in=object_ids)
    jobs = jobs.exclude(status=Job.Status.ABANDONED, attempts=0)  # cancelled before it ran
    found = jobs.order_by("created_at").values_list("run", "name", "created_at")
    return {(run, name): at.timestamp() for run, name, at in found}


def is_asked(snapshot: Snapshot) -> bool:
    return bool(snapshot.unknown and TO_START in snapshot.unknown.keys)


def take(
    row: LockedRow, bound: BoundMachine, calls: LastCalls | None
) -> tuple[Snapshot, list[str]]:
    """The snapshot without the requests that this chart can answer, and what to start."""
    state, known = row.state(bound), bound.machine.chart.invocations
    snapshot = state.snapshot
    if not (snapshot.unknown and is_asked(snapshot)):
        return snapshot, []
    keys = dict(snapshot.unknown.keys)
    active = snapshot.configuration.paths
    asked = [n for n, wanted in keys.pop(TO_START).items() if wanted and owner_of(n) in active]
    if for_newer_code := {name: True for name in asked if name not in known}:
        keys[TO_START] = for_newer_code
    start = [name for name in asked if name in known and name not in snapshot.invocations]
    if start and calls is None:
        with row.writes.own_queries():
            calls = last_calls(row.db, bound, [state.object_id])
    # After a step by old code the row is asked again, though it may have made the call already.
    for name in list(start):
        entered = state.entered.get(entered_key(owner_of(name)))
        if calls and entered and calls.get((state.run, name), 0) >= entered:
            start.remove(name)
    return snapshot.replace(unknown=snapshot.unknown._replace(keys=keys)), start
