"""Events, jobs, errors and durations as people read them."""

import json
from datetime import datetime
from typing import Any

from django.utils.formats import number_format
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_statekit.charts.adopt_and_force import ADOPTED, FORCED, SETTLED
from django_statekit.charts.machine import CREATED, DROPPED
from django_statekit.facade import DISCARDED, RETRIED
from django_statekit.lifecycle.steps import abandoned_event, compensation_event
from django_statekit.machine import Machine
from django_statekit.rejections import BROKEN_RULE, explain
from django_statekit.tables import Entry, Job


def event_labels(machine: Machine) -> dict[str, str]:
    """For each event that today's chart can put in history."""
    labels = {
        CREATED: _("Created"),
        ADOPTED: _("Adopted"),
        SETTLED: _("Moved on after adoption"),
        FORCED: _("Forced"),
        DROPPED: _("Deferred event dropped"),
        RETRIED: _("Job retried"),
        DISCARDED: _("Job discarded"),
    }
    for timer in machine.chart.timers.values():
        labels[timer.event] = _("Timer: %s") % timer.label
    for call in machine.chart.invocations.values():
        labels[call.done_event] = _("%s succeeded") % call.label
        labels[call.error_event] = _("%s failed") % call.label
        labels[compensation_event(call.name)] = _("Compensation of %s") % call.label
        labels[abandoned_event(call.name)] = _("Abandoned call of %s") % call.label
    for join in machine.chart.joins.values():
        labels[join.done_event] = _("%s finished") % join.label
    return labels | {name: str(event.label) for name, event in machine.events.items()}


def entry_label(entry: Entry, labels: dict[str, str]) -> str:
    """The event's label, with how a compensation ended and how many attempts a call took."""
    label = labels.get(entry.event, entry.event)
    if entry.deferred:
        label = _("%s (deferred)") % label
    if entry.event == DROPPED and entry.payload:
        label = _("%s (dropped)") % labels.get(entry.payload["event"], entry.payload["event"])
    if entry.outcome == "unknown":
        label = _("%s may have succeeded") % label
    elif entry.outcome:
        label = (_("%s failed") if entry.outcome == "failed" else _("%s succeeded")) % label
    if entry.attempts:
        attempts = ngettext("%d attempt", "%d attempts", entry.attempts) % entry.attempts
        label = f"{label} ({attempts})"
    return label


def job_name(job: Job) -> str:
    """Without the path of the state that it belongs to."""
    belongs_to_state = job.kind not in (Job.Kind.OUTPUT, Job.Kind.MESSAGE, Job.Kind.EVENT)
    return job.name.split("|", 1)[-1] if belongs_to_state else job.name


def job_due(job: Job, now: datetime) -> str:
    if job.due_at is None or (job.kind, job.status) == (Job.Kind.JOIN, Job.Status.WAITING):
        return ""
    seconds = (job.due_at - now).total_seconds()
    if seconds < 0:
        return _("%s overdue") % duration(-seconds)
    if job.status == Job.Status.RUNNING:
        return _("times out in %s") % duration(seconds)
    return _("in %s") % duration(seconds)


def first_line(text: str) -> str:
    return text.partition("\n")[0][:200]


def failure(error: Exception) -> str:
    if isinstance(error, BROKEN_RULE):
        return explain(error)
    return first_line(f"{type(error).__name__}: {error}")


def as_json(value: Any) -> str:
    def with_text_keys(part: Any) -> Any:
        if isinstance(part, dict):
            return {str(key): with_text_keys(item) for key, item in part.items()}
        return [*map(with_text_keys, part)] if isinstance(part, list) else part

    return json.dumps(with_text_keys(value), ensure_ascii=False, default=str)


def number(count: int) -> str:
    return number_format(count, use_l10n=True, force_grouping=True)


def duration(seconds: float) -> str:
    """In its two largest units, such as "3 h 20 min"."""
    if seconds < 1:
        return _("%d ms") % round(seconds * 1000)
    units = [(86400, _("%d d")), (3600, _("%d h")), (60, _("%d min")), (1, _("%d s"))]
    left = round(seconds)
    parts = []
    for size, form in [unit for unit in units if unit[0] <= left][:2]:
        count, left = divmod(left, size)
        if count:
            parts.append(form % count)
    return " ".join(parts)
