"""One machine across all its rows: where they are, how they move and how long they wait."""

from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.contrib.admin import ModelAdmin
from django.core.exceptions import PermissionDenied
from django.db.models import F, FloatField, Model, QuerySet
from django.db.models.functions import Cast
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.http import urlencode
from django.utils.text import capfirst
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from django_statekit.charts.nodes import Node
from django_statekit.facade import BoundMachine, clock, machines_of
from django_statekit.models.queryset import entered_at

from . import formatting, states, statistics
from .counting import count_values
from .labels import event_labels
from .pages import admin_url, page
from .time_in_state import longest_first

_OLDEST = 3
_PERIODS = {
    "day": (_("24 hours"), timedelta(days=1)),
    "week": (_("7 days"), timedelta(days=7)),
    "month": (_("30 days"), timedelta(days=30)),
    "year": (_("365 days"), timedelta(days=365)),
    "all": (_("All time"), None),
}


def overview_title(model: type[Model], bound: BoundMachine) -> str:
    if len(machines_of(model)) == 1:
        return gettext("Overview")
    return gettext("%s overview") % capfirst(bound.field.verbose_name)


def overview(admin: "ModelAdmin[Any]", bound: BoundMachine, request: HttpRequest) -> HttpResponse:
    if not admin.has_view_or_change_permission(request):
        raise PermissionDenied
    machine, rows = bound.machine, states.ungrouped(admin.get_queryset(request))
    now = clock.estimate(rows.db)
    period = request.GET.get("period", "")
    period = period if period in _PERIODS else "week"
    state_counts = states.count_states(bound, count_values(rows, bound.name))
    listing = admin_url(admin.admin_site, admin.model, "changelist")
    order = longest_first(admin, request, bound)
    nodes = states.states_of(machine)
    current = [
        {
            "indent": states.indent(node),
            "label": node.label,
            "count": formatting.number(state_counts.by_path[node.path]),
            "url": f"{listing}?{urlencode({f'{bound.name}__matches': node.path} | order)}",
            "oldest": _oldest(admin, bound, rows, node, now)
            if state_counts.by_path[node.path]
            else [],
        }
        for node in nodes
    ]
    current += [
        {
            "label": states.badge(machine, value),
            "count": formatting.number(count),
            "url": f"{listing}?{urlencode({f'{bound.name}__exact': value})}",
        }
        for value, count in sorted(state_counts.stranded.items())
    ]
    counts = {node.path: count for node in nodes if (count := state_counts.by_path[node.path])}
    notes = {
        path: ngettext("%s row", "%s rows", n) % formatting.number(n) for path, n in counts.items()
    }
    return page(
        admin,
        request,
        "overview",
        title=overview_title(admin.model, bound),
        subtitle=capfirst(admin.opts.verbose_name_plural),
        diagram=states.diagram(machine, notes=notes),
        current=current,
        period=period,
        periods={name: label for name, (label, _length) in _PERIODS.items()},
        **_history(bound, rows, now, _PERIODS[period][1]),
    )


def _oldest(
    admin: "ModelAdmin[Any]", bound: BoundMachine, rows: QuerySet[Any], node: Node, now: datetime
) -> list[dict[str, Any]]:
    if node.kind == "final":
        return []
    waiting = (
        rows.filter(**{f"{bound.name}__matches": node.path})
        .annotate(statekit_since=Cast(entered_at(bound, node.path), FloatField()))
        .values_list("pk", "statekit_since")
    )
    # A row that has not started has no entry time.
    oldest = waiting.order_by(F("statekit_since").asc(nulls_last=True))[:_OLDEST]
    return [
        {
            "key": str(key),
            "url": admin_url(admin.admin_site, admin.model, "change", key),
            "age": formatting.duration(max(now.timestamp() - since, 0)),
        }
        for key, since in oldest
        if since is not None
    ]


def _history(
    bound: BoundMachine, rows: QuerySet[Any], now: datetime, length: timedelta | None
) -> dict[str, Any]:
    machine = bound.machine
    since = None if length is None else now - length
    if since and not settings.USE_TZ:
        since = timezone.make_naive(since, timezone.get_default_timezone())
    activity = statistics.activity(statistics.entries_of(bound, rows, since))
    labels = event_labels(machine)

    def place(value: str) -> list[int]:
        configuration = machine.configurations.parse(value)
        return [node.order for node in configuration.leaf_nodes] if configuration else []

    stays = [
        {
            "state": states.badge(machine, value),
            "count": formatting.number(stay.stays),
            "median": formatting.duration(stay.median),
            "p95": formatting.duration(stay.p95),
        }
        for value, stay in sorted(activity.stays.items(), key=lambda item: place(item[0]))
    ]
    most = max(activity.transitions.values(), default=0)
    transitions = [
        {
            "source": machine.label(source) if source else "",
            "event": labels.get(event, event),
            "target": machine.label(target),
            "count": formatting.number(count),
            "share": f"{count / most:.3f}",
        }
        for (source, event, target), count in activity.transitions.most_common()
    ]
    return {"stays": stays, "transitions": transitions}
