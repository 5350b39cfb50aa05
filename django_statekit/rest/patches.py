"""The two patches to DRF that keep a machine's context out of serializers and orderings.

DRF's own switch, `serialize=False` on the field, would also drop the column from `dumpdata`.
"""

from functools import cache, wraps
from typing import Any

from django.core.signals import request_started

from django_statekit.models import StateDataField, StateField


def patch_on_first_use() -> None:
    """Importing DRF's serializers is slow, so wait for the first request or serializer."""
    from rest_framework.utils import model_meta

    original = model_meta.get_field_info

    # A serializer calls this just before it lists its fields.
    def first_get_field_info(model: Any) -> Any:
        _patch()
        if model_meta.get_field_info is first_get_field_info:  # Nobody else has wrapped it.
            model_meta.get_field_info = original
        return original(model)

    model_meta.get_field_info = first_get_field_info
    # A list is ordered before its serializer is made.
    request_started.connect(lambda **kwargs: _patch(), weak=False, dispatch_uid=__name__)


def _state_field(serializer: Any, name: str, info: Any) -> Any:
    """Unique validators use a read-only field's default as its value, and DRF would pick ""."""
    kind, options = serializer.build_field(name, info, serializer.Meta.model, 0)
    options = serializer.include_extra_kwargs(options, serializer.get_extra_kwargs().get(name, {}))
    field, initial = kind(**options), info.fields[name].get_default
    if field.read_only:
        field.default = initial
        # DRF's own method skips the default in a PATCH.
        field.get_default = lambda: getattr(serializer.instance, name, None) or initial()
    return field


@cache
def _patch() -> None:
    from rest_framework.filters import OrderingFilter
    from rest_framework.serializers import ModelSerializer

    all_names = ModelSerializer.get_field_names
    all_orderings = OrderingFilter.get_valid_fields

    @wraps(all_names)
    def get_field_names(self: Any, declared_fields: Any, info: Any) -> list[str]:
        names = []
        for name in all_names(self, declared_fields, info):
            field = None if name in declared_fields else info.fields.get(name)
            if isinstance(field, StateField) and field.bound:
                declared_fields[name] = _state_field(self, name, info)
            if not isinstance(field, StateDataField):
                names.append(name)
        return names

    # With `ordering_fields = "__all__"`, a pagination cursor would spell out the whole column.
    @wraps(all_orderings)
    def get_valid_fields(self: Any, queryset: Any, view: Any, *args: Any, **kwargs: Any) -> Any:
        found = all_orderings(self, queryset, view, *args, **kwargs)
        if getattr(view, "ordering_fields", self.ordering_fields) != "__all__":
            return found
        hidden = [f.name for f in queryset.model._meta.fields if isinstance(f, StateDataField)]
        return [(name, label) for name, label in found if name not in hidden]

    ModelSerializer.get_field_names = get_field_names  # type: ignore[method-assign]
    OrderingFilter.get_valid_fields = get_valid_fields  # type: ignore[method-assign]
