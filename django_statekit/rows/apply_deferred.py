"""Applying a row's deferred events, in the commit of the step that frees them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from django.core.exceptions import ObjectDoesNotExist

from django_statekit.charts.machine import DROPPED
from django_statekit.charts.snapshot import Result, Snapshot
from django_statekit.tables import Entry

from . import access, deferred_events
from .assignments import is_assigned_under_lock
from .baseline import changed_fields
from .bound_machine import BoundMachine
from .history_entries import Cause
from .locked_row import LockedRow
from .step_spans import step_span
from .write_state import write_state

# `write_step` imports this module, so it is passed in to avoid an import circle.
StepWriter = Callable[[LockedRow, BoundMachine, Result, Cause], Entry]


def release(row: LockedRow, bound: BoundMachine, write_step: StepWriter) -> None:
    """Apply the events that no state defers any longer, each as a step of its own."""
    if bound in row.releasing:
        return
    # What a released event sends to its own row is undone if it fails, so it gets its own queue.
    outer = row.releasing, row.queued, row.draining
    row.releasing, row.queued, row.draining = (*row.releasing, bound), [], False
    try:
        with suppress(_RowDeleted):
            release_one = partial(_release_or_fail, row, bound, write_step)
            bound.machine.release_all(lambda: row.state(bound).snapshot, release_one)
    finally:
        row.releasing, row.queued, row.draining = outer


class _RowDeleted(Exception):
    """An action has deleted the row, and its deferred events with it."""


def _release_or_fail(
    row: LockedRow, bound: BoundMachine, write_step: StepWriter, index: int
) -> bool:
    if row.instance.pk is None:
        raise _RowDeleted
    try:
        row.reload_if_stale()
    except ObjectDoesNotExist:
        raise _RowDeleted from None
    event = row.state(bound).snapshot.deferred[index].event
    try:
        with row.savepoint(), step_span(row, bound, event):
            return _release(row, bound, write_step, index)
    except Exception as error:
        if row.is_lost():
            raise
        row.queued.clear()
        snapshot = row.state(bound).snapshot
        deferred_events.add_failed_job(row, bound, snapshot.deferred[index], error)
        store_deferred(row, bound, snapshot.without_deferred(index))
        return True


def _release(row: LockedRow, bound: BoundMachine, write_step: StepWriter, index: int) -> bool:
    snapshot = row.state(bound).snapshot
    event, payload, sender, reason, _, is_raised = snapshot.deferred[index]
    actor = deferred_events.find_actor(row, sender)
    # An assignment can end while its event waits, as when one person votes twice.
    if is_raised or is_assigned_under_lock(row, bound.machine, event, actor):
        result = bound.machine.release(snapshot, index, row.instance, actor, row.now)
    elif snapshot.configuration.choices_for(event).is_deferred:
        return False
    else:
        unassigned = access.not_permitted(bound.machine, event, actor, row.instance)
        result = Result(snapshot.without_deferred(index), handled=False, refusal=unassigned)
    if not (result and result.handled) and changed_fields(row.instance):
        row.reload()  # A guard that refuses leaves no edit behind.
    if result is None:
        return False
    cause = Cause(event, sender, payload, reason)
    if refusal := result.refusal:
        dropped = {"event": event, "payload": payload, "code": refusal.code}
        cause = Cause(DROPPED, sender, dropped, str(refusal))
    write_step(row, bound, result, cause)
    return True


def store_deferred(row: LockedRow, bound: BoundMachine, snapshot: Snapshot) -> None:
    """Write a change that moves an event between the row and a job, which is no step."""
    write_state(row, bound, replace(row.state(bound), snapshot=snapshot), is_transition=False)
