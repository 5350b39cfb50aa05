"""An event's fields, for the browsable API and for OPTIONS."""

import re
from typing import Any

from django import forms
from django.utils.crypto import get_random_string
from django.utils.translation import gettext_lazy as _
from rest_framework import serializers

from django_statekit.charts.errors import EventRefused
from django_statekit.forms import EventForm
from django_statekit.machine import Machine

CLICK = "_click"  # marks a body as this form's, and is its key against a double click

# Subclasses come before their bases.
_SERIALIZER_FIELDS: dict[type[forms.Field], Any] = {
    forms.JSONField: serializers.JSONField,
    forms.UUIDField: serializers.UUIDField,
    forms.CharField: serializers.CharField,
    forms.FloatField: serializers.FloatField,
    forms.DecimalField: lambda **options: serializers.DecimalField(None, None, **options),
    forms.IntegerField: serializers.IntegerField,
    forms.BooleanField: serializers.BooleanField,
    forms.DateField: serializers.DateField,
    forms.TimeField: serializers.TimeField,
    forms.DateTimeField: serializers.DateTimeField,
    forms.DurationField: serializers.DurationField,
}


class BrowsableForm(EventForm):
    """The payload's fields go by their own names, as in any other body."""

    def __init__(self, machine: Machine, event: str, data: Any, *, is_bulk: bool) -> None:
        super().__init__(machine, event, data)
        if is_bulk:
            ids = forms.CharField(label=_("Ids"), help_text=_("With commas between them."))
            self.fields = {"ids": ids} | self.fields
        for field in self.fields.values():
            if not isinstance(field.widget, forms.CheckboxInput):
                field.widget.attrs["class"] = "form-control"
        self.click = get_random_string(16)

    def add_prefix(self, field_name: str) -> str:
        _payload, dash, name = field_name.partition("-")
        return name if dash else f"_{field_name}"

    def values(self) -> dict[str, Any]:
        """What a JSON request would have said."""
        if not self.is_valid():
            errors = {self.add_prefix(n): [*map(str, found)] for n, found in self.errors.items()}
            message = f'"{self.event}" was not sent. Please correct its form.'
            raise EventRefused(message, "invalid_payload", errors=errors)
        values = {"payload": self.payload, "reason": self.cleaned_data["reason"]}
        if "ids" in self.fields:
            values["ids"] = re.split(r"\s*,\s*", self.cleaned_data["ids"])
        return values


def event_serializer(machine: Machine, event: str, *, is_bulk: bool) -> serializers.Serializer[Any]:
    """It only describes the body. A payload that is a single value has no fields to list."""
    form, payload = EventForm(machine, event), serializers.Serializer[Any]()
    for name, shown in form.payload_fields.items() if None not in form.parts else ():
        payload.fields[name] = _serializer_field(shown.field, form.parts[name]["required"])
    if not is_bulk:
        return payload
    body = serializers.Serializer[Any]()
    body.fields["ids"] = serializers.ListField(child=serializers.CharField())
    if form.parts:
        body.fields["payload"] = payload if payload.fields else serializers.JSONField()
    body.fields["reason"] = serializers.CharField(required=False)
    return body


def _serializer_field(field: forms.Field, is_required: bool) -> Any:
    options = {"label": field.label, "required": is_required, "help_text": field.help_text or None}
    if field.initial is not None:
        options["initial"] = field.initial
    if isinstance(field, forms.TypedChoiceField):
        values = [field.coerce(text) for text, _label in field.choices if text]  # type: ignore[misc,union-attr]
        return serializers.ChoiceField(values, **options)  # type: ignore[arg-type]
    make = next(make for kind, make in _SERIALIZER_FIELDS.items() if isinstance(field, kind))
    return make(**options)
