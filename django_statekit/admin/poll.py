"""Answers the script that keeps a row's page up to date.

It asks at the page's own address, so whatever a project puts in front of the page guards it too.
"""

from typing import Any

from django.contrib.admin import ModelAdmin
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.template.response import TemplateResponse

from django_statekit.facade import machines_of

from .panel import POLL, Forms, Panel


def poll(admin: "ModelAdmin[Any]", request: HttpRequest, object_id: str) -> HttpResponse:
    """The parts that differ from those on the page."""
    row = admin.get_object(request, object_id)
    if not admin.has_view_or_change_permission(request, row):
        raise PermissionDenied
    if row is None:
        raise Http404
    model: type[Model] = admin.model
    query = request.GET.copy()
    held = QueryDict(query.pop(POLL)[-1])
    forms = Forms(held.getlist("in_use"))
    panels = [Panel(admin, request, bound, row, forms, query) for bound in machines_of(model)]
    context = {
        "original": row,
        "has_change_permission": admin.has_change_permission(request, row),
        "statekit_panels": panels,
        "outdated": [(panel, panel.outdated(held.dict())) for panel in panels],
        "wait": min(panel.next_poll() for panel in panels),
    }
    return TemplateResponse(request, "statekit/admin/row/poll.html", context)
