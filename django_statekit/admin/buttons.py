"""The buttons on a row's page, and who may press them."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from django.contrib.admin import ModelAdmin
from django.db.models import Model
from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext as _

from django_statekit.charts.adopt_and_force import FORCED
from django_statekit.charts.definition import Event
from django_statekit.facade import BoundMachine, access
from django_statekit.forms import EventForm, ReasonForm
from django_statekit.machine import Machine

from .force import ForceForm


def admin_allows(admin: "ModelAdmin[Any]", request: HttpRequest, event: Event, row: Model) -> bool:
    """What the `ModelAdmin` itself asks for, on top of the rule for all outside callers."""
    if event.has_own_rule:
        return admin.has_view_or_change_permission(request, row)
    return admin.has_change_permission(request, row)


def may_send_in_bulk(
    admin: "ModelAdmin[Any]", machine: Machine, event: str, request: HttpRequest
) -> bool:
    """Whether to offer the action. Each row is checked again under its lock."""
    declared = machine.events[event]
    if isinstance(declared.permission, str):
        return access.has_permission(request.user, declared.permission)
    if declared.assigned:
        return admin.has_view_or_change_permission(request)
    return admin.has_change_permission(request)


@dataclass(frozen=True)
class Button:
    """An event of one machine, or its forcing, as the page names it."""

    bound: BoundMachine
    event: str

    @property
    def name(self) -> str:
        return f"{self.bound.name}:{quote(self.event, safe='')}:"

    @property
    def is_force(self) -> bool:
        return self.event == FORCED

    @property
    def label(self) -> str:
        if self.is_force:
            return _("Force a state")
        return str(self.bound.machine.events[self.event].label)

    def form(self, data: QueryDict | None = None) -> ReasonForm:
        if self.is_force:
            return ForceForm(self.bound.machine, data, prefix=self.name)
        return EventForm(self.bound.machine, self.event, data, prefix=self.name)

    def is_allowed(self, admin: "ModelAdmin[Any]", request: HttpRequest, row: Model) -> bool:
        if self.is_force:
            may_force = access.has_permission(request.user, "django_statekit.force_state")
            return may_force and admin.has_view_or_change_permission(request, row)
        machine = self.bound.machine
        if not admin_allows(admin, request, machine.events[self.event], row):
            return False
        return access.may_send(machine, self.event, request.user, row, external=True)


def buttons_of(bound: BoundMachine) -> list[Button]:
    return [Button(bound, event) for event in (*access.public_events(bound.machine), FORCED)]
