"""Fitting a viewset's permission classes to events."""

from collections.abc import Callable
from typing import Any

from rest_framework.permissions import DjangoModelPermissions

from django_statekit.charts.definition import Event


def for_event(permission: Any, find_event: Callable[[], Event | None]) -> Any:
    """`DjangoModelPermissions` takes every POST for a new row. Have it ask for the event's own.

    The request stays a POST, so that every other class still treats it as a write.
    """
    for operand in ("op1", "op2"):  # of classes joined by &, | or ~
        if hasattr(permission, operand):
            for_event(getattr(permission, operand), find_event)
    if isinstance(permission, DjangoModelPermissions):
        by_method, event = permission.perms_map, find_event()
        needed = list(by_method.get("GET", ()))
        if event and event.permission is None:
            needed = list(by_method.get("PATCH", DjangoModelPermissions.perms_map["PATCH"]))
        elif event and isinstance(event.permission, str):
            needed.append(event.permission.replace("%", "%%"))
        permission.perms_map = {**by_method, "POST": needed}
    return permission
