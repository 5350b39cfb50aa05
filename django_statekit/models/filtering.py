"""django-filter's default filters for the two columns. Imported only if it is installed."""

from typing import Any

from django.core.exceptions import ValidationError
from django_filters import CharFilter, filterset  # type: ignore[import-untyped]

from django_statekit.charts.snapshot import known_path
from django_statekit.machine import Machine

from .fields import StateDataField, StateField


class _StateFilter(CharFilter):  # type: ignore[misc]
    """A misspelt state is the caller's error, not the server's."""

    def __init__(self, *args: Any, machine: Machine, **kwargs: Any) -> None:
        def validate(path: str) -> None:
            try:
                known_path(machine.chart, path)
            except ValueError as error:
                raise ValidationError(str(error), "invalid_choice") from None

        if kwargs.get("lookup_expr") == "matches":
            kwargs["validators"] = [validate]
        super().__init__(*args, **kwargs)


class _NoFilter:
    """Keeps the context out of `fields = "__all__"`: a filter set leaves out a None."""

    def __new__(cls, **kwargs: Any) -> None:  # type: ignore[misc]
        return None


def register() -> None:
    """Runs on import, since a filter set picks its filters when its class is defined."""
    # The filter set for DRF, a subclass, has its own copy of the defaults.
    for base in (filterset.BaseFilterSet, *filterset.FilterSet.__subclasses__()):
        base.FILTER_DEFAULTS.setdefault(StateDataField, {"filter_class": _NoFilter})
        base.FILTER_DEFAULTS.setdefault(
            StateField,
            {"filter_class": _StateFilter, "extra": lambda field: {"machine": field.machine}},
        )
