"""Finding the jobs and rows that need attention, and repairing rows where that is safe."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum
from typing import Any
from uuid import UUID

from celery import current_app
from django.apps import apps
from django.db.models import Count, Min, OuterRef, Q, Subquery
from django.db.models.functions import Coalesce

from django_statekit.changes.work import TO_START
from django_statekit.charts import storage
from django_statekit.charts.definition import At, Every
from django_statekit.charts.errors import Stranded
from django_statekit.charts.snapshot import Snapshot, missing_joins
from django_statekit.charts.ticks import as_period, series_name
from django_statekit.conf import options
from django_statekit.db import clock
from django_statekit.db.querysets import all_rows, pages
from django_statekit.jobs.broker import SWEEP_TASK
from django_statekit.jobs.sweeps import last_heartbeat
from django_statekit.jobs.wakeups import has_broker
from django_statekit.lifecycle.rules import STEP_LEASE
from django_statekit.logs import log_error
from django_statekit.rows.batches import Batch
from django_statekit.rows.bound_machine import BoundMachine
from django_statekit.rows.job_changes import RECHECK
from django_statekit.rows.locked_row import LockedRow
from django_statekit.rows.timers_and_results import restore_timers
from django_statekit.rows.write_step import fit_to_chart
from django_statekit.tables import Job, LimitBucket, PausedLimit

from .rewriting import StoredMachine
from .stranded import Diagnosis, count_phrase

_EXAMPLES = 5
_FIX = "Run `manage.py statekit doctor --fix`."
_RESTART = (
    "Find out whether the job took effect. Then send an event, or force() the same state to start "
    "it again."
)


def stuck(now: datetime, grace: timedelta) -> dict[str, Q]:
    """A filter for each kind of stuck job. Each can use the index on lane and due time."""
    unfinished = Q(lane__in=Job.Lane.values)
    # A step that workers keep taking, only to find its row busy, is always about to be due.
    is_kept_waiting = Q(due_at__lte=now + STEP_LEASE, ready_at__lt=now - grace)
    return {
        "failed": unfinished & Q(status=Job.Status.FAILED, due_at=None),
        "parked": unfinished & Q(status=Job.Status.PARKED, due_at__lt=now + RECHECK + grace),
        "overdue": unfinished & (Q(due_at__lt=now - grace) | is_kept_waiting),
    }


def job_problems(db: str, grace: timedelta) -> Iterator[Diagnosis]:
    jobs, now = all_rows(Job, db).order_by(), clock.read(db)
    held = (Job.Status.PARKED, Job.Status.WAITING)
    filters = stuck(now, grace)
    late = jobs.filter(filters["overdue"]).exclude(status__in=held)
    since = Min(Coalesce("ready_at", "due_at"))
    for queue, count, oldest in late.values_list("queue").annotate(count=Count("pk"), since=since):
        where = f' in the queue "{queue}"' if queue else ""
        yield Diagnosis(
            f"{_jobs(count)} overdue{where}, the oldest by {_age(now - oldest)}.",
            "The sweep is not running, or no worker is keeping up. Check Celery beat and the "
            "workers, or run `manage.py statekit run --watch`.",
        )
    hints = {
        Job.Status.FAILED: "Read the last error in the admin's job list, then retry or discard.",
        Job.Status.PARKED: "The chart has no place for a parked job; its last error says why. "
        "Finish the deploy or migration, or discard it.",
    }
    halted = jobs.filter(filters["failed"] | filters["parked"]).order_by("status", "machine")
    for status, machine, count in halted.values_list("status", "machine").annotate(Count("pk")):
        some = halted.filter(status=status, machine=machine).order_by("id")
        rows = dict.fromkeys(some.values_list("object_id", flat=True)[:_EXAMPLES])
        keys = ", ".join([*rows] + ["..."] * (count > _EXAMPLES))
        where = f"{machine} ({'rows' if len(rows) > 1 else 'row'} {keys})"
        yield Diagnosis(f"{_jobs(count)} {status} on {where}.", hints[status])


def limit_notes(db: str) -> Iterator[str]:
    """What is waiting on each limit, which is no problem in itself."""
    name = all_rows(LimitBucket, db).filter(pk=OuterRef("limit_key")).values("name")
    jobs = all_rows(Job, db).filter(limit_key__isnull=False, status=Job.Status.LIMITED)
    waiting: Counter[str] = Counter()
    # Counted by key first, since MySQL would take names that differ in case for one.
    by_key = jobs.values_list("limit_key").annotate(count=Count("pk"), limit=Subquery(name))
    for _, count, limit in by_key.order_by():
        waiting[limit] += count
    paused, now = dict(all_rows(PausedLimit, db).values_list("name", "since")), clock.read(db)
    for limit in sorted({*waiting, *paused}, key=str):
        note = f'{_jobs(waiting[limit])} waiting on the limit "{limit}"'
        if limit in paused:
            note += f", which has been paused for {_age(now - paused[limit])}"
        yield f"{note}."


def _jobs(count: int) -> str:
    return "1 job is" if count == 1 else f"{count:,} jobs are"


def sweep_problems(db: str, grace: timedelta) -> Iterator[Diagnosis]:
    """Without the sweep, a timer beyond the horizon never fires, though none may be late yet."""
    if not has_broker() or current_app.conf.task_always_eager:
        return
    now, last = clock.read(db), last_heartbeat(db)
    cutoff = now - max(grace, timedelta(seconds=3 * options().SWEEP_INTERVAL))
    hint = "Check that Celery beat is running, and that a worker takes its tasks."
    waiting = all_rows(Job, db).filter(lane__in=Job.Lane.values, due_at__gt=now)
    if last and last < cutoff:
        yield Diagnosis(f"The sweep is not running: it last ran {_age(now - last)} ago.", hint)
    elif not last and waiting.filter(created_at__lt=cutoff).exists():
        yield Diagnosis("The sweep is not running: it has never run, and jobs are waiting.", hint)


def _age(length: timedelta) -> timedelta:
    return timedelta(seconds=round(length.total_seconds()))


def schedule_problems() -> Iterator[Diagnosis]:
    """Beat restores the sweep's entry whenever it starts, but never switches it back on."""
    if apps.is_installed("django_celery_beat"):
        tasks: Any = apps.get_app_config("django_celery_beat").get_model("PeriodicTask")
        sweeps = tasks.objects.filter(task=SWEEP_TASK)
        if set(sweeps.values_list("enabled", flat=True)) == {False}:
            yield Diagnosis(
                f'The sweep is not running: the periodic task "{SWEEP_TASK}" is disabled.',
                "Enable it in django-celery-beat's admin.",
            )


class RowProblem(Enum):
    """Each value is the end of the sentence "1 order has ...", and a hint."""

    UNSTARTED = ("not been started in the stored state", _FIX)
    UNMIGRATED = ("been written by code from before a migration", _FIX)
    TIMERS = ("a timer that is missing or out of date", _FIX)
    JOINS = ("not started to wait for children", _FIX)
    DEFERRED = ("a stored event that its state no longer defers", _FIX)
    TIMER_JOB = ("a timer whose job is missing", _FIX)
    CALL_JOB = ("an invocation whose job is missing", _RESTART)
    FINISHED_JOB = ("a pending timer or invocation whose job has finished", _RESTART)
    UNREADABLE = (
        "a context that no longer fits its type, or data from a newer django-statekit",
        "Make the type accept it, migrate the data, or upgrade.",
    )
    UNFIXABLE = ("raised an error while being fixed", "The log has each row's error.")


@dataclass
class RowScan:
    """Checks every row of one machine. Only rows that are being fixed are locked."""

    db: str
    bound: BoundMachine
    fix: bool = False
    seen: int = 0
    fixed: int = 0
    counts: dict[RowProblem, int] = field(default_factory=lambda: defaultdict(int))
    examples: dict[RowProblem, list[str]] = field(default_factory=lambda: defaultdict(list))

    def run(self, progress: Callable[["RowScan"], object]) -> Iterator[Diagnosis]:
        bound = self.bound
        columns = bound.field.attname, bound.data_field.attname, *bound.deadline_fields
        for page in pages(all_rows(bound.model, self.db), [bound.model._meta.pk.attname], *columns):
            found = [(key, problem) for key, *row in page if (problem := self._problem(key, *row))]
            found += self._without_jobs({key: data for key, _, data, *_ in page})
            if self.fix:
                found = self._fix(found, {key: data or {} for key, _, data, *_ in page})
            for key, problem in found:
                self.counts[problem] += 1
                if len(self.examples[problem]) < _EXAMPLES:
                    self.examples[problem].append(str(key))
            self.seen += len(page)
            progress(self)
        for problem, count in self.counts.items():
            what, hint = problem.value
            keys = ", ".join(self.examples[problem] + ["..."] * (count > _EXAMPLES))
            rows = count_phrase(bound.model, count, "has", "have")
            yield Diagnosis(f"{rows} {what} ({bound.label} {keys}).", hint)

    def _problem(
        self, key: Any, value: str | None, data: Any, *deadline_fields: Any
    ) -> RowProblem | None:
        machine, data = self.bound.machine, data or {}
        if self.bound.changes.would_misread(data):
            return RowProblem.UNREADABLE
        if self.bound.changes.row(value or "", data)[1] is not data or data.get(TO_START):
            return RowProblem.UNMIGRATED
        try:
            snapshot = storage.load(machine, value or "", data)
        except Stranded:
            # A state that no longer exists is counted by `stranded_rows`.
            return RowProblem.UNREADABLE if machine.configurations.parse(value or "") else None
        if data.get("row") != str(key) or not value == data["value"] == snapshot.value:
            return RowProblem.UNSTARTED
        if missing_joins(snapshot):
            return RowProblem.JOINS
        if snapshot.has_free_events():
            return RowProblem.DEFERRED
        fields = dict(zip(self.bound.deadline_fields, deadline_fields, strict=True))
        return None if _has_its_timers(snapshot, fields) else RowProblem.TIMERS

    def _without_jobs(self, stored: dict[Any, Any]) -> list[tuple[Any, RowProblem]]:
        """The rows that wait for a job that is missing or has finished."""
        awaited = _awaited_jobs(self.bound, stored)
        jobs = all_rows(Job, self.db).filter(id__in=awaited).values_list("id", "status")
        statuses = dict.fromkeys(awaited) | dict(jobs)
        lost = {job_id for job_id in awaited if statuses[job_id] in (None, *Job.FINISHED)}
        # Read those rows again: one that has taken a step meanwhile no longer waits for the job.
        rows = all_rows(self.bound.model, self.db).filter(pk__in={awaited[i][0] for i in lost})
        awaited = _awaited_jobs(
            self.bound, dict(rows.values_list("pk", self.bound.data_field.attname))
        )
        found = [
            (key, RowProblem.FINISHED_JOB if statuses[job_id] else if_missing)
            for job_id, (key, if_missing) in awaited.items()
            if job_id in lost
        ]
        return list(dict.fromkeys(found))

    def _fix(
        self, found: Sequence[tuple[Any, RowProblem]], stored: dict[Any, Any]
    ) -> list[tuple[Any, RowProblem]]:
        """Returns what is still wrong."""
        left = [(key, problem) for key, problem in found if problem.value[1] != _FIX]
        behind = [key for key, problem in found if problem is RowProblem.UNMIGRATED]
        StoredMachine(self.db, self.bound.field).rewrite_rows(behind, self.bound.changes.row)

        def repair(row: LockedRow) -> None:
            restore_timers(row, self.bound)
            if unknown := _unknown_timers(row.state(self.bound).snapshot):
                fit_to_chart(row, self.bound, drop=unknown)

        def job_ids(key: Any) -> list[UUID]:
            return list(_awaited_jobs(self.bound, {key: stored.get(key)}))

        by_class = defaultdict(list)
        for key in dict.fromkeys(key for key, problem in found if problem.value[1] == _FIX):
            by_class[stored[key].get("model", "")].append(key)
        for label, keys in by_class.items():
            batch = Batch(self.db, self.bound, self.bound.subclass(label), repair, job_ids=job_ids)
            for key, error in batch.run_in_chunks(keys):
                if error:
                    log_error(f"Could not fix {self.bound.label} {key}", error)
                    left.append((key, RowProblem.UNFIXABLE))
                else:
                    self.fixed += 1
        return left


def _unknown_timers(snapshot: Snapshot) -> list[str]:
    known = snapshot.configuration.chart.timers
    return [name for _, name in snapshot.pending_timers() if name not in known]


def _has_its_timers(snapshot: Snapshot, fields: dict[str, Any]) -> bool:
    if _unknown_timers(snapshot):
        return False
    for timer in () if snapshot.done else snapshot.configuration.timers:
        if (timer_state := snapshot.timers.get(timer.name)) is None:
            return False
        # Raw SQL can change an `At` field without moving its timer.
        if isinstance(at := timer.delay, At) and at.due(fields[at.field]) != timer_state.due:
            return False
        if isinstance(every := timer.delay, Every):
            if (ticks := snapshot.ticks.get(timer.name)) is None:
                return False
            since = fields[every.since] if every.since else ticks.entered
            if bool(since) != bool(timer_state.due):
                return False
            if since and series_name(since, as_period(every.period)) != ticks.series:
                return False
    return True


def _awaited_jobs(
    bound: BoundMachine, stored: dict[Any, Any]
) -> dict[UUID, tuple[Any, RowProblem]]:
    """For each job, the key of the row that waits for it, and the problem if it is missing."""
    joins = dict.fromkeys(bound.machine.chart.joins, RowProblem.JOINS)
    return {
        UUID(job_id): (
            key,
            RowProblem.TIMER_JOB
            if name in data.get("timers", ())
            else joins.get(name, RowProblem.CALL_JOB),
        )
        for key, data in stored.items()
        if data and data.get("row") == str(key)
        for name, job_id in data.get("jobs", {}).items()
    }
