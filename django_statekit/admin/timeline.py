"""A row's history, as people read it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from django.http import QueryDict
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_statekit.charts.errors import ChartError
from django_statekit.charts.machine import DROPPED
from django_statekit.charts.names import humanize
from django_statekit.charts.nodes import INTERNAL
from django_statekit.facade import DISCARDED, RETRIED, BoundMachine, relation_of
from django_statekit.lifecycle.steps import compensation_event
from django_statekit.models import Handle
from django_statekit.presentation import whole_number
from django_statekit.tables import Entry

from . import formatting, labels
from .job_progress import after_retries

_STEPS = 10
_FACTS_IN_VIEW, _TEXT_IN_VIEW = 6, 300


@dataclass
class TimelineStep:
    entry: Entry
    title: str
    time: str
    move: str = ""
    notes: list[str] = field(default_factory=list)
    facts: list[tuple[str, str]] = field(default_factory=list)
    folded: str = ""  # the heading of the facts, if they start out of view


class Wording:
    def __init__(self, bound: BoundMachine) -> None:
        self.bound, self.machine = bound, bound.machine
        self.labels = labels.event_labels(self.machine)
        chart = self.machine.chart
        self.joins = {join.done_event: join for join in chart.joins.values()}
        self.undone = {compensation_event(name): call for name, call in chart.invocations.items()}

    def step(self, entry: Entry) -> TimelineStep:
        step = TimelineStep(entry, self.title(entry), formatting.moment(entry.created_at))
        if entry.source != entry.target:
            source = self.machine.label(entry.source) if entry.source else ""
            step.move = f"{source} → {self.machine.label(entry.target)}"
        step.notes = list(self._notes(entry))
        kind = _kind(entry.event)
        if not kind or entry.event == DROPPED:
            payload = (entry.payload or {}).get("payload") if kind else entry.payload
            step.facts = formatting.facts(payload)
            length = sum(len(text) for _name, text in step.facts)
            if len(step.facts) > _FACTS_IN_VIEW or length > _TEXT_IN_VIEW:
                step.folded = _("Details")
        elif kind == "result" and entry.event not in self.joins:
            # Mostly another system's ids, which are for looking things up there.
            step.facts, step.folded = formatting.facts(entry.payload), _("Result")
        return step

    def title(self, entry: Entry) -> str:
        label, payload = self._label(entry.event), entry.payload
        if entry.deferred:
            return _("%s (deferred)") % label
        if entry.event == DROPPED and payload:
            return _("%s (dropped)") % self._label(payload["event"])
        if entry.event in (RETRIED, DISCARDED) and payload:
            job = labels.job_label(self.machine, payload["kind"], payload["name"])
            return (_("Retried: %s") if entry.event == RETRIED else _("Discarded: %s")) % job
        if entry.outcome == "succeeded":
            call = self.undone.get(entry.event)
            return str((call and call.definition.compensated_label) or _("%s succeeded") % label)
        if entry.outcome:
            is_unknown = entry.outcome == "unknown"
            return (_("%s may have succeeded") if is_unknown else _("%s failed")) % label
        return label

    def _label(self, event: str) -> str:
        """History outlives the chart that wrote it."""
        if event in self.labels:
            return self.labels[event]
        name = humanize(event.rpartition(".")[2])
        forms = {"after": _("Timer: %s"), "result": _("%s succeeded"), "error": _("%s failed")}
        forms |= {"compensate": _("Undoing “%s”"), "abandon": "%s"}
        return forms[_kind(event)] % name if _kind(event) in forms else event

    def _notes(self, entry: Entry) -> Iterator[str]:
        kind, payload = _kind(entry.event), entry.payload
        if (kind == "error" or entry.outcome == "failed") and payload:
            yield formatting.error_words(f"{payload['type']}: {payload['message']}")
            if payload.get("uncertain"):
                yield _("It may have gone through all the same.")
        if call := self.undone.get(entry.event):
            text = _("“%s” went through, or may have, and has been undone.")
            if entry.outcome == "failed":
                text = _("“%s” went through, or may have, and has not been undone.")
            yield text % labels.call_label(call)
        if kind == "abandon":
            yield _("Its state had been left by then, and nothing undoes it.")
        if entry.event in self.joins and payload:
            with suppress(ChartError):
                child = relation_of(self.bound, self.joins[entry.event]).child
                yield formatting.tally(child.machine, payload)
        if entry.attempts and entry.attempts > 1:
            yield (
                ngettext("After %d attempt.", "After %d attempts.", entry.attempts) % entry.attempts
            )


def _kind(event: str) -> str:
    """Of an event that the library makes, such as "result". Otherwise empty."""
    return event.split(".")[1] if event.startswith(INTERNAL) else ""


def page_parameter(bound: BoundMachine) -> str:
    return f"{bound.name}-until"


def timeline(handle: Handle, query: QueryDict) -> dict[str, Any]:
    """Newest first, paged by version so that a long history costs no more than a short one."""
    latest, parameter = handle.version, page_parameter(handle.bound)
    until = min(whole_number(query.get(parameter, "")) or latest, latest)
    entries = list(handle.history().filter(version__lte=until).reverse()[: _STEPS + 1])

    def link(version: int) -> str:
        changed = query.copy()
        changed[parameter] = str(version) if version < latest else "now"
        return f"?{changed.urlencode()}"

    steps = list(map(Wording(handle.bound).step, entries[:_STEPS]))
    outcomes = after_retries(handle, entries[:_STEPS])
    for step in steps:
        if step.entry.version in outcomes:
            step.notes.append(outcomes[step.entry.version])
    return {
        "steps": steps,
        "older": link(entries[_STEPS].version) if len(entries) > _STEPS else "",
        "newer": link(until + _STEPS) if until < latest else "",
    }
