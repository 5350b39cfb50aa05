"""The form that forces a state, and what each choice would skip, stop and start."""

from collections.abc import Iterable, Iterator
from typing import Any

from django import forms
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_statekit.charts.configuration import Configuration
from django_statekit.charts.force_preview import Preview, previews
from django_statekit.charts.names import humanize
from django_statekit.forms import BLANK, ReasonForm
from django_statekit.machine import Machine

from . import labels
from .states import full_label, states_of

_NAMED = 12


class ForceForm(ReasonForm):
    state = forms.ChoiceField(label=_("State"))

    field_order = ("state", "reason")

    def __init__(self, machine: Machine, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        choices = [(node.path, full_label(node)) for node in states_of(machine)]
        self.fields["state"].choices = [BLANK, *choices]  # type: ignore[attr-defined]
        self.fields["reason"].required = True


def consequences(machine: Machine, source: Configuration | None) -> list[dict[str, Any]]:
    """For each choice of the form. `source` is None if the row's state has left the chart."""
    found = previews(machine.configurations, source)
    return [
        {"path": node.path, "label": full_label(node), "lines": list(_lines(found[node]))}
        for node in states_of(machine)
    ]


def _lines(preview: Preview) -> Iterator[str]:
    unnamed = gettext("one with no name")
    actions = (labels.function_label(action) or unnamed for action in preview.actions)
    guards = (labels.function_label(guard) or unnamed for guard in preview.guards)
    undone = (call for call in preview.stopped if call.definition.compensate)
    timers = (f"{labels.timer_label(t)} ({labels.delay_label(t)})" for t in preview.timers)
    lines = [
        (gettext("Skips these actions: %s."), actions, gettext("Skips no action.")),
        (gettext("Skips these checks: %s."), guards, ""),
        (gettext("Skips these calls: %s."), map(labels.call_label, preview.bypassed), ""),
        (gettext("Stops: %s."), map(labels.call_label, preview.stopped), ""),
        (gettext("May then run: %s."), map(labels.compensation_label, undone), ""),
        (
            gettext("Starts these calls: %s."),
            map(labels.call_label, preview.calls),
            gettext("Starts no call."),
        ),
        (gettext("Starts these timers: %s."), timers, ""),
        (gettext("Waits for: %s."), (humanize(join.label) for join in preview.joins), ""),
    ]
    for text, names, otherwise in lines:
        if listed := _listed(names):
            yield text % listed
        elif otherwise:
            yield otherwise
    if preview.moves_on:
        yield gettext("It may then move on by itself, running the actions and calls on that way.")


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = [gettext("and %d more") % (len(unique) - _NAMED)] if len(unique) > _NAMED else []
    return ", ".join(unique[:_NAMED] + more)
