"""What a page has shown of a row, so that a button is refused only if that has changed."""

from typing import Any, NamedTuple

from django.contrib.admin import ModelAdmin
from django.contrib.admin.utils import flatten_fieldsets
from django.http import HttpRequest

from django_statekit.facade import BoundMachine
from django_statekit.models import Handle
from django_statekit.presentation import whole_number
from django_statekit.stale_pages import field_values, has_news, keyed_hash


class Seen(NamedTuple):
    version: int
    fields: str  # a nonce, then a keyed hash of the fields on the page

    @classmethod
    def of(cls, admin: "ModelAdmin[Any]", request: HttpRequest, handle: Handle) -> "Seen":
        return cls(handle.version, keyed_hash(_shown(admin, request, handle)))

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
    return seen != keyed_hash(_shown(admin, request, handle), like=seen)


def _shown(admin: "ModelAdmin[Any]", request: HttpRequest, handle: Handle) -> list[str]:
    row = handle.instance
    return field_values(row, flatten_fieldsets(admin.get_fieldsets(request, row)))
