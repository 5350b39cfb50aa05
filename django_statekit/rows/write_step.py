"""The one path by which a step reaches the database: state, history and jobs together."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from django.core.exceptions import ObjectDoesNotExist

from django_statekit import metrics
from django_statekit.changes.paths import entered_key
from django_statekit.charts import adopt_and_force, limits
from django_statekit.charts.codecs import ANY_PAYLOAD
from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.errors import NeverSettles, Stranded, Unstorable
from django_statekit.charts.machine import CREATED, DROPPED, TRANSITION
from django_statekit.charts.nodes import INTERNAL
from django_statekit.charts.snapshot import Result, Snapshot, missing_joins
from django_statekit.charts.values import conceal, decode
from django_statekit.columns import new_id
from django_statekit.db import select_sql
from django_statekit.db.clock import history_time
from django_statekit.signals import entry_recorded, post_transition, pre_transition
from django_statekit.tables import Actor, Entry

from . import deferred_events, new_invocations
from .access import NOBODY, identify
from .baseline import changed_fields
from .bound_machine import BoundMachine, machines_of
from .locked_row import LockedRow
from .new_jobs import tell_listeners, update_jobs
from .notices import notice_step
from .save_row import save_step
from .state_data import StateData, to_data

_ID_LENGTH = 255
_NO_TRANSITIONS = frozenset({CREATED, adopt_and_force.ADOPTED, DROPPED})


@dataclass(slots=True)
class Cause:
    """What history says about a step."""

    event: str
    actor: Actor
    stored_payload: Any = None
    reason: str = ""
    key_hash: str | None = None
    request_hash: str = ""
    attempts: int | None = None


def write_step(row: LockedRow, bound: BoundMachine, result: Result, cause: Cause) -> Entry:
    """Write a step, then apply the deferred events that it frees and those that it sent its row."""
    instance, before = row.instance, row.record(bound)
    row.stepped = True
    is_deleted = _is_deleted(row)
    if result.snapshot.deferred:
        result.snapshot = deferred_events.with_stored_actors(result.snapshot, cause.reason)
    after = _next_record(row, bound, before, result, before.version + 1)
    entry = _entry(row, bound, before, after, result, cause)
    row.writes.add_entry(entry)
    is_transition = not (cause.event in _NO_TRANSITIONS or result.deferred or entry.outcome)
    if is_transition and (
        pre_transition.receivers or post_transition.receivers or metrics.is_collecting()
    ):
        _announce(row, bound, entry)
    elif not is_transition and cause.event not in (CREATED, adopt_and_force.ADOPTED):
        details = {"instance": instance, "field": bound.name, "entry": entry}
        row.writes.after_commit(partial(entry_recorded.send_robust, type(instance), **details))
    if is_transition and TRANSITION in bound.machine.listeners:
        tell_listeners(row, bound, after, entry, cause.stored_payload)
    if is_deleted:
        row.records[bound] = after  # An action deleted the row. Its history and outputs remain.
        return entry
    machines = machines_of(type(instance))
    for each in machines:
        each.field.refuse_assignment(instance, row.db)  # type: ignore[attr-defined]
    _write(row, bound, after, is_transition=is_transition)
    if row.created:
        row.created.clear()
    for each in machines:
        if each.parents:
            notice_step(row, each, before if each is bound else None)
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
    """Apply the events that no state defers any longer, each as a step of its own."""
    if bound in row.releasing:
        return
    # What a released event sends to its own row stands or falls with it. Earlier sends wait.
    outer = row.releasing, row.queued, row.draining
    row.releasing, row.queued, row.draining = (*row.releasing, bound), [], False
    try:
        with suppress(_RowDeleted):
            release = partial(_release_or_fail, row, bound)
            bound.machine.release_all(lambda: row.record(bound).snapshot, release)
    finally:
        row.releasing, row.queued, row.draining = outer


class _RowDeleted(Exception):
    """An action has deleted the row, and its deferred events with it."""


def _release_or_fail(row: LockedRow, bound: BoundMachine, index: int) -> bool:
    if row.instance.pk is None:
        raise _RowDeleted
    try:
        row.reload_if_stale()
    except ObjectDoesNotExist:
        raise _RowDeleted from None
    try:
        with row.savepoint():
            return _release(row, bound, index)
    except Exception as error:
        if row.is_lost():
            raise
        row.queued.clear()
        snapshot = row.record(bound).snapshot
        deferred_events.add_failed_job(row, bound, snapshot.deferred[index], error)
        store_deferred(row, bound, snapshot.without_deferred(index))
        return True


def _release(row: LockedRow, bound: BoundMachine, index: int) -> bool:
    snapshot = row.record(bound).snapshot
    event, payload, sender, reason, _ = snapshot.deferred[index]
    actor = deferred_events.find_actor(row, sender)
    result = bound.machine.release(snapshot, index, row.instance, actor, row.now)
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
    _write(row, bound, replace(row.record(bound), snapshot=snapshot), is_transition=False)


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
    machine, record = bound.machine, row.record(bound)
    snapshot = record.snapshot
    configuration = snapshot.configuration
    if not record.version:
        if len(record.object_id) > _ID_LENGTH:
            raise Unstorable(f"The key of {row} is longer than the limit of {_ID_LENGTH}.")
        if record.inserted and configuration is machine.configurations.initial:
            result = machine.start(instance=row.instance, now=row.now)
            write_step(row, bound, result, Cause(CREATED, NOBODY))
            return False
    column = getattr(row.instance, bound.field.attname)
    moved = not record.version or not column == record.value == configuration.value
    if (
        adopt_and_force.has_its_timers(snapshot)
        and not moved
        and not new_invocations.is_asked(snapshot)
        and not (configuration.done and record.jobs)
        and not bound.deadline_fields
        and not (machine.chart.joins and missing_joins(snapshot))
    ):
        return False
    entered = {key[1:]: datetime.fromtimestamp(at, UTC) for key, at in record.entered.items()}
    fitted, start = new_invocations.take(row, bound, calls)
    result = adopt_and_force.catch_up(
        machine, fitted, entered, row.instance, row.now, drop=drop, start=start
    )
    if moved:
        event = CREATED if record.inserted and not record.version else adopt_and_force.ADOPTED
        write_step(row, bound, result, Cause(event, NOBODY))
        return settle and _settle(row, bound, record)
    if (
        result.snapshot.timers != snapshot.timers
        or result.snapshot.ticks != snapshot.ticks
        or result.invocations
        or result.stopped
        or fitted.unknown != snapshot.unknown
    ):
        _write(
            row,
            bound,
            _next_record(row, bound, record, result, record.version),
            is_transition=False,
        )
    return False


def _settle(row: LockedRow, bound: BoundMachine, before: StateData) -> bool:
    row.reload_if_stale()
    snapshot = row.record(bound).snapshot
    new = [n for n in snapshot.configuration.nodes if entered_key(n.path) not in before.entered]
    if result := adopt_and_force.settle(bound.machine, snapshot, new, row.instance, row.now):
        write_step(row, bound, result, Cause(adopt_and_force.SETTLED, identify(SYSTEM)))
    return result is not None


def _next_record(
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


def _write(row: LockedRow, bound: BoundMachine, record: StateData, *, is_transition: bool) -> None:
    data = to_data(bound, record)
    row.records[bound] = record
    save_step(row, bound, record.value, data, is_transition)


def _entry(
    row: LockedRow,
    bound: BoundMachine,
    before: StateData,
    after: StateData,
    result: Result,
    cause: Cause,
) -> Entry:
    stayed = outputs = None
    if result.entered and before.entered:
        stayed = max(row.now.timestamp() - max(before.entered.values()), 0.0)
    if result.outputs:
        outputs = [[name, decode(conceal(ANY_PAYLOAD.store(p)))] for name, p in result.outputs]
    values = {
        "id": new_id(),
        "machine": bound.label,
        "object_id": after.object_id,
        "run": after.run,
        "version": after.version,
        "event": cause.event,
        "source": before.value,
        "target": after.value,
        "payload": cause.stored_payload and decode(conceal(cause.stored_payload)),
        "outputs": outputs,
        "reason": cause.reason,
        "key_hash": cause.key_hash,
        "request_hash": cause.request_hash,
        "stayed": stayed,
        "attempts": cause.attempts,
        "deferred": result.deferred,
        "created_at": history_time(row.now),
    }
    values["actor_kind"], values["actor_key"], values["actor_label"] = cause.actor
    return Entry.build(row.db, values)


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
        # A wildcard takes names without limit, and a metric's labels must be few.
        is_named = entry.event in machine.events or entry.event.startswith(INTERNAL)
        label = entry.event if is_named else "*"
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
        f'events, now in "{row.record(row.bound).value}". Add a guard to the send that loops.'
    )
