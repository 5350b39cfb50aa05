"""Running due timers and results: lock the rows that are free, then read their jobs again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple
from uuid import UUID

from django.db.models import Model

from django_statekit.charts.errors import Stranded
from django_statekit.db.querysets import all_rows
from django_statekit.lifecycle import rules
from django_statekit.lifecycle.phases import move
from django_statekit.rows import compensations, job_changes, joins
from django_statekit.rows.batches import Batch
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label, no_such_machine
from django_statekit.rows.locked_row import LockedRow
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.rows.timers_and_results import apply_result, catch_up
from django_statekit.tables import Job


class Candidate(NamedTuple):
    """A job as it looked without a lock."""

    id: UUID
    due_at: datetime
    machine: str
    model: str
    object_id: str


def run_steps(db: str, candidates: Iterable[Candidate]) -> int:
    """Returns how many were dealt with. The others' rows are busy."""
    groups: dict[tuple[str, str], list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        groups[candidate.machine, candidate.model].append(candidate)
    done = 0
    for (label, model), group in groups.items():
        if bound := machine_by_label(label):
            done += _Group(db, bound, group).run(bound.subclass(model))
        else:
            park = partial(job_changes.park, why=no_such_machine(label))
            done += _without_row(db, [candidate.id for candidate in group], park)
    return done


def _end_orphan(writes: PendingWrites, job: Job, now: datetime) -> None:
    """The job's row is gone, or no longer waits for it."""
    if job.abandoned:
        compensations.record_without_row(writes, job, now)
    else:
        job_changes.store(writes, job, rules.discard(job.state, now))


def _without_row(
    db: str, ids: Sequence[UUID], change: Callable[[PendingWrites, Job, datetime], None]
) -> int:
    with job_changes.locked_jobs(db, ids, "skip") as (writes, jobs, now):
        for job in jobs:
            if job.is_due(Job.Lane.STEPS, now):
                change(writes, job, now)
    return len(jobs)


class _Group:
    """The candidates of one model's rows."""

    def __init__(self, db: str, bound: BoundMachine, candidates: Iterable[Candidate]) -> None:
        self.db = db
        self.bound = bound
        self.ids: dict[object, list[UUID]] = defaultdict(list)
        for candidate in candidates:
            self.ids[bound.key_from(candidate.object_id)].append(candidate.id)

    def run(self, model: type[Model], keys: Sequence[object] | None = None) -> int:
        keys = list(self.ids) if keys is None else keys
        self.batch = Batch(
            self.db, self.bound, model, self.run_row, self.with_jobs, self.ids.get, "skip"
        )
        outcomes = self.batch.run(keys)
        done = 0
        for key, outcome in outcomes.items():
            done += len(self.ids[key])
            if isinstance(outcome, Exception):
                self.note_failure(key, outcome)
        unseen = [key for key in keys if key not in outcomes]
        if not unseen:
            return done
        # A row that was skipped is busy, not deleted.
        pk = self.bound.model._meta.pk.attname
        busy = all_rows(model, self.db).filter(**{f"{pk}__in": unseen})
        present = set(busy.values_list(pk, flat=True))
        if not (gone := [key for key in unseen if key not in present]):
            return done
        if model is not self.bound.model:
            return done + self.run(self.bound.model, gone)
        return done + _without_row(self.db, [i for key in gone for i in self.ids[key]], _end_orphan)

    def note_failure(self, key: object, error: Exception) -> None:
        if isinstance(error, Stranded):
            change = partial(job_changes.park, why=str(error))
        else:
            change = partial(job_changes.step_raised, error=error)
        _without_row(self.db, self.ids[key], change)

    def with_jobs(self, keys: list[object]) -> list[object]:
        # On MySQL a key that differs only by case finds a row that has no jobs here.
        return [key for key in keys if key in self.ids]

    def run_row(self, row: LockedRow) -> None:
        bound, contain = self.bound, self.batch.alone
        chart = bound.machine.chart
        if chart.joins:
            joins.wake_joins(row, bound)
            if not any(map(row.job, self.ids[row.key])):
                return  # They were notices, which do not know the class to take a step with.
        current_before = set(row.record(bound).jobs.values())
        catch_up(row, bound, contain=contain)
        for job_id in self.ids[row.key]:
            record = row.record(bound)
            is_current = job_id.hex in record.jobs.values()
            if job_id.hex in current_before and not is_current:
                continue  # `catch_up` has dealt with it.
            job = row.job(job_id)
            if job is None or not job.is_due(Job.Lane.STEPS, row.now):
                continue
            if (job.abandoned or job.kind == Job.Kind.EVENT) and job.run == record.run:
                apply_result(row, bound, job, contain=contain)
            elif not is_current:
                _end_orphan(row.writes, job, row.now)
            elif job.name in chart.invocations or job.name in chart.joins:
                apply_result(row, bound, job, contain=contain)
            elif job.name not in chart.timers:
                job_changes.park(row.writes, job, row.now, f'The chart has no "{job.name}".')
            elif (due := record.snapshot.timers[job.name].pending) and due > row.now:
                job_changes.store(row.writes, job, move(job.state, "put off", due_at=due))
