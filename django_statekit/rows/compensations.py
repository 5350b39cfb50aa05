"""Writing into history how a compensation ended, or an abandoned call that has none.

The outcome waits on the job, and the commit that writes its entry also moves the job on. So a
crash neither loses the entry nor repeats it.
"""

from datetime import datetime

from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.snapshot import Result
from django_statekit.db.clock import history_time
from django_statekit.db.querysets import all_rows
from django_statekit.lifecycle import rules
from django_statekit.lifecycle.steps import abandoned_event, compensation_event
from django_statekit.tables import Entry, Job

from . import job_changes
from .access import identify
from .bound_machine import BoundMachine
from .history_entries import Cause
from .locked_row import LockedRow
from .pending_writes import PendingWrites
from .write_step import write_step


def record_on_row(row: LockedRow, bound: BoundMachine, job: Job) -> None:
    """The chart is not asked, so no transition can take the entry."""
    event, payload = _event(job), job.result["compensation"]
    cause = Cause(event, identify(SYSTEM), payload, attempts=job.attempts)
    job_changes.store(row.writes, job, rules.compensation_recorded(job.state, row.now))
    write_step(row, bound, Result(row.state(bound).snapshot), cause)


def record_without_row(writes: PendingWrites, job: Job, now: datetime) -> None:
    """A deleted row's history goes on, unless it has been pruned."""
    writes.flush()
    history = all_rows(Entry, writes.db).filter(object_id=job.object_id, run=job.run)
    history = history.order_by("version")
    # With no row to lock, its first entry keeps two writers from taking the same version.
    if history.select_for_update().first() and (last := history.last()):
        actor = identify(SYSTEM)
        entry = Entry(
            machine=job.machine,
            object_id=job.object_id,
            run=job.run,
            version=last.version + 1,
            event=_event(job),
            source=last.target,
            target=last.target,
            payload=job.result["compensation"],
            attempts=job.attempts,
            actor_kind=actor.kind,
            actor_key=actor.key,
            actor_label=actor.label,
            created_at=history_time(now),
        )
        writes.add_entry(entry)
    job_changes.store(writes, job, rules.compensation_recorded(job.state, now))


def _event(job: Job) -> str:
    name_of = compensation_event if job.kind == Job.Kind.COMPENSATION else abandoned_event
    return name_of(job.name)
