"""The form that forces a state, and what each choice would skip, stop and start."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from django import forms
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_statekit.charts.configuration import Configuration
from django_statekit.charts.force_preview import Preview, previews
from django_statekit.charts.names import humanize
from django_statekit.charts.nodes import Timer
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
    call = labels.call_label
    undone = [each for each in preview.stopped if each.definition.compensate]
    if not preview.actions:
        yield gettext("Skips no action.")
    yield from _line(gettext("Skips these actions: %s."), preview.actions, _function)
    yield from _line(gettext("Skips these checks: %s."), preview.guards, _function)
    yield from _line(gettext("Skips these calls: %s."), preview.bypassed, call)
    yield from _line(gettext("Stops: %s."), preview.stopped, call)
    yield from _line(gettext("May then run: %s."), undone, labels.compensation_label)
    if not preview.calls:
        yield gettext("Starts no call.")
    yield from _line(gettext("Starts these calls: %s."), preview.calls, call)
    yield from _line(gettext("Starts these timers: %s."), preview.timers, _timer)
    yield from _line(gettext("Waits for: %s."), preview.joins, lambda join: humanize(join.label))
    if preview.moves_on:
        yield gettext("It may then move on by itself, running the actions and calls on that way.")


def _line(text: str, items: Sequence[Any], label: Callable[[Any], str]) -> Iterator[str]:
    names = [label(item) for item in items[:_NAMED]]
    if len(items) > _NAMED:
        names.append(gettext("and %d more") % (len(items) - _NAMED))
    if names:
        yield text % ", ".join(names)


def _function(function: Any) -> str:
    return labels.function_label(function) or gettext("one with no name")


def _timer(timer: Timer) -> str:
    return f"{labels.timer_label(timer)} ({labels.delay_label(timer)})"
