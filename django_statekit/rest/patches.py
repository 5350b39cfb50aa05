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


class _CurrentState:
    """What DRF's unique validators take for the read-only state. Their own guess is ""."""

    requires_context = True

    def __init__(self, field: StateField) -> None:
        self.name, self.initial = field.name, field.get_default()

    def __call__(self, serializer_field: Any) -> Any:
        return getattr(serializer_field.parent.instance, self.name, None) or self.initial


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
                kind, options = self.build_field(name, info, self.Meta.model, 0)
                options = self.include_extra_kwargs(options, self.get_extra_kwargs().get(name, {}))
                if options.get("read_only"):
                    declared_fields[name] = kind(**{"default": _CurrentState(field), **options})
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
