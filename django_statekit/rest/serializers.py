"""A row's machine as a field of its serializer."""

from typing import Any

from django.db.models import Model
from rest_framework.fields import ReadOnlyField

from django_statekit.facade import machine_of
from django_statekit.models import Handle

from . import bodies


class MachineField(ReadOnlyField):
    """The state, label, version and events open to the request's user, from the row as loaded."""

    def __init__(self, field: str | None = None, **kwargs: Any) -> None:
        self.state_field = field
        super().__init__(**{"source": "*", **kwargs})

    def to_representation(self, value: Model) -> bodies.Summary:
        handle = Handle(machine_of(value._meta.model, self.state_field), value)
        return bodies.summary(handle, getattr(self.context.get("request"), "user", None))
