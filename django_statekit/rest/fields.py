"""Keeps the column that holds a machine's context out of serializers.

This runs while Django starts, so it must not import DRF's views, which import a project's code.
"""

from functools import cache, wraps
from typing import Any

from django_statekit.models import StateDataField


@cache
def hide_state_data() -> None:
    """Make every `ModelSerializer` skip the column, unless it declares a field of that name."""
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
