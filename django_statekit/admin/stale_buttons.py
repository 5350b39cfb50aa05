"""What a page has shown of a row, so that a button is refused only if that has changed."""

from typing import Any, NamedTuple

from django.contrib.admin import ModelAdmin
from django.contrib.admin.utils import flatten_fieldsets
from django.db.models import F
from django.http import HttpRequest
from django.utils.crypto import get_random_string, salted_hmac

from django_statekit.charts.nodes import internal_event
from django_statekit.facade import BoundMachine, machines_of
from django_statekit.models import Handle
from django_statekit.presentation import whole_number

_NONCE = 8  # characters, so that two pages cannot be compared to test a guess at a secret
_TIMERS = f"{internal_event('after', '')}."


class Seen(NamedTuple):
    version: int
    fields: str  # a nonce, then a keyed hash of the fields on the page

    @classmethod
    def of(cls, admin: "ModelAdmin[Any]", request: HttpRequest, handle: Handle) -> "Seen":
        return cls(handle.version, _hash(admin, request, handle, get_random_string(_NONCE)))

    @classmethod
    def posted(cls, request: HttpRequest, bound: BoundMachine) -> "Seen":
        version = whole_number(request.POST.get(f"{bound.name}:version", ""))
        return cls(-1 if version is None else version, request.POST.get(f"{bound.name}:fields", ""))

    def is_stale(self, admin: "ModelAdmin[Any]", request: HttpRequest, handle: Handle) -> bool:
        if self.version == handle.version or (self.version, handle.version) == (0, 1):
            return False  # Starting a row changes nothing.
        return has_news(handle, self.version) or fields_differ(admin, request, handle, self.fields)


def fields_differ(
    admin: "ModelAdmin[Any]", request: HttpRequest, handle: Handle, seen: str
) -> bool:
    return seen != _hash(admin, request, handle, seen[:_NONCE])


def _hash(admin: "ModelAdmin[Any]", request: HttpRequest, handle: Handle, nonce: str) -> str:
    row = handle.instance
    names = set(flatten_fieldsets(admin.get_fieldsets(request, row)))
    for bound in machines_of(type(row)):
        names -= {bound.name, bound.data_field.name}
    values = [
        field.value_to_string(row)
        for field in row._meta.concrete_fields
        if field.name in names and not getattr(field, "auto_now", False)
    ]
    return nonce + salted_hmac(__name__, repr([nonce, values]), algorithm="sha256").hexdigest()[:16]


def has_news(handle: Handle, version: int) -> bool:
    """Whether any step since this version was more than a timer that left the state as it was."""
    if not 0 <= version < handle.version:
        return version != handle.version
    since = handle.history().filter(version__gt=version, version__lte=handle.version)
    ticks = since.filter(event__startswith=_TIMERS, source=F("target"))
    return ticks.count() < handle.version - version
