"""What the end of a job does to its machine."""

from datetime import datetime
from typing import Any, NamedTuple

from django_statekit.charts.definition import SYSTEM, Invoke
from django_statekit.charts.machine import BaseMachine
from django_statekit.charts.macrostep import Macrostep
from django_statekit.charts.nodes import INTERNAL, internal_event
from django_statekit.charts.snapshot import JOIN_DONE, Result, Snapshot, TimerState

from . import rules
from .phases import Effect, JobState

DISCARDED = f"{INTERNAL}discard"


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
    if name in result.kept:
        job = rules.keep_effect(job)
    job = rules.outcome_offered(job, now, taken=result.handled, chart_undoes=chart_undoes)
    if failed:
        return OutcomeStep(job, result if result.handled else None, invocation.error_event, stored)
    return OutcomeStep(job, result, invocation.done_event, stored)


def without_job(
    machine: BaseMachine, snapshot: Snapshot, name: str, instance: Any, now: datetime
) -> Result:
    """The step that discards the job of a timer or invocation. An `Every` goes on to its next."""
    step = Macrostep(machine, snapshot, DISCARDED, None, None, instance, SYSTEM, now)
    if timer := machine.chart.timers.get(name):
        step.use_up(timer)
    elif name in snapshot.timers:
        step.set_timer(name, TimerState(snapshot.timers[name].due, fired=True))
    elif join := machine.chart.joins.get(name):
        step.set_join(join, JOIN_DONE)
    else:
        step.forget({name})
    return step.result()


def compensation_event(name: str) -> str:
    """What history calls the compensation of the invocation with this job name."""
    path, _, label = name.partition("|")
    return internal_event("compensate", path, label)


def abandoned_event(name: str) -> str:
    """What history calls an invocation whose outcome was neither applied nor compensated."""
    path, _, label = name.partition("|")
    return internal_event("abandon", path, label)
