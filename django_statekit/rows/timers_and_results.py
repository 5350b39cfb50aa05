"""Steps that jobs cause on a locked row: timers, and the outcomes of calls."""

from collections.abc import Callable
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from uuid import UUID

from django_statekit import metrics
from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.storage import load_deferred
from django_statekit.lifecycle.steps import offer_outcome
from django_statekit.tables import Job

from . import compensations, job_changes, joins
from .access import identify
from .apply_deferred import store_deferred
from .bound_machine import BoundMachine
from .history_entries import Cause
from .locked_row import LockedRow
from .new_jobs import restore_job
from .step_spans import step_span
from .write_step import fit_to_chart, release_deferred, write_step

CATCH_UP_LIMIT = 100


def catch_up(
    row: LockedRow, bound: BoundMachine, *, contain: bool = True, suspect: UUID | None = None
) -> bool:
    """Fit the row to its chart, fire its due timers in order, and say whether it took a step.

    With `contain`, a step that raises is undone and noted on its job, and the rest go on. `suspect`
    is a job that may have killed a worker. Nothing is fired after it, or it could take the blame.
    """
    tried = fit_to_chart(row, bound)
    if row.state(bound).snapshot.deferred:
        tried |= _release_stuck(row, bound)
    for _ in range(CATCH_UP_LIMIT):
        if not (found := _next_overdue(row, bound, suspect)):
            break
        if suspect and suspect.hex not in row.state(bound).jobs.values():
            break
        tried = True
        due, name, job = found
        if earlier := _result_before(row, bound, due, suspect):
            apply_result(row, bound, earlier, contain=contain)
        else:
            _run_step(row, bound, job, partial(_fire, row, bound, name, due), contain)
    return tried


def _release_stuck(row: LockedRow, bound: BoundMachine) -> bool:
    """Events that today's chart no longer defers go ahead of any newer one."""
    if bound in row.releasing or not row.state(bound).snapshot.has_free_events():
        return False
    release_deferred(row, bound)
    return True


def _result_before(
    row: LockedRow, bound: BoundMachine, deadline: datetime, suspect: UUID | None
) -> Job | None:
    """A call or join that ended in time does not lose to a timer because workers lag."""
    state, chart = row.state(bound), bound.machine.chart
    if chart.joins:
        joins.wake_joins(row, bound)
    for name in sorted(state.jobs.keys() & {*chart.invocations, *chart.joins}):
        job = row.job(UUID(state.jobs[name]))
        if job is None or (job.is_dangerous and job.id != suspect):
            continue
        is_ready = job.lane == Job.Lane.STEPS and not job.step_failures
        if is_ready and (job.due_since or deadline) < deadline:
            return job
    return None


def _next_overdue(
    row: LockedRow, bound: BoundMachine, suspect: UUID | None
) -> tuple[datetime, str, Job] | None:
    state = row.state(bound)
    for due, name in state.snapshot.pending_timers():
        if due > row.now:
            break
        if name not in bound.machine.chart.timers:
            continue
        job = restore_job(row, bound, Job.Kind.TIMER, name, due)
        if job.id == suspect or not job.is_set_aside(row.now):
            return due, name, job
    return None


def restore_timer_jobs(row: LockedRow, bound: BoundMachine) -> None:
    for due, name in row.state(bound).snapshot.pending_timers():
        restore_job(row, bound, Job.Kind.TIMER, name, due)


def restore_timers(row: LockedRow, bound: BoundMachine) -> None:
    """Give the row every timer and join that its chart has for it, and each of them a job."""
    restore_timer_jobs(row, bound)
    joins.join_jobs(row, bound)
    fit_to_chart(row, bound)
    _release_stuck(row, bound)


def _fire(row: LockedRow, bound: BoundMachine, name: str, due: datetime) -> None:
    machine = bound.machine
    result = machine.fire(row.state(bound).snapshot, name, instance=row.instance, now=row.now)
    write_step(row, bound, result, Cause(machine.chart.timers[name].event, identify(SYSTEM)))
    if metrics.is_collecting():
        late = (row.now - due).total_seconds()
        row.writes.after_commit(partial(metrics.timer_lateness, machine.name, late))


def apply_result(row: LockedRow, bound: BoundMachine, job: Job, *, contain: bool) -> None:
    if job.abandoned:
        step = compensations.record_on_row
    elif job.kind == Job.Kind.EVENT:
        step = _release_again
    else:
        step = joins.check if job.kind == Job.Kind.JOIN else _finish
    _run_step(row, bound, job, partial(step, row, bound, job), contain)


def _release_again(row: LockedRow, bound: BoundMachine, job: Job) -> None:
    """A failed event that is retried goes back to the head of the row's deferred events."""
    snapshot = row.state(bound).snapshot
    row.writes.drop_job(job.id)
    deferred = (load_deferred(job.data), *snapshot.deferred)
    store_deferred(row, bound, snapshot.replace(deferred=deferred))
    release_deferred(row, bound)


def _finish(row: LockedRow, bound: BoundMachine, job: Job) -> None:
    snapshot, attempts = row.state(bound).snapshot, job.attempts
    step = offer_outcome(bound.machine, snapshot, job.name, job.state, row.instance, row.now)
    job_changes.store(row.writes, job, step.job)
    if step.result:
        cause = Cause(step.event, identify(SYSTEM), step.stored_payload, attempts=attempts)
        write_step(row, bound, step.result, cause)


def _run_step(
    row: LockedRow, bound: BoundMachine, job: Job, step: Callable[[], None], contain: bool
) -> None:
    row.latest_job = job.id
    row.reload_if_stale()
    try:
        with row.savepoint() if contain else nullcontext(), step_span(row, bound, job=job):
            step()
    except Exception as error:
        if not contain or row.is_lost():
            raise
        if restored := row.job(job.id):
            job_changes.step_raised(row.writes, restored, row.now, error)
