"""Keeps the column that holds a machine's context out of serializers and orderings."""

from functools import cache, wraps
from typing import Any

from django.core.signals import request_started

from django_statekit.models import StateDataField


@cache
def hide_state_data() -> None:
    """Make every `ModelSerializer` skip the column, unless it declares a field of that name."""
    from rest_framework.utils import model_meta

    # This runs as every process starts, and importing DRF's serializers is slow. So it waits for
    # the call that each of them makes just before it lists its fields.
    inspect = model_meta.get_field_info

    @wraps(inspect)
    def get_field_info(model: Any) -> Any:
        _filter_field_names()
        return inspect(model)

    model_meta.get_field_info = get_field_info
    request_started.connect(_before_request)


def _before_request(**kwargs: Any) -> None:
    """A list is ordered before its serializer is made."""
    _filter_field_names()


@cache
def _filter_field_names() -> None:
    from rest_framework.filters import OrderingFilter
    from rest_framework.serializers import ModelSerializer

    # DRF's own switch, `serialize=False`, would also drop the column from `dumpdata`.
    all_names = ModelSerializer.get_field_names

    @wraps(all_names)
    def get_field_names(self: Any, declared_fields: Any, info: Any) -> list[str]:
        return [
            name
            for name in all_names(self, declared_fields, info)
            if name in declared_fields or not isinstance(info.fields.get(name), StateDataField)
        ]

    # With `ordering_fields = "__all__"`, a pagination cursor would spell out the whole column.
    all_orderings = OrderingFilter.get_valid_fields

    @wraps(all_orderings)
    def get_valid_fields(self: Any, queryset: Any, view: Any, *args: Any, **kwargs: Any) -> Any:
        found = all_orderings(self, queryset, view, *args, **kwargs)
        if getattr(view, "ordering_fields", self.ordering_fields) != "__all__":
            return found
        hidden = [f.name for f in queryset.model._meta.fields if isinstance(f, StateDataField)]
        return [(name, label) for name, label in found if name not in hidden]

    ModelSerializer.get_field_names = get_field_names  # type: ignore[method-assign]
    OrderingFilter.get_valid_fields = get_valid_fields  # type: ignore[method-assign]
