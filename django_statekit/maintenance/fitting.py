"""Fitting stored rows to today's chart: after `migrate`, and after old code has moved them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from django.db import transaction

from django_statekit.changes.base import Change, Data
from django_statekit.changes.log import APPLIED
from django_statekit.changes.paths import rekeyed
from django_statekit.changes.states import MoveState
from django_statekit.changes.work import TO_START
from django_statekit.charts import adopt_and_force, storage
from django_statekit.charts.errors import Stranded
from django_statekit.db import clock
from django_statekit.db.clock import history_time
from django_statekit.db.querysets import all_rows, chunks, pages
from django_statekit.logs import log_error
from django_statekit.rows.batches import Batch
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label
from django_statekit.rows.job_conversion import convert_job
from django_statekit.rows.last_migrate import UNKNOWN, listeners_of
from django_statekit.rows.locked_row import LockedRow
from django_statekit.rows.new_invocations import LastCalls, last_calls
from django_statekit.rows.notify_parents import notify_old_parents
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.rows.write_step import fit_to_chart, release_deferred
from django_statekit.tables import Entry, FittedChart, Job

from .fixed_timers import fit_fixed_timers, needs_only_fixed_timers
from .rewriting import Progress, StoredMachine, cancel_job, unfinished_jobs

WATCH = timedelta(days=1)  # how long after the last sign of old code the sweep looks for more
_OVERLAP = timedelta(seconds=30)  # An entry is dated before its transaction commits.
_ENTRIES_PER_SWEEP = 20_000


def chart_details(bound: BoundMachine) -> dict[str, Any]:
    """What decides whether a row fits. Unlike the outline, it has this environment's durations."""
    states = {
        path: [
            node.kind,
            {t.name: t.role for t in node.timers} | {j.name: "" for j in node.joins},
            [*node.deferred],
        ]
        for path, node in bound.machine.chart.nodes.items()
    }
    return {"states": states, APPLIED: bound.changes.mark}


class Fitter:
    """Reads rows without a lock, and locks only those that do not fit.

    It drops the timers that the chart lacks: all of them, or only those in `retired`.
    """

    def __init__(
        self, stored: StoredMachine, bound: BoundMachine, retired: Collection[str] | None = None
    ) -> None:
        self.stored, self.bound, self.retired = stored, bound, retired
        self.columns = bound.field.attname, bound.data_field.attname
        self.fitted = 0
        self.errors: dict[Any, Exception] = {}
        self._calls: LastCalls = {}
        self._starting: set[Any] = set()

    def fit(self, rows: Iterable[tuple[Any, str | None, Data | None]]) -> None:
        log, behind, unfit = self.bound.changes, {}, defaultdict(list)
        self._starting, self._calls, quick = set(), {}, []
        for key, stored_value, stored_data in rows:
            try:
                value, data = log.row(stored_value or "", stored_data or {})
            except Exception as error:
                self.errors[key] = error
                continue
            if stored_data and data is not stored_data:
                behind[key] = stored_data.get("jobs", {}).values()
            if not self._needs_fit(value, data):
                continue
            if needs_only_fixed_timers(self.bound, key, value, data):
                quick.append(key)
            else:
                unfit[data.get("model", "")].append(key)
            if data.get(TO_START):
                self._starting.add(key)
        self.stored.rewrite_rows(list(behind), log.row)
        for ids in chunks([job_id for own in behind.values() for job_id in own]):
            jobs = unfinished_jobs(self.stored.db).filter(id__in=ids)
            self.stored.rewrite_jobs(jobs, self._convert_job)
        done, now = set(behind), clock.estimate(self.stored.db)

        def fit_timers(writes: PendingWrites, key: Any, value: str, data: Data) -> tuple[str, Data]:
            if not needs_only_fixed_timers(self.bound, key, value, data):
                unfit[data.get("model", "")].append(key)  # It has taken a step meanwhile.
                return value, data
            done.add(key)
            return value, fit_fixed_timers(writes, self.bound, data, self._is_dropped, now)

        self.stored.edit_rows(quick, fit_timers)
        for label, keys in unfit.items():
            model = self.bound.subclass(label)
            batch = Batch(self.stored.db, self.bound, model, self._fit_row, self._read_calls)
            for key, outcome in batch.run_in_chunks(keys):
                if outcome is True:
                    done.add(key)
                elif isinstance(outcome, Exception) and not isinstance(outcome, Stranded):
                    self.errors[key] = outcome
        self.fitted += len(done)

    def _convert_job(self, writes: PendingWrites, job: Job, now: datetime) -> None:
        is_cancelled = self.bound.changes.cancels(job.name, job.data)
        convert_job(writes, job)
        if is_cancelled:
            cancel_job(writes, job, now)

    def _needs_fit(self, value: str, data: Data) -> bool:
        machine = self.bound.machine
        if (configuration := machine.configurations.parse(value)) is None:
            return False
        if data.get(TO_START) or "deferred" in data or (value and value != configuration.value):
            return True
        joins = (join.name for node in configuration.nodes for join in node.joins)
        if not configuration.done and any(n not in data.get("invocations", ()) for n in joins):
            return True
        if "value" not in data:
            return bool(configuration.timer_names)  # Adoption can wait, unless a timer needs it.
        if data["value"] != value or (configuration.done and data.get("jobs")):
            return True
        if any(map(self._is_dropped, data.get("ticks", ()))):
            return True
        timers = data.get("timers", {})
        if any(name not in timers for name in configuration.timer_names):
            return True
        if not any(fired for _, fired, *_ in timers.values()):
            return any(map(self._is_dropped, timers))
        parts = {key: data[key] for key in data.keys() & {"timers", "roles"}}
        snapshot = storage.load(machine, value, parts)
        # A fired timer that the chart lacks stays, or the code that knows it would start it again.
        kept = {n: t for n, t in snapshot.timers.items() if n in machine.chart.timers}
        pending = (name for name, timer in snapshot.timers.items() if not timer.fired)
        is_as_charted = adopt_and_force.has_its_timers(snapshot.replace(timers=kept))
        return not is_as_charted or any(map(self._is_dropped, pending))

    def _is_dropped(self, timer: str) -> bool:
        is_unknown = timer not in self.bound.machine.chart.timers
        return is_unknown and (self.retired is None or timer in self.retired)

    def _read_calls(self, keys: list[Any]) -> list[Any]:
        starting = [str(key) for key in keys if key in self._starting]
        self._calls |= last_calls(self.stored.db, self.bound, starting)
        return keys

    def _fit_row(self, row: LockedRow) -> bool:
        """Says whether it changed the row."""
        before = row.state(self.bound)
        pending = (name for name, timer in before.snapshot.timers.items() if not timer.fired)
        drop = set(filter(self._is_dropped, (*pending, *before.snapshot.ticks)))
        calls = self._calls if row.key in self._starting else None
        fit_to_chart(row, self.bound, drop=drop, calls=calls)
        if row.state(self.bound).snapshot.has_free_events():
            release_deferred(row, self.bound)
        return row.state(self.bound) is not before


def record_listeners(db: str, bound: BoundMachine) -> None:
    """From now on, a process that lacks one of them still leaves jobs for it."""
    chart, listeners = (
        all_rows(FittedChart, db).get_or_create(pk=bound.label)[0],
        listeners_of(bound),
    )
    if chart.listeners != listeners:
        gone = {name for _, name, _ in chart.listeners} - {name for _, name, _ in listeners}
        outputs = unfinished_jobs(db).filter(machine=bound.label, kind=Job.Kind.OUTPUT)
        chart.listeners = listeners
        chart.save(update_fields=["listeners"])
        outputs.filter(name__in=gone, data__has_key=UNKNOWN).delete()


def is_fitted(db: str, bound: BoundMachine) -> bool:
    found = all_rows(FittedChart, db).filter(pk=bound.label).values_list("details", flat=True)
    return list(found) == [chart_details(bound)]


def fit_machine(db: str, bound: BoundMachine, since: datetime, progress: Progress | None) -> Fitter:
    """Fit the rows in the states that have changed since the last time that this finished.

    `since` is when the migration began, and so when old code may have begun to undo it.
    """
    chart = all_rows(FittedChart, db).get(pk=bound.label)
    stored, details = StoredMachine(db, bound.field, progress), chart_details(bound)
    changes = bound.changes.missing(chart.details)
    states, before = details["states"], chart.details.get("states", {})
    changed = _changed_states(before, changes, states)
    timers = {*chart.retired, *(name for _, timers, _ in before.values() for name in timers)}
    for change in changes:
        timers |= set(map(change.work_name, timers))

    fitter = Fitter(stored, bound)
    retired = timers - bound.machine.chart.timers.keys()
    rows = list(stored.rows_where(lambda value: _is_affected(bound, changed, value)))
    # Rows keep the ticks that count from a field, whichever state they are in.
    if any(" since " in name for name in retired.difference(chart.retired)):
        rows.append(stored.holding("ticks"))
    for page in stored.read("fitting rows", rows, *fitter.columns):
        fitter.fit(page)
        if changes:
            _tell_parents(db, bound, page)
    if fitter.errors:
        return fitter
    # Old code may write what any change has converted, whatever state the row is in.
    watched = changed | {
        path for path in {*states, *before} if any(c.affects(path) for c in changes)
    }
    if chart.details or stored.rows.exists():
        chart.watched = sorted(watched.union(chart.watched if chart.watch_from else ()))
        chart.watch_from = min(since - _OVERLAP, chart.watch_from or since)
        chart.watch_until = clock.read(db) + WATCH
    chart.details, chart.retired = details, sorted(retired)
    chart.save(update_fields=["details", "retired", "watched", "watch_from", "watch_until"])
    return fitter


def _changed_states(before: Data, changes: Sequence[Change], states: Data) -> set[str]:
    """Those whose rows may not fit. A state that was only renamed is not among them."""
    changed: set[str] = set()
    for change in changes:
        changed = set(map(change.path, changed))
        is_plain_rename = isinstance(change, MoveState) and not (
            change.merge or change.new in before
        )
        if change.state_to_fit is not None and not is_plain_rename:
            changed.add(change.state_to_fit)
        before = {
            path: [kind, rekeyed(timers, change.work_name), deferred]
            for path, (kind, timers, deferred) in rekeyed(before, change.path).items()
        }
    for path, state in states.items():
        if state != before[path] if path in before else state[1]:
            changed.add(path)
    return changed


def _tell_parents(db: str, bound: BoundMachine, rows: Sequence[Any]) -> None:
    """A merge may have finished a child, with no step to say so."""
    for relation in bound.parents:
        if closed := [key for key, value, _ in rows if not relation.is_open(value)]:
            with transaction.atomic(using=db):
                notify_old_parents(db, [relation], closed)


def _is_affected(bound: BoundMachine, states: Collection[str], value: str) -> bool:
    configuration = bound.machine.configurations.parse(value)
    if configuration is None:
        return bound.changes.value(value) != value
    is_incomplete = value not in ("", configuration.value)
    return is_incomplete or not configuration.paths.isdisjoint(states)


def fit_moved_rows(db: str, **kwargs: Any) -> bool:
    """For the sweep. Each step leaves an entry, so history shows which rows old code has moved.

    Says whether there was any reason to look.
    """
    charts = list(all_rows(FittedChart, db).filter(watch_from__isnull=False))
    for chart in charts:
        bound = machine_by_label(chart.machine)
        if bound and chart.details == chart_details(bound):
            try:
                _fit_moved_rows(db, bound, chart)
            except Exception as error:
                log_error(f"Could not fit the rows of {chart.machine}", error)
    return bool(charts)


def _fit_moved_rows(db: str, bound: BoundMachine, chart: FittedChart) -> None:
    now, stored = clock.read(db), StoredMachine(db, bound.field)
    fitter, seen = Fitter(stored, bound, chart.retired), 0
    is_affected = cache(lambda value: _is_affected(bound, chart.watched, value))
    entries = all_rows(Entry, db).filter(
        machine=chart.machine, created_at__gte=history_time(chart.watch_from)
    )
    resume_at: datetime | None = max(chart.watch_from, now - _OVERLAP)
    for page in pages(entries, ["created_at", "id"], "object_id", "target"):
        moved = {bound.key_from(row) for _, _, row, target in page if is_affected(target)}
        _fit_keys(fitter, list(moved))
        if (seen := seen + len(page)) >= _ENTRIES_PER_SWEEP:
            reached = page[-1][0].astimezone()
            if chart.watch_from < reached < now - _OVERLAP:
                resume_at = reached
                break
    else:
        if now > chart.watch_until and not fitter.fitted:
            resume_at = None
    for key, error in fitter.errors.items():
        log_error(f"Could not fit {chart.machine} {key}", error)
    unchanged = all_rows(FittedChart, db).filter(pk=chart.pk, watch_until=chart.watch_until)
    until = now + WATCH if fitter.fitted else chart.watch_until
    unchanged.update(watch_from=resume_at, watch_until=until)


def _fit_keys(fitter: Fitter, keys: Sequence[Any]) -> None:
    stored = fitter.stored
    for chunk in chunks(keys):
        fitter.fit(stored.rows.filter(pk__in=chunk).values_list(stored.pk.attname, *fitter.columns))
