"""`{% load statekit %}`"""

from collections.abc import Iterator
from typing import Any

from django import template
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Model
from django.http import HttpRequest
from django.template.context_processors import csrf
from django.urls import reverse

from django_statekit.charts.errors import EventRefused
from django_statekit.facade import access, machines_on
from django_statekit.models import Handle
from django_statekit.stale_pages import page_version

register = template.Library()


@register.inclusion_tag("statekit/event_buttons.html", takes_context=True)
def event_buttons(
    context: template.Context, row: Model, view: str, /, *, field: str | None = None, **url: Any
) -> dict[str, Any]:
    """A button for each event that the request's user can send, leading to an `EventView`.

    `url` holds the URL's arguments beside `event`, if they are not just `pk`.
    """
    request = getattr(context, "request", None) or context.get("request")
    if request is None:
        raise ImproperlyConfigured(
            "{% event_buttons %} needs the user. Render the template with the request."
        )
    if not isinstance(row, Model):
        raise TypeError(f"{{% event_buttons %}} takes a row first, not {row!r}. Check its name.")
    model = row._meta.model
    buttons = []
    for bound in machines_on(model, field):
        handle = Handle(bound, row)
        for name, refusal in _shown_events(handle, request):
            query = {"next": request.get_full_path()}
            if access.machine_with(machines_on(model), name) is not bound:
                query["field"] = bound.name
            arguments = {**(url or {"pk": row.pk}), "event": name}
            buttons.append(
                {
                    "name": name,
                    "event": bound.machine.events[name],
                    "url": reverse(view, None, None, arguments, _current_app(request), query=query),
                    "version": page_version(handle),
                    "blocked": refusal.reason if refusal else "",
                }
            )
    return {"object": row, "buttons": buttons, **csrf(request)}


def _shown_events(
    handle: Handle, request: HttpRequest
) -> Iterator[tuple[str, EventRefused | None]]:
    """A refused event is only worth showing if its guard says why."""
    for name, refusal in handle.offers(actor=request.user, external=True).items():
        if refusal is None or refusal.reason:
            yield name, refusal


def _current_app(request: HttpRequest) -> str | None:
    """As `{% url %}` finds it."""
    match = request.resolver_match
    return getattr(request, "current_app", match.namespace if match else None)
