"""What the end of a job does to its machine."""

from datetime import datetime
from typing import Any, NamedTuple

from django_statekit.charts.definition import Invoke
from django_statekit.charts.machine import BaseMachine
from django_statekit.charts.nodes import internal_event
from django_statekit.charts.snapshot import JOIN_DONE, Result, Snapshot, TimerState

from . import rules
from .phases import Effect, JobState


class UndoneByChart(Invoke):
    """An invocation whose `on_error` undoes an unknown outcome itself, as a saga's does."""


class OutcomeStep(NamedTuple):
    job: JobState
    result: Result | None  # None for a failure that no transition takes
    event: str
    stored_payload: Any


def offer_outcome(
    machine: BaseMachine, snapshot: Snapshot, name: str, job: JobState, instance: Any, now: datetime
) -> OutcomeStep:
    """Run `on_done` or `on_error` for an invocation whose calls have ended."""
    invocation = machine.chart.invocations[name]
    failed = job.effect != Effect.DONE
    stored = job.result["error" if failed else "value"]
    result = machine.finish(snapshot, name, stored, failed=failed, instance=instance, now=now)
    chart_undoes = isinstance(invocation.definition, UndoneByChart)
    job = rules.outcome_offered(job, now, taken=result.handled, chart_undoes=chart_undoes)
    if failed:
        return OutcomeStep(job, result if result.handled else None, invocation.error_event, stored)
    return OutcomeStep(job, result, invocation.done_event, stored)


def without_job(snapshot: Snapshot, name: str) -> Snapshot:
    """The snapshot once the job of a timer or invocation has been discarded."""
    timers, invocations = dict(snapshot.timers), dict(snapshot.invocations)
    if name in timers:
        timers[name] = TimerState(timers[name].due, fired=True)
    if name in snapshot.configuration.chart.joins:
        invocations[name] = invocations[name]._replace(input=JOIN_DONE)
    else:
        invocations.pop(name, None)
    return snapshot.replace(timers=timers, invocations=invocations)


def compensation_event(name: str) -> str:
    """What history calls the compensation of the invocation with this job name."""
    path, _, label = name.partition("|")
    return internal_event("compensate", path, label)
