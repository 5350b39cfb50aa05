"""A join: a parent's wait for its `Children`. Its job is idle until a notice makes it due."""

import random
from datetime import timedelta
from typing import Any

from django.db.models import QuerySet

from django_statekit.charts.codecs import ANY_PAYLOAD
from django_statekit.charts.definition import SYSTEM
from django_statekit.lifecycle import rules
from django_statekit.lifecycle.phases import move
from django_statekit.tables import Job

from . import job_changes
from .access import identify
from .bound_machine import BoundMachine
from .child_relations import Relation, relation_of
from .history_entries import Cause
from .locked_row import LockedRow
from .new_jobs import restore_job
from .notify_parents import take_notices
from .write_step import write_step

# Raw SQL leaves no notice, so a join also looks again after as long as it has waited so far.
_SOONEST_LOOK = timedelta(minutes=5)
_LATEST_LOOK = timedelta(days=1)


def join_jobs(row: LockedRow, bound: BoundMachine) -> list[Job]:
    """The jobs of the row's joins, made again if they are missing. Looking again does no harm."""
    names = sorted(row.state(bound).jobs.keys() & bound.machine.chart.joins)
    return [restore_job(row, bound, Job.Kind.JOIN, name, row.now) for name in names]


def wake_joins(row: LockedRow, bound: BoundMachine) -> None:
    """Make the row's joins due as of their latest notices, which decide a race with a timer."""
    notices = take_notices(row, bound)
    for job in join_jobs(row, bound) if notices else ():
        latest = notices.get(bound.machine.chart.joins[job.name].definition.relation)
        if latest and job.due_since and not job.step_failures:
            due = latest if job.status == Job.Status.WAITING else max(latest, job.due_since)
            job_changes.store(row.writes, job, move(job.state, "put off", due_at=due))


def check(row: LockedRow, bound: BoundMachine, job: Job) -> None:
    """Take the join's step if no child is open, and otherwise let its job wait."""
    join = bound.machine.chart.joins[job.name]
    relation = relation_of(bound, join)
    children = relation.children(row.db, row.instance)
    with row.writes.own_queries():
        if _is_still_open(relation, children, job.result.get("open")):
            return _wait(row, job, job.result)
        counts = relation.count_by_state(children)
        if any(map(relation.is_open, counts)):
            return _wait(row, job, {"open": _any_open(relation, children)})
    state, stored = row.state(bound), ANY_PAYLOAD.store(dict(counts))
    result = bound.machine.finish_join(
        state.snapshot, join.name, stored, instance=row.instance, now=row.now
    )
    # With no job left, the step sends no `on_exit`.
    state.jobs = {name: job_id for name, job_id in state.jobs.items() if name != join.name}
    row.writes.drop_job(job.id)
    row.jobs[job.id] = None
    write_step(row, bound, result, Cause(join.done_event, identify(SYSTEM), stored))
    return None


def _is_still_open(relation: Relation, children: QuerySet[Any], key: str | None) -> bool:
    if key is None:
        return False
    values = children.filter(pk=key).values_list(relation.child.name, flat=True)
    return any(map(relation.is_open, values))


def _any_open(relation: Relation, children: QuerySet[Any]) -> str | None:
    """A child to look at first next time, which spares counting them all while it is open.

    Chosen at random, it is replaced about ln(n) times, in whatever order n children finish.
    """
    rows = children.values_list("pk", relation.child.name)
    keys = [key for key, value in rows if relation.is_open(value)]
    return str(random.SystemRandom().choice(keys)) if keys else None


def _wait(row: LockedRow, job: Job, result: dict[str, Any]) -> None:
    pause = min(max(row.now - job.created_at, _SOONEST_LOOK), _LATEST_LOOK)
    waiting = rules.wait_for_children(job.state._replace(result=result), row.now + pause)
    job_changes.store(row.writes, job, waiting)
