"""A row's machine as a field of its serializer."""

from typing import Any

from django.db.models import Model
from rest_framework.fields import ReadOnlyField

from django_statekit.models import Handle
from django_statekit.runtime.binding import binding_of

from . import bodies


class MachineField(ReadOnlyField):
    """The state, label, version and events open to the request's user, from the row as loaded."""

    def __init__(self, field: str | None = None, **kwargs: Any) -> None:
        self.state_field = field
        super().__init__(**{"source": "*", **kwargs})

    def to_representation(self, value: Model) -> bodies.Summary:
        handle = Handle(binding_of(value._meta.model, self.state_field), value)
        return bodies.summary(handle, getattr(self.context.get("request"), "user", None))
