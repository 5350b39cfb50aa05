"""Whether a row has changed since a page was made. A timer that changed nothing does not count."""

import json
from collections.abc import Collection
from typing import Any

from django.db.models import F, Model
from django.utils.crypto import get_random_string, salted_hmac

from .charts.nodes import internal_event
from .facade import machines_of
from .models import Handle

_NONCE = 8  # characters, so that two pages cannot be compared to test a guess at a secret
_TIMERS = f"{internal_event('after', '')}."


def has_news(handle: Handle, version: int) -> bool:
    """Whether any step since this version was more than a timer that left the state as it was."""
    if not 0 <= version < handle.version:
        return version != handle.version
    since = handle.history().filter(version__gt=version, version__lte=handle.version)
    ticks = since.filter(event__startswith=_TIMERS, source=F("target"))
    return ticks.count() < handle.version - version


def field_values(row: Model, names: Collection[str]) -> list[str]:
    """Without the machines' own columns, and those that every save changes."""
    ours = {
        name for bound in machines_of(type(row)) for name in (bound.name, bound.data_field.name)
    }
    return [
        field.value_to_string(row)
        for field in row._meta.concrete_fields
        if field.name in names and field.name not in ours and not getattr(field, "auto_now", False)
    ]


def keyed_hash(values: Any, like: str = "") -> str:
    """It starts with a nonce. To compare it with an earlier hash, give that as `like`."""
    nonce = like[:_NONCE] or get_random_string(_NONCE)
    return nonce + salted_hmac(__name__, repr([nonce, values]), algorithm="sha256").hexdigest()[:16]


def page_version(handle: Handle, like: str = "") -> str:
    """For a project's own page, which may show any field that was loaded, and the context."""
    row = handle.instance
    loaded = [field.name for field in row._meta.concrete_fields if field.attname in vars(row)]
    context = (getattr(row, handle.bound.data_field.attname) or {}).get("context")
    shown = [field_values(row, loaded), json.dumps(context, sort_keys=True)]
    return f"{handle.version}-{keyed_hash(shown, like.partition('-')[2])}"


def has_only_ticked(handle: Handle, version: int, posted: str) -> bool:
    """Whether a page with this `page_version` would still show the same."""
    is_same = page_version(handle, posted).partition("-")[2] == posted.partition("-")[2]
    return is_same and not has_news(handle, version)
