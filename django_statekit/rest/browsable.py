"""Adds links to events, and their forms, to whichever browsable renderer a project uses."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import Http404
from django.template.loader import render_to_string
from django.urls import NoReverseMatch
from django.utils.translation import gettext as _
from rest_framework.exceptions import APIException
from rest_framework.renderers import BrowsableAPIRenderer
from rest_framework.reverse import reverse
from rest_framework.utils.urls import replace_query_param

from django_statekit.facade import BoundMachine, access
from django_statekit.machine import Machine
from django_statekit.models import Handle

from .event_forms import CLICK


@cache
def with_events(renderer: type) -> type[BrowsableAPIRenderer]:
    return type(renderer.__name__, (_EventPages, renderer), {})


class _EventPages(BrowsableAPIRenderer):
    renderer_context: dict[str, Any]

    def get_name(self, view: Any) -> str:
        form = view.event_form()
        return _title(form.machine, form.event) if form else super().get_name(view)

    def render_form_for_serializer(self, serializer: Any) -> Any:
        if form := self.renderer_context["view"].event_form():
            return render_to_string("statekit/rest/event_form.html", {"form": form, "name": CLICK})
        return super().render_form_for_serializer(serializer)

    def get_extra_actions(self, view: Any, status_code: int) -> Any:
        from_url = view.kwargs
        kwargs = view.kwargs = {name: value for name, value in from_url.items() if name != "event"}
        try:
            links = super().get_extra_actions(view, status_code)
        finally:
            view.kwargs = from_url
        if links is not None:
            with suppress(APIException, Http404, PermissionDenied, NoReverseMatch):
                links.update(_event_links(view, kwargs))
        return links


def _title(machine: Machine, event: str) -> str:
    return _("Send “%s”") % str(machine.events[event].label)


def _event_links(view: Any, kwargs: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """To a row's events that are open to the user, or from a list to every bulk event."""
    request, machines = view.request, list(view.bound_machines().values())
    row = view.get_object() if view.detail else None
    name = f"{view.basename}-{'event' if view.detail else 'bulk-event'}"
    if namespace := request.resolver_match.namespace:
        name = f"{namespace}:{name}"

    def events_of(bound: BoundMachine) -> list[str]:
        if row is None:
            return access.public_events(bound.machine)
        return Handle(bound, row).available_events(actor=request.user, external=True)

    for bound in machines:
        for event in events_of(bound):
            url = reverse(name, view.args, {**kwargs, "event": event}, request)
            title = _title(bound.machine, event)
            if access.machine_with(machines, event) is not bound:
                url = replace_query_param(url, "field", bound.name)
                title = f"{title} ({bound.field.verbose_name})"
            yield title, url
