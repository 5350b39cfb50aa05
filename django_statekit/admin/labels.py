"""What people call a chart's events, calls and timers."""

from datetime import timedelta
from typing import Any

from django.utils.translation import gettext as _

from django_statekit.charts.adopt_and_force import ADOPTED, FORCED
from django_statekit.charts.definition import Every
from django_statekit.charts.machine import CREATED, DROPPED
from django_statekit.charts.names import function_name, humanize
from django_statekit.charts.nodes import Invocation, Timer
from django_statekit.facade import DISCARDED, RETRIED, machine_by_label
from django_statekit.lifecycle.steps import abandoned_event, compensation_event
from django_statekit.machine import Machine
from django_statekit.tables import Job

from .formatting import duration


def function_label(function: Any) -> str:
    """Empty for a lambda."""
    return humanize(function_name(function).strip("_"))


def call_label(call: Invocation) -> str:
    return str(call.definition.label or humanize(call.label))


def compensation_label(call: Invocation) -> str:
    undo = call.definition.compensate
    return (undo and function_label(undo)) or _("Undoing “%s”") % call_label(call)


def timer_label(timer: Timer) -> str:
    """What it will do, in words that "in 20 s" can follow."""
    branches = timer.node.on.get(timer.event, ())
    if described := next((each.description for each in branches if each.description), None):
        return str(described).rstrip(".")
    if len(branches) == 1:
        [only] = branches
        if targets := ", ".join(str(target.label) for target in only.targets):
            return (_("May move to “%s”") if only.guard else _("Moves to “%s”")) % targets
        if actions := ", ".join(filter(None, map(function_label, only.actions))):
            return actions
    return humanize(timer.label) if callable(timer.delay) else _("Timer")


def delay_label(timer: Timer) -> str:
    delay = timer.delay
    if isinstance(delay, timedelta):
        return _("after %s") % duration(delay.total_seconds())
    if isinstance(delay, Every) and isinstance(delay.period, timedelta):
        return _("every %s") % duration(delay.period.total_seconds())
    return timer.label.replace("_", " ")


def event_label(machine: Machine | None, event: str) -> str:
    declared = machine.events.get(event) if machine else None
    return str(declared.label) if declared else humanize(event)


def event_labels(machine: Machine) -> dict[str, str]:
    """For each event that today's chart can put in history."""
    labels = {
        CREATED: _("Created"),
        ADOPTED: _("Adopted"),
        FORCED: _("Forced"),
        DROPPED: _("Deferred event dropped"),
        RETRIED: _("Job retried"),
        DISCARDED: _("Job discarded"),
    }
    for timer in machine.chart.timers.values():
        labels[timer.event] = _("Timer: %s") % delay_label(timer)
    for call in machine.chart.invocations.values():
        labels[call.done_event] = _("%s succeeded") % call_label(call)
        labels[call.error_event] = _("%s failed") % call_label(call)
        labels[compensation_event(call.name)] = compensation_label(call)
        labels[abandoned_event(call.name)] = call_label(call)
    for join in machine.chart.joins.values():
        labels[join.done_event] = _("%s finished") % humanize(join.label)
    return labels | {name: str(event.label) for name, event in machine.events.items()}


def job_label(machine: Machine | None, kind: str, name: str) -> str:
    """It takes what history keeps of a job. One that the chart lacks goes by its name."""
    if kind == Job.Kind.MESSAGE:
        target = machine_by_label(name.partition(" ")[0])
        return _("Message to %s") % (target.model._meta.verbose_name if target else _("a row"))
    if kind == Job.Kind.EVENT:
        return event_label(machine, name)
    if kind == Job.Kind.OUTPUT:
        return humanize(name)
    if machine and (timer := machine.chart.timers.get(name)):
        return timer_label(timer)
    if machine and (call := machine.chart.invocations.get(name)):
        return compensation_label(call) if kind == Job.Kind.COMPENSATION else call_label(call)
    return humanize(name.split("|", 1)[-1])
