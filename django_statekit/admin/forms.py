"""The form that forces a state."""

from typing import Any

from django import forms
from django.utils.translation import gettext_lazy as _

from django_statekit.forms import BLANK, ReasonForm
from django_statekit.machine import Machine

from .states import full_label, states_of


class ForceForm(ReasonForm):
    state = forms.ChoiceField(label=_("State"))

    field_order = ("state", "reason")

    def __init__(self, machine: Machine, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        choices = [(node.path, full_label(node)) for node in states_of(machine)]
        self.fields["state"].choices = [BLANK, *choices]  # type: ignore[attr-defined]
        self.fields["reason"].required = True
