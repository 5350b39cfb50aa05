"""The shared rule for sending events, narrowed by what a `ModelAdmin` itself allows."""

from typing import Any

from django.contrib.admin import ModelAdmin
from django.db.models import Model
from django.http import HttpRequest

from django_statekit.facade import access
from django_statekit.machine import Machine


def may_send(
    admin: "ModelAdmin[Any]", request: HttpRequest, machine: Machine, event: str, row: Model
) -> bool:
    if machine.events[event].permission is None:
        allowed = admin.has_change_permission(request, row)
    else:
        allowed = admin.has_view_or_change_permission(request, row)
    return allowed and access.may_send(machine, event, request.user, row, external=True)


def may_send_in_bulk(
    admin: "ModelAdmin[Any]", machine: Machine, event: str, request: HttpRequest
) -> bool:
    """Whether to offer the action. Each row is checked again under its lock."""
    permission = machine.events[event].permission
    if isinstance(permission, str):
        return access.has_permission(request.user, permission)
    return admin.has_change_permission(request)


def may_force(request: HttpRequest) -> bool:
    return access.has_permission(request.user, "django_statekit.force_state")
