"""What a row adds to a job's function and to its `Call`."""

from datetime import datetime
from functools import partial

from django.db.models import Model

from django_statekit.charts.values import conceal, decode
from django_statekit.columns import digest
from django_statekit.conf import options
from django_statekit.db import clock
from django_statekit.db.querysets import all_rows
from django_statekit.lifecycle.functions import JobFunction, find_function
from django_statekit.middleware import Call, Placement
from django_statekit.tables import Entry, Job

from .bound_machine import BoundMachine
from .circuits import TableCircuitStore


def function_of(bound: BoundMachine, job: Job) -> JobFunction:
    return find_function(bound.machine, job.name, job.state, options().middleware)


def limit_keys(placed: Placement) -> dict[str, str]:
    """The key of the job's bucket under each limit."""
    return {name: digest(name, key) for name, key in placed.limits.items()}


def next_call(
    db: str,
    bound: BoundMachine,
    job: Job,
    function: JobFunction,
    instance: Model | None,
    now: datetime,
    entry: Entry | None = None,
) -> Call:
    return function.next_call(
        job.state,
        now,
        key=job.id.hex,
        instance=instance,
        entry=entry or _entry_of(db, job),
        clock=partial(clock.estimate, db),
        is_cancelled=partial(_is_cancelled, db, bound, job),
        circuits=TableCircuitStore(db),
    )


def _entry_of(db: str, job: Job) -> Entry | None:
    """Read and not copied, so that the job holds no actor. If pruned, it comes without one."""
    if not (step := job.data.get("step")):
        return None
    row = {"machine": job.machine, "object_id": job.object_id, "run": job.run}
    entries = all_rows(Entry, db).filter(object_id=job.object_id, run=job.run)
    return entries.filter(version=step["version"]).first() or Entry(
        event=job.data["event"],
        payload=decode(conceal(job.data["payload"])),
        created_at=clock.history_time(job.created_at),
        **row,
        **step,
    )


def _is_cancelled(db: str, bound: BoundMachine, job: Job) -> bool:
    if job.kind != Job.Kind.INVOCATION:
        return False
    row = all_rows(bound.model, db).filter(pk=bound.key_from(job.object_id))
    data = row.values_list(bound.data_field.attname, flat=True).first() or {}
    return job.id.hex not in data.get("jobs", {}).values()
