"""Which of an executor's timers is next. A timer has a job state only once its step has raised."""

from collections.abc import Container
from datetime import datetime

from django_statekit.charts.snapshot import Snapshot, TimerState
from django_statekit.lifecycle import rules
from django_statekit.lifecycle.phases import FAILED, JobState, Kind, move, new_state


class Timers:
    def __init__(self, in_chart: Container[str]) -> None:
        self._in_chart = in_chart
        self._raised: dict[str, tuple[TimerState, JobState]] = {}

    def first(self, snapshot: Snapshot) -> tuple[datetime, str] | None:
        """The next time to fire a timer, and its name."""
        first = None
        for due, name in snapshot.pending_timers():
            job = self._job(snapshot, name)
            at = job.due_at if job else due
            if at and name in self._in_chart and (first is None or at < first[0]):
                first = (at, name)
        return first

    def step_raised(self, snapshot: Snapshot, name: str, now: datetime, error: Exception) -> int:
        """Returns how many times in a row it has raised."""
        job = self._job(snapshot, name) or new_state(Kind.TIMER, now, {})
        job = rules.step_raised(job, now, error)
        self._raised[name] = (snapshot.timers[name], job)
        return job.step_failures

    def fail(self, snapshot: Snapshot, name: str, now: datetime) -> None:
        self._raised[name] = (snapshot.timers[name], move(new_state(Kind.TIMER, now, {}), "fail"))

    def failed(self, snapshot: Snapshot) -> list[str]:
        jobs = {name: self._job(snapshot, name) for name in self._raised}
        return [name for name, job in jobs.items() if job and job.phase in FAILED]

    def retry_failed(self, snapshot: Snapshot, now: datetime) -> None:
        for name in self.failed(snapshot):
            timer, job = self._raised[name]
            self._raised[name] = (timer, rules.retry(job, now))

    def _job(self, snapshot: Snapshot, name: str) -> JobState | None:
        timer, job = self._raised.get(name, (None, None))
        # By identity: a later visit to the state has a new timer under the same name.
        return job if timer is snapshot.timers.get(name) else None
