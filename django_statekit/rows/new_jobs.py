"""Making the jobs that a step starts, and ending those that it stops."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db import IntegrityError, transaction
from django.db.models import Model

from django_statekit import tracing
from django_statekit.changes.log import APPLIED
from django_statekit.charts.codecs import ANY_PAYLOAD
from django_statekit.charts.errors import EventRefused
from django_statekit.charts.nodes import Invocation, Join, Listener
from django_statekit.charts.snapshot import JOIN_WAITING, InvocationState, Message, Result
from django_statekit.columns import digest, new_id
from django_statekit.conf import options
from django_statekit.db.querysets import write_database
from django_statekit.lifecycle import rules
from django_statekit.lifecycle.functions import invocation_data, output_data, transition_data
from django_statekit.middleware import Placement, placement
from django_statekit.retry import as_timedelta
from django_statekit.tables import Entry, Job

from . import job_changes
from .bound_machine import BoundMachine, machine_by_label, machine_of
from .child_relations import relation_of
from .job_functions import function_of, limit_keys, next_call
from .last_migrate import unheard_outputs
from .locked_row import LockedRow, require_saved
from .state_data import StateData, own_data

# A position is the step's version, then a count within the step.
_PER_STEP = 1 << 20
_STEP_KINDS = (Job.Kind.TIMER, Job.Kind.JOIN, Job.Kind.EVENT)
_DEFAULTS = {field.attname: field.get_default() for field in Job._meta.local_fields}


def new_job(
    row: LockedRow,
    bound: BoundMachine,
    state: StateData,
    kind: str,
    name: str,
    due: datetime,
    **more: Any,
) -> Job:
    values = {
        "id": new_id(),
        "machine": bound.label,
        "object_id": state.object_id,
        "run": state.run,
        "model": state.model,
        "kind": kind,
        "name": name,
        "lane": Job.Lane.STEPS if kind in _STEP_KINDS else Job.Lane.CALLS,
        "due_at": due,
        "created_at": row.now,
        "data": {},
        "result": {},
    }
    job = Job.build(row.db, _DEFAULTS | values | more)
    chart = machine_by_label(job.data["machine"]) if kind == Job.Kind.MESSAGE else bound
    if chart and chart.changes.mark:
        job.data[APPLIED] = chart.changes.mark
    if row.writes.is_traced:
        job.data[tracing.JOB_KEY] = tracing.job_context(row.now, state.value)
    return job


def restore_job(
    row: LockedRow, bound: BoundMachine, kind: str, name: str, due: datetime, **more: Any
) -> Job:
    """The job that the row names for a timer, join or call, made again if it is missing."""
    state = row.state(bound)
    job = row.job(job_id := UUID(state.jobs[name]))
    if job is None:
        job = row.jobs[job_id] = new_job(row, bound, state, kind, name, due, id=job_id, **more)
        if kind == Job.Kind.INVOCATION:
            # Nobody knows whether the call was made, so it waits for an operator.
            vars(job).update(rules.lost(job.state)._asdict())
        row.writes.add_job(job)
    return job


def new_timer_job(
    db: str, bound: BoundMachine, data: dict[str, Any], name: str, due: datetime, now: datetime
) -> Job:
    """For a row that is locked but not loaded. `data` is its data column."""
    values = {
        "id": new_id(),
        "machine": bound.label,
        "object_id": data["row"],
        "run": data["run"],
        "model": data.get("model", ""),
        "kind": Job.Kind.TIMER.value,
        "name": name,
        "lane": Job.Lane.STEPS.value,
        "due_at": due,
        "created_at": now,
        "data": {APPLIED: bound.changes.mark} if bound.changes.mark else {},
    }
    return Job.build(db, _DEFAULTS | values)


def new_notice(db: str, parent: BoundMachine, object_id: str, name: str, now: datetime) -> Job:
    """Its run is empty, since the child has not read its parent."""
    values = {
        "id": new_id(),
        "machine": parent.label,
        "object_id": object_id,
        "kind": Job.Kind.NOTICE,
        "name": name,
        "lane": Job.Lane.STEPS,
        "due_at": now,
        "created_at": now,
        "data": {},
        "result": {},
    }
    return Job.build(db, _DEFAULTS | values)


def update_jobs(
    row: LockedRow, bound: BoundMachine, before: StateData, after: StateData, result: Result
) -> None:
    """Bring the job table, and `after.jobs`, in line with a step's result."""
    jobs = after.jobs = before.jobs.copy()
    joins = bound.machine.chart.joins
    for name in result.stopped:
        if (job_id := jobs.pop(name, None)) is None:
            continue
        if name in joins:
            row.writes.drop_job(UUID(job_id))
            _send_on_exit(row, bound, after, result, joins[name])
        elif name not in before.snapshot.invocations:
            row.writes.drop_job(UUID(job_id))
        elif job := row.job(UUID(job_id)):
            abandoned = rules.abandon(job.state, row.now, keep=name in result.kept)
            if row.writes.is_traced:
                # Its compensation belongs to the request that left the state.
                context = tracing.job_context(row.now, after.value)
                abandoned = abandoned._replace(data=abandoned.data | {tracing.JOB_KEY: context})
            job_changes.store(row.writes, job, abandoned)
    for name, due in result.timers:
        job = new_job(row, bound, after, Job.Kind.TIMER, name, due)
        jobs[name] = job.id.hex
        row.writes.add_job(job)
    for name, request in result.invocations:
        if name not in joins:
            invocation = bound.machine.chart.invocations[name]
            jobs[name] = _start(row, bound, after, invocation, request).id.hex
        elif request.input == JOIN_WAITING:
            job = new_job(row, bound, after, Job.Kind.JOIN, name, row.now)
            jobs[name] = job.id.hex
            row.writes.add_job(job)
    if result.outputs or result.messages:
        for count, job in enumerate(_outgoing(row, bound, after, result)):
            job.position = after.version * _PER_STEP + count
            row.writes.add_job(job)


def _send_on_exit(
    row: LockedRow, bound: BoundMachine, state: StateData, result: Result, join: Join
) -> None:
    """To the children that were open as the state was left, so not to any made since."""
    snapshot = result.snapshot
    is_active = join.node.path in snapshot.configuration.paths and not snapshot.done
    if not join.on_exit or (is_active and join.node not in result.entered):
        return
    relation = relation_of(bound, join)
    child = relation.child
    with row.writes.own_queries():
        found = relation.open_children(row.db, row.instance)
    for key, run, model in found:
        if (child, key) in row.created:
            continue
        data = {
            "machine": child.label,
            "model": model or relation.model._meta.label_lower,
            "database": row.db,
            "row": str(key),
            "run": run,
            "event": join.on_exit,
            "payload": None,
            "child_in": join.definition.relation,
        }
        job = _message(row, bound, state, data)
        job.position = state.version * _PER_STEP - 1  # ahead of what the step's actions send
        row.writes.add_job(job)


def _start(
    row: LockedRow,
    bound: BoundMachine,
    state: StateData,
    invocation: Invocation,
    request: InvocationState,
) -> Job:
    data = invocation_data(bound.machine, invocation.name, request, state.snapshot)
    job = new_job(row, bound, state, Job.Kind.INVOCATION, invocation.name, row.now, data=data)
    job.queue = invocation.definition.queue or ""
    if invocation.middleware or options().middleware:
        placed = _place(row, bound, job)
        if placed.unique_key is not None:
            job.unique_key = data["unique_key"] = digest(placed.unique_key)
            if _insert_if_unique(row, job):
                return job
            refused = rules.give_up(job.state, row.now, rules.duplicate_error(invocation.label))
            vars(job).update(refused._asdict(), unique_key=None)
    row.writes.add_job(job)
    return job


def _place(row: LockedRow, bound: BoundMachine, job: Job, entry: Entry | None = None) -> Placement:
    """Let the job's middleware choose its queue and its limits, and delay it."""
    function = function_of(bound, job)
    placed = placement(
        function.middleware, next_call(row.db, bound, job, function, row.instance, row.now, entry)
    )
    job.queue, job.due_at = placed.queue or job.queue, row.now + as_timedelta(placed.delay)
    if placed.limits:
        job.data["limits"] = limit_keys(placed)
    return placed


def _insert_if_unique(row: LockedRow, job: Job) -> bool:
    row.writes.flush()  # may release the same key
    try:
        with transaction.atomic(using=row.db):
            Job.objects.using(row.db).bulk_create([job])
    except IntegrityError:
        return False
    row.writes.wake_for(job)
    return True


def _outgoing(
    row: LockedRow, bound: BoundMachine, state: StateData, result: Result
) -> Iterator[Job]:
    for listener, data in output_data(bound.machine, result):
        yield _output(row, bound, state, listener, data)
    for name, queue, data in unheard_outputs(row.writes, bound, result) if result.outputs else ():
        yield new_job(row, bound, state, Job.Kind.OUTPUT, name, row.now, data=data, queue=queue)
    for message in result.messages:
        yield _message(row, bound, state, _addressed(message))


def tell_listeners(
    row: LockedRow, bound: BoundMachine, state: StateData, entry: Entry, stored_payload: Any
) -> None:
    """Give each `on_transition` listener a job."""
    step = {name: getattr(entry, name) for name in ("version", "source", "target")}
    heard = transition_data(bound.machine, state.snapshot, entry.event, stored_payload, **step)
    for listener, data in heard:
        job = _output(row, bound, state, listener, data, entry)
        job.position = (state.version + 1) * _PER_STEP - 1
        row.writes.add_job(job)


def _output(
    row: LockedRow,
    bound: BoundMachine,
    state: StateData,
    listener: Listener,
    data: dict[str, Any],
    entry: Entry | None = None,
) -> Job:
    job = new_job(row, bound, state, Job.Kind.OUTPUT, listener.name, row.now, data=data)
    job.queue = listener.queue or ""
    if listener.middleware:
        _place(row, bound, job, entry)
    return job


def _message(row: LockedRow, bound: BoundMachine, state: StateData, data: dict[str, Any]) -> Job:
    name = f"{data['machine']} {data['row']}"
    return new_job(row, bound, state, Job.Kind.MESSAGE, name, row.now, data=data)


def is_valid(target: BoundMachine, event: str, payload: Any) -> bool:
    """Whether this process's chart has the event, and takes the payload."""
    try:
        target.machine.parse(target.machine.known_event(event), payload)
    except EventRefused:
        return False
    return True


def _addressed(message: Message) -> dict[str, Any]:
    if not isinstance(message.row, Model):
        raise TypeError(f"send_to() takes a model instance, not {type(message.row).__name__}.")
    target = machine_of(type(message.row), message.field)
    key = require_saved(target, message.row)
    valid = is_valid(target, message.event, message.payload)
    return {
        "machine": target.label,
        "model": message.row._meta.label_lower,
        "database": write_database(message.row),
        "row": str(key),
        "run": own_data(target, message.row).get("run"),
        "event": message.event,
        "payload": ANY_PAYLOAD.store(message.payload),
        "is_valid": valid,
        "reads_all": valid and target.machine.reads_all(message.event, message.payload),
    }
