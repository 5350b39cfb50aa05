"""One machine on a row's page: its state, buttons, pending jobs and timeline."""

from functools import cached_property
from typing import Any

from django.contrib.admin import ModelAdmin
from django.db.models import Model
from django.http import HttpRequest
from django.utils.translation import gettext as _

from django_statekit.charts.adopt_and_force import FORCED
from django_statekit.charts.errors import Stranded
from django_statekit.facade import (
    BoundMachine,
    clock,
    entry_time,
    write_database,
)
from django_statekit.logs import log_error
from django_statekit.models import Handle
from django_statekit.presentation import whole_number
from django_statekit.tables import Job

from . import formatting, states
from .buttons import Button, buttons_of, version_name
from .jobs import needs_attention
from .pages import admin_url

_STEPS = 10
_JOBS = 20


class Panel:
    """`opened` is the button whose form is shown again, with what was typed in it."""

    def __init__(
        self,
        admin: "ModelAdmin[Any]",
        request: HttpRequest,
        bound: BoundMachine,
        row: Model,
        opened: Button | None,
    ) -> None:
        self.admin, self.request, self.bound, self.opened = admin, request, bound, opened
        self.handle = handle = Handle(bound, row)
        self.now = clock.estimate(write_database(row))
        self.title = bound.field.verbose_name
        self.badge = states.badge(bound.machine, handle.value)
        self.version_name = version_name(bound)
        self.configuration = bound.machine.configurations.parse(handle.value)
        self.problem = ""
        try:
            self.done = handle.snapshot.done
        except Stranded as stranded:
            self.problem = str(stranded)

    def time_in_state(self) -> str:
        leaves = self.configuration.leaves if self.configuration else ()
        times = (entry_time(self.bound, self.handle.instance, leaf) for leaf in leaves)
        since = max(filter(None, times), default=0)
        return formatting.duration(max(self.now.timestamp() - since, 0)) if since else ""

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
                        "blocked": "" if is_force or is_open else self._why_blocked(button.event),
                        "form": button.form(self.request.POST if is_open else None),
                    }
                )
        return offers

    def deferred(self) -> list[str]:
        labels = formatting.event_labels(self.bound.machine)
        waiting = [] if self.problem else self.handle.deferred()
        return [labels.get(each.event, each.event) for each in waiting]

    def _handles(self, event: str) -> bool:
        configuration = None if self.problem else self.configuration
        return bool(configuration and configuration.choices_for(event))

    def _why_blocked(self, event: str) -> str:
        try:
            refusal = self.handle.refusal(event, actor=self.request.user, external=True)
        except Exception as error:
            # Staff come here to repair a broken row, so the page must still open.
            log_error(f'A guard of "{event}" on {self.bound.label} raised', error)
            return _("Its guard raised %s") % formatting.failure(error)
        return (refusal.reason or _("A guard refuses it.")) if refusal else ""

    @cached_property
    def pending_jobs(self) -> dict[str, Any]:
        site, jobs = self.admin.admin_site, self.handle.jobs()
        linked = site.is_registered(Job) and site.get_model_admin(Job).has_view_permission(
            self.request
        )
        # Jobs with the most attempts come first, so that a long queue cannot hide a failure.
        found = list(jobs.order_by("-attempts", "due_at", "id")[:_JOBS])
        shown = [
            {
                "job": job,
                "name": formatting.job_name(job),
                "due": formatting.job_due(job, self.now),
                "trouble": needs_attention(job, self.now),
                "error": formatting.first_line(job.last_error),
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
        entries = list(self.handle.history().filter(version__lte=until).reverse()[: _STEPS + 1])
        labels = formatting.event_labels(machine)

        def link(version: int) -> str:
            query = self.request.GET.copy()
            query[parameter] = str(version)
            return f"?{query.urlencode()}#statekit-{self.bound.name}-timeline"

        steps = [
            {
                "entry": entry,
                "event": formatting.entry_label(entry, labels),
                "source": machine.label(entry.source) if entry.source else "",
                "target": machine.label(entry.target),
                "payload": "" if entry.payload is None else formatting.as_json(entry.payload),
            }
            for entry in entries[:_STEPS]
        ]
        return {
            "steps": steps,
            "older": link(entries[_STEPS].version) if len(entries) > _STEPS else "",
            "newer": link(until + _STEPS) if until < latest else "",
        }
