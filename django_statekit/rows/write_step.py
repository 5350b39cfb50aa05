"""The one path by which a step reaches the database: state, history and jobs together."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

from django_statekit import metrics
from django_statekit.charts import adopt_and_force, limits
from django_statekit.charts.errors import NeverSettles, Stranded
from django_statekit.charts.machine import CREATED, DROPPED, TRANSITION
from django_statekit.charts.snapshot import Result
from django_statekit.db import select_sql
from django_statekit.db.save_hooks import has_receivers
from django_statekit.signals import entry_recorded, post_transition, pre_transition
from django_statekit.tables import Entry

from . import apply_deferred, deferred_events, fitting, new_invocations
from .baseline import changed_fields
from .bound_machine import BoundMachine, machines_of
from .history_entries import Cause, new_entry
from .locked_row import LockedRow
from .new_jobs import tell_listeners
from .notify_parents import notify_of_step
from .step_spans import event_label, traced_write
from .write_state import next_state, write_state

_NO_TRANSITIONS = frozenset({CREATED, adopt_and_force.ADOPTED, DROPPED})


def write_step(row: LockedRow, bound: BoundMachine, result: Result, cause: Cause) -> Entry:
    """Write a step, then apply the deferred events that it frees and those that it sent its row."""
    if row.writes.is_traced:
        return traced_write(row, bound, cause.event, partial(_write, row, bound, result, cause))
    return _write(row, bound, result, cause)


def _write(row: LockedRow, bound: BoundMachine, result: Result, cause: Cause) -> Entry:
    instance, before = row.instance, row.state(bound)
    row.stepped = True
    is_deleted = _is_deleted(row)
    if result.snapshot.deferred:
        result.snapshot = deferred_events.with_stored_actors(result.snapshot, cause.reason)
    after = next_state(row, bound, before, result, before.version + 1)
    entry = new_entry(row, bound, before, after, result, cause)
    row.writes.add_entry(entry)
    is_transition = not (cause.event in _NO_TRANSITIONS or result.deferred or entry.outcome)
    if is_transition and (
        has_receivers(pre_transition) or has_receivers(post_transition) or metrics.is_collecting()
    ):
        _announce(row, bound, entry)
    elif not is_transition and cause.event not in (CREATED, adopt_and_force.ADOPTED):
        details = {"instance": instance, "field": bound.name, "entry": entry}
        row.writes.after_commit(partial(entry_recorded.send_robust, type(instance), **details))
    if is_transition and TRANSITION in bound.machine.listeners:
        tell_listeners(row, bound, after, entry, cause.stored_payload)
    if is_deleted:
        row.states[bound] = after  # An action deleted the row. Its history and outputs remain.
        return entry
    machines = machines_of(type(instance))
    for each in machines:
        each.field.refuse_assignment(instance, row.db)  # type: ignore[attr-defined]
    write_state(row, bound, after, is_transition=is_transition)
    if row.created:
        row.created.clear()
    for each in machines:
        if each.parents:
            notify_of_step(row, each, before if each is bound else None)
    for each in machines:
        # The save may have given a deadline's field its value.
        if each.deadline_fields and (
            each is bound or changed_fields(instance, each.deadline_sources, row.first_read)
        ):
            fit_unless_stranded(row, each)
    row.is_stale |= is_transition or (cause.event == CREATED and _starts_with_actions(bound))
    if after.snapshot.deferred and not result.deferred:
        release_deferred(row, bound)
    if row.queued and not row.draining:
        _drain(row)
    return entry


def release_deferred(row: LockedRow, bound: BoundMachine) -> None:
    apply_deferred.release(row, bound, write_step)


def _is_deleted(row: LockedRow) -> bool:
    """Raises if an action has instead turned the locked instance into another row."""
    instance, pk = row.instance, row.bound.model._meta.pk
    if instance.pk is not None and row.bound.key_of(instance) == row.key:
        return False
    if instance.pk is None:
        with row.writes.own_queries():
            if not select_sql.select(row.db, type(instance), pk, [row.key], "none")[0]:
                return True
    raise ValueError(
        f"An action changed the key of step.instance, which is {type(instance).__name__} "
        f"{row.key}, so the step was undone. To make a new row, change a copy: "
        "clone = copy.copy(step.instance)."
    )


def _starts_with_actions(bound: BoundMachine) -> bool:
    initial = bound.machine.configurations.initial
    return initial.has_always or any(node.entry or node.kind == "final" for node in initial.nodes)


def fit_unless_stranded(row: LockedRow, bound: BoundMachine) -> None:
    with suppress(Stranded):
        fit_to_chart(row, bound)


def fit_to_chart(
    row: LockedRow,
    bound: BoundMachine,
    *,
    settle: bool = True,
    drop: Collection[str] = (),
    calls: new_invocations.LastCalls | None = None,
) -> bool:
    """Start a row that has not started, and fit one that has to today's chart and fields.

    Returns whether an adopted row then left its state, as `settle` lets it. `drop` names timers
    to end. `calls` spares a query for each row of a batch.
    """
    has_settled = False
    for result, cause in fitting.fit(row, bound, settle, drop, calls):
        write_step(row, bound, result, cause)
        has_settled = cause.event == adopt_and_force.SETTLED
    return has_settled


def _announce(row: LockedRow, bound: BoundMachine, entry: Entry) -> None:
    model, machine = type(row.instance), bound.machine
    details = {
        "instance": row.instance,
        "field": bound.name,
        "entry": entry,
        "event": entry.event,
        "source": entry.source,
        "target": entry.target,
    }
    if pre_transition.has_listeners(model):
        pre_transition.send(model, **details)
    if post_transition.has_listeners(model):
        row.writes.after_commit(partial(post_transition.send_robust, model, **details))
    if metrics.is_collecting():
        label = event_label(bound, entry.event)
        row.writes.after_commit(partial(metrics.transition, machine.name, label))


def _drain(row: LockedRow) -> None:
    row.draining = True
    try:
        for _ in range(limits.STEPS_PER_EVENT):
            if not row.queued:
                return
            row.run_next()
    finally:
        row.draining = False
    raise NeverSettles(
        f"{row} did not settle within {limits.STEPS_PER_EVENT} steps: its actions keep sending it "
        f'events, now in "{row.state(row.bound).value}". Add a guard to the send that loops.'
    )
