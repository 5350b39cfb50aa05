"""Running due timers and results: take their jobs, lock the rows that are free, and step.

Taking is committed first, so that a step which kills its process leaves a trace.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple
from uuid import UUID

from django.db import connections, transaction
from django.db.models import Model
from django.db.models.functions import Coalesce

from django_statekit.charts.errors import Stranded
from django_statekit.db import select_sql
from django_statekit.db.querysets import CHUNK, all_rows
from django_statekit.error_reports import report
from django_statekit.lifecycle import rules
from django_statekit.lifecycle.phases import move
from django_statekit.logs import logger
from django_statekit.rows import compensations, job_changes, joins
from django_statekit.rows.batches import Batch, Watcher
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label, no_such_machine
from django_statekit.rows.job_conversion import RENAMED
from django_statekit.rows.last_migrate import retired_timers
from django_statekit.rows.locked_row import LockedRow
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.rows.timers_and_results import apply_result, catch_up
from django_statekit.rows.write_step import fit_to_chart
from django_statekit.tables import Job

from .due import SHARE_ORDER, Share, jobs_of

_KILLED = f"Its worker died {rules.STEP_STRIKES} times while running its step."


class TakenStep(NamedTuple):
    """A job that this worker has a short lease on."""

    id: UUID
    machine: str
    model: str
    object_id: str
    strikes: int | None  # with the one for this lease

    @classmethod
    def of(cls, job: Job) -> "TakenStep":
        return cls(job.id, job.machine, job.model, job.object_id, job.strikes)

    @property
    def is_suspect(self) -> bool:
        return (self.strikes or 0) > 1


class Taken(NamedTuple):
    steps: list[TakenStep]
    has_more: bool
    failed: int = 0


class StepTaker:
    """Takes steps in batches. After a crash or a hang, it takes that batch's jobs one at a time."""

    def __init__(self, db: str) -> None:
        self.db = db
        self.size = CHUNK

    def take(self, share: Share, now: datetime, *, is_alone: bool = True) -> Taken:
        """`is_alone` says that no other step is running in this process."""
        size = self.size
        with transaction.atomic(using=self.db):
            found = self._lock(share, now)
            has_suspect = bool(found) and found[0].is_suspect
            steps = found[:1] if has_suspect else [each for each in found if not each.is_suspect]
            self.size = 1 if has_suspect else CHUNK
            if has_suspect and (steps[0].strikes or 0) > rules.STEP_STRIKES:
                set_aside(self.db, steps[0].id, _KILLED)
                return Taken([], True, failed=1)
            if has_suspect and steps[0].strikes == rules.STEP_STRIKES and not is_alone:
                # Its last try waits, or a slow but healthy step would share every death with it.
                self._lease([steps[0]._replace(strikes=rules.STEP_STRIKES - 1)], now)
                return Taken([], True)
            if steps:
                self._lease(steps, now)
        return Taken(steps, len(found) == size or len(steps) < len(found))

    def _lock(self, share: Share, now: datetime) -> list[TakenStep]:
        select_sql.lock_database(self.db, Job)
        jobs = jobs_of(self.db, Job.Lane.STEPS).filter(**share._asdict(), due_at__lte=now)
        can_skip = connections[self.db].features.has_select_for_update_skip_locked
        jobs = jobs.select_for_update(skip_locked=can_skip).order_by(*SHARE_ORDER)
        rows = jobs.values_list(*TakenStep._fields)[: self.size]
        return [TakenStep._make([*names, (strikes or 0) + 1]) for *names, strikes in rows]

    def _lease(self, steps: Sequence[TakenStep], now: datetime) -> None:
        """`rules.take_step` as one statement, which spares reading each job twice."""
        jobs = Job.objects.using(self.db).filter(id__in=[step.id for step in steps])
        jobs.update(
            ready_at=Coalesce("ready_at", "due_at"),
            due_at=now + rules.STEP_LEASE,
            strikes=steps[0].strikes,
        )


def set_aside(db: str, job_id: UUID, why: str) -> None:
    """Fail a step that cannot be run, so that its row and all other jobs can go on."""
    with job_changes.locked_jobs(db, [job_id], "wait") as (writes, jobs, now):
        for job in jobs:
            if job.is_due(Job.Lane.STEPS, now):
                report(logger, logging.ERROR, f"The {job} has failed. {why}", RuntimeError(why))
                job_changes.store(writes, job, rules.step_lost(job.state, why))


class StepWatcher(Watcher):
    """Also holds the steps that are being run, by their row's key."""

    steps: Mapping[object, Sequence[TakenStep]] = {}
    row: LockedRow | None = None  # the last to have its turn in this transaction

    def culprit(self, keys: Sequence[object]) -> UUID | None:
        """The job to blame for a hang. One job's turn may run others that its row has due."""
        if len(keys) > 1:
            return None
        if self.row and self.row.latest_job:
            return self.row.latest_job
        steps = self.steps[keys[0]]
        return steps[0].id if len(steps) == 1 else None


def run_steps(db: str, steps: Iterable[TakenStep], watcher: StepWatcher | None = None) -> int:
    """Returns how many were dealt with. The others' rows are busy, so they are handed back."""
    groups: dict[tuple[str, str], list[TakenStep]] = defaultdict(list)
    for step in steps:
        groups[step.machine, step.model].append(step)
    done = 0
    for (label, model), group in groups.items():
        if bound := machine_by_label(label):
            done += _Group(db, bound, group, watcher or StepWatcher()).run(bound.subclass(model))
        else:
            park = partial(job_changes.park, why=no_such_machine(label))
            done += _without_row(db, [step.id for step in group], park)
    return done


def _hand_back(writes: PendingWrites, job: Job, now: datetime) -> None:
    job_changes.store(writes, job, rules.hand_back_step(job.state, now))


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
    """The steps of one model's rows."""

    def __init__(
        self, db: str, bound: BoundMachine, steps: Sequence[TakenStep], watcher: StepWatcher
    ) -> None:
        self.db = db
        self.bound = bound
        self.watcher = watcher
        self.suspect = steps[0].id if steps[0].is_suspect else None
        by_row: dict[object, list[TakenStep]] = defaultdict(list)
        for step in steps:
            by_row[bound.key_from(step.object_id)].append(step)
        watcher.steps = by_row
        self.ids = {key: [step.id for step in own] for key, own in by_row.items()}

    def run(self, model: type[Model], keys: Sequence[object] | None = None) -> int:
        keys = list(self.ids) if keys is None else keys
        self.batch = Batch(
            self.db,
            self.bound,
            model,
            self.run_row,
            self.with_jobs,
            self.ids.get,
            "skip",
            self.watcher,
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
        if waiting := [i for key in unseen if key in present for i in self.ids[key]]:
            _without_row(self.db, waiting, _hand_back)
        if not (gone := [key for key in unseen if key not in present]):
            return done
        if model is not self.bound.model:
            return done + self.run(self.bound.model, gone)
        return done + _without_row(self.db, [i for key in gone for i in self.ids[key]], _end_orphan)

    def note_failure(self, key: object, error: Exception) -> None:
        if isinstance(error, Stranded):
            change = partial(job_changes.park, why=str(error))
        else:
            at_commit = key in self.batch.refused_at_commit
            change = partial(job_changes.step_raised, error=error, at_commit=at_commit)
        _without_row(self.db, self.ids[key], change)

    def with_jobs(self, keys: list[object]) -> list[object]:
        # On MySQL a key that differs only by case finds a row that has no jobs here.
        return [key for key in keys if key in self.ids]

    def run_row(self, row: LockedRow) -> None:
        self.watcher.row = row
        bound, contain = self.bound, self.batch.alone
        chart = bound.machine.chart
        if chart.joins:
            joins.wake_joins(row, bound)
            if not any(map(row.job, self.ids[row.key])):
                return  # They were notices, which do not know the class to take a step with.
        current_before = set(row.state(bound).jobs.values())
        catch_up(row, bound, contain=contain, suspect=self.suspect)
        for job_id in self.ids[row.key]:
            state = row.state(bound)
            is_current = job_id.hex in state.jobs.values()
            if job_id.hex in current_before and not is_current:
                continue  # `catch_up` has dealt with it.
            job = row.job(job_id)
            if job is None or not job.is_due(Job.Lane.STEPS, row.now):
                continue
            if (job.abandoned or job.kind == Job.Kind.EVENT) and job.run == state.run:
                apply_result(row, bound, job, contain=contain)
            elif not is_current:
                _end_orphan(row.writes, job, row.now)
            elif state.jobs.get(job.name) != job_id.hex:
                job_changes.park(row.writes, job, row.now, RENAMED)
            elif job.name in chart.invocations or job.name in chart.joins:
                apply_result(row, bound, job, contain=contain)
            elif job.name not in chart.timers:
                if job.name in retired_timers(row.writes, bound):
                    fit_to_chart(row, bound, drop=[job.name])
                else:
                    job_changes.park(row.writes, job, row.now, f'The chart has no "{job.name}".')
            elif (due := state.snapshot.timers[job.name].pending) and due > row.now:
                job_changes.store(row.writes, job, move(job.state, "put off", due_at=due))
            else:
                _hand_back(row.writes, job, row.now)
