"""The commonest fit, made on a row's stored data: a full step takes twice as long."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from uuid import UUID

from django_statekit.changes.base import Data
from django_statekit.changes.paths import entered_key
from django_statekit.changes.work import TO_START
from django_statekit.rows.bound_machine import BoundMachine
from django_statekit.rows.new_jobs import new_timer_job
from django_statekit.rows.pending_writes import PendingWrites


def needs_only_fixed_timers(bound: BoundMachine, key: object, value: str, data: Data) -> bool:
    """Whether the row has started, and can lack nothing but timers of a fixed duration."""
    configuration = bound.machine.configurations.parse(value)
    if not configuration or configuration.done or configuration.moving_timers:
        return False
    if data.get("row") != str(key) or not data.get("value") == value == configuration.value:
        return False
    if bound.machine.chart.joins or data.keys() & {TO_START, "deferred", "ticks"}:
        return False
    if bound.changes.would_misread(data) or bound.changes.row(value, data)[1] is not data:
        return False
    timers = data.get("timers", {})
    return not any(fired for _, fired in timers.values()) and all(
        isinstance(timer.delay, timedelta) and entered_key(timer.node.path) in data["entered"]
        for timer in configuration.timers
        if timer.name not in timers
    )


def fit_fixed_timers(
    writes: PendingWrites,
    bound: BoundMachine,
    data: Data,
    is_dropped: Callable[[str], bool],
    now: datetime,
) -> Data:
    """For a locked row that `needs_only_fixed_timers`. Returns its new data."""
    timers, jobs = dict(data.get("timers", {})), dict(data.get("jobs", {}))
    for name in list(filter(is_dropped, timers)):
        del timers[name]
        if job_id := jobs.pop(name, None):
            writes.drop_job(UUID(job_id))
    configuration = bound.machine.configurations.parse(data["value"])
    for timer in configuration.timers if configuration else ():
        if timer.name not in timers and isinstance(timer.delay, timedelta):
            entered = data["entered"][entered_key(timer.node.path)]
            due = datetime.fromtimestamp(entered, UTC) + timer.delay
            writes.add_job(job := new_timer_job(writes.db, bound, data, timer.name, due, now))
            timers[timer.name], jobs[timer.name] = [due.isoformat(), False], job.id.hex
    fitted = data | {"timers": timers, "jobs": jobs}
    return {key: part for key, part in fitted.items() if part or key not in ("timers", "jobs")}
