"""Keeps the column that holds a machine's context out of serializers."""

from functools import cache, wraps
from typing import Any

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


@cache
def _filter_field_names() -> None:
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

    ModelSerializer.get_field_names = get_field_names  # type: ignore[method-assign]
