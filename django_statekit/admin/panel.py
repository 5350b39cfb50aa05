"""What a row's page says about one machine: where it is, what may happen, and what has."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote

from django.contrib.admin import ModelAdmin
from django.db.models import Model
from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext as _

from django_statekit.charts.adopt_and_force import FORCED
from django_statekit.charts.errors import Stranded
from django_statekit.facade import (
    BoundMachine,
    access,
    clock,
    entered_key,
    own_data,
    write_database,
)
from django_statekit.logs import log_error
from django_statekit.models import Handle
from django_statekit.presentation import whole_number
from django_statekit.tables import Job

from . import states, wording
from .forms import EventForm, ForceForm, ReasonForm
from .jobs import is_in_trouble
from .pages import admin_url
from .permissions import may_force, may_send

PAGE = 10
_JOBS = 20


@dataclass(frozen=True)
class Button:
    """An event of one machine, or its forcing, as the page names it."""

    bound: BoundMachine
    event: str

    @property
    def name(self) -> str:
        return f"{self.bound.name}:{quote(self.event, safe='')}:"

    @property
    def label(self) -> str:
        if self.event == FORCED:
            return _("Force a state")
        return str(self.bound.machine.events[self.event].label)

    def form(self, data: QueryDict | None = None) -> ReasonForm:
        if self.event == FORCED:
            return ForceForm(self.bound.machine, data, prefix=self.name)
        return EventForm(self.bound.machine, self.event, data, prefix=self.name)

    def is_allowed(self, admin: "ModelAdmin[Any]", request: HttpRequest, row: Model) -> bool:
        if self.event == FORCED:
            return may_force(request) and admin.has_view_or_change_permission(request, row)
        return may_send(admin, request, self.bound.machine, self.event, row)


def buttons_of(bound: BoundMachine) -> list[Button]:
    return [Button(bound, event) for event in (*access.public_events(bound.machine), FORCED)]


def version_name(bound: BoundMachine) -> str:
    return f"{bound.name}:version"


def is_stale(request: HttpRequest, handle: Handle) -> bool:
    """Whether the machine has taken a step since the posted page was made. Starting is none."""
    seen = request.POST.get(version_name(handle.bound))
    return seen != str(handle.version) and (seen, handle.version) != ("0", 1)


class Panel:
    """`opened` is the button whose form is shown again, with what was typed in it."""

    def __init__(
        self,
        admin: "ModelAdmin[Any]",
        request: HttpRequest,
        bound: BoundMachine,
        row: Model,
        opened: Button | None,
        has_edits: bool,
    ) -> None:
        self.admin, self.request, self.bound, self.opened = admin, request, bound, opened
        self.handle = handle = Handle(bound, row)
        self.now = clock.estimate(write_database(row))
        self.title = bound.field.verbose_name
        self.badge = states.badge(bound.machine, handle.value)
        self.version_name = version_name(bound)
        # Old values in the form may undo what a step has written since, so no event saves them.
        self.is_behind = has_edits and is_stale(request, handle)
        self.version = "" if self.is_behind else str(handle.version)
        self.configuration = bound.machine.configurations.parse(handle.value)
        self.problem = ""
        try:
            self.done = handle.snapshot.done
        except Stranded as stranded:
            self.problem = str(stranded)

    def stay(self) -> str:
        entered = own_data(self.bound, self.handle.instance).get("entered", {})
        leaves = self.configuration.leaves if self.configuration else ()
        since = max((entered.get(entered_key(leaf), 0) for leaf in leaves), default=0)
        return wording.duration(max(self.now.timestamp() - since, 0)) if since else ""

    @cached_property
    def diagram(self) -> str:
        active = self.configuration.value if self.configuration else ""
        return states.diagram(self.bound.machine, active)

    def outline(self) -> list[dict[str, Any]]:
        active = self.configuration.paths if self.configuration else ()
        return [
            {"label": f"{states.indent(node)}{node.label}", "active": node.path in active}
            for node in states.states_of(self.bound.machine)
        ]

    @cached_property
    def offers(self) -> list[dict[str, Any]]:
        offers = []
        for button in buttons_of(self.bound):
            is_force, is_open = button.event == FORCED, button == self.opened
            if not (is_force or self._handles(button.event)):
                continue
            if button.is_allowed(self.admin, self.request, self.handle.instance):
                offers.append(
                    {
                        "button": button,
                        "force": is_force,
                        "open": is_open,
                        "blocked": "" if is_force or is_open else self._obstacle(button.event),
                        "form": button.form(self.request.POST if is_open else None),
                    }
                )
        return offers

    def _handles(self, event: str) -> bool:
        configuration = None if self.problem else self.configuration
        return bool(configuration and configuration.choices_for(event))

    def _obstacle(self, event: str) -> str:
        try:
            refusal = self.handle.refusal(event, actor=self.request.user, external=True)
        except Exception as error:
            # This is the page on which a broken row is looked at, so it must open.
            log_error(f'A guard of "{event}" on {self.bound.label} raised', error)
            return _("Its guard raised %s") % wording.failure(error)
        return (refusal.reason or _("A guard refuses it.")) if refusal else ""

    @cached_property
    def work(self) -> dict[str, Any]:
        site, jobs = self.admin.admin_site, self.handle.jobs()
        linked = site.is_registered(Job) and site.get_model_admin(Job).has_view_permission(
            self.request
        )
        # Whatever has gone wrong comes first, however much is queued behind it.
        found = list(jobs.order_by("-attempts", "due_at", "id")[:_JOBS])
        shown = [
            {
                "job": job,
                "name": wording.job_name(job),
                "due": wording.job_due(job, self.now),
                "trouble": is_in_trouble(job, self.now),
                "error": wording.first_line(job.last_error),
                "url": admin_url(site, Job, "change", job.pk) if linked else "",
            }
            for job in found
        ]
        return {"jobs": shown, "more": jobs.count() - _JOBS if len(found) == _JOBS else 0}

    @cached_property
    def timeline(self) -> dict[str, Any]:
        """Newest first, paged by version so that a long history costs no more than a short one."""
        machine, latest = self.bound.machine, self.handle.version
        parameter = f"{self.bound.name}-until"
        until = min(whole_number(self.request.GET.get(parameter, "")) or latest, latest)
        entries = list(self.handle.history().filter(version__lte=until).reverse()[: PAGE + 1])
        labels = wording.event_labels(machine)

        def link(version: int) -> str:
            query = self.request.GET.copy()
            query[parameter] = str(version)
            return f"?{query.urlencode()}#statekit-{self.bound.name}-timeline"

        steps = [
            {
                "entry": entry,
                "event": labels.get(entry.event, entry.event),
                "source": machine.label(entry.source) if entry.source else "",
                "target": machine.label(entry.target),
                "payload": "" if entry.payload is None else wording.as_json(entry.payload),
            }
            for entry in entries[:PAGE]
        ]
        return {
            "steps": steps,
            "older": link(entries[PAGE].version) if len(entries) > PAGE else "",
            "newer": link(until + PAGE) if until < latest else "",
        }
