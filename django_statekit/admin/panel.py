"""One machine on a row's page, in the parts that the page's script keeps up to date."""

from collections.abc import Collection, Mapping
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from django.contrib.admin import ModelAdmin
from django.db.models import Model
from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext as _

from django_statekit.charts.errors import Stranded
from django_statekit.columns import digest
from django_statekit.facade import BoundMachine, clock, write_database
from django_statekit.forms import ReasonForm
from django_statekit.logs import log_error
from django_statekit.models import Handle
from django_statekit.presentation import whole_number
from django_statekit.stale_pages import has_news
from django_statekit.tables import Job

from . import force, formatting, states
from .buttons import Button, buttons_of
from .pending import PendingList
from .stale_buttons import Seen, fields_differ
from .time_in_state import TimeInState
from .timeline import TimelineStep, Wording, page_parameter, timeline

POLL = "_statekit_poll"


class Forms(NamedTuple):
    """The buttons whose forms stay on the page, even if their events can no longer be sent."""

    in_use: Collection[str] = ()  # by name
    typed: QueryDict | None = None
    pressed: Button | None = None


class Offer(NamedTuple):
    button: Button
    blocked: str  # why it cannot be sent
    is_in_use: bool


class Panel:
    """It reads nothing until a template asks."""

    def __init__(
        self,
        admin: "ModelAdmin[Any]",
        request: HttpRequest,
        bound: BoundMachine,
        row: Model,
        forms: Forms,
        query: QueryDict,
    ) -> None:
        self.admin, self.request, self.bound = admin, request, bound
        self.forms, self.query = forms, query
        self.handle = handle = Handle(bound, row)
        self.id = f"statekit-{bound.name}"
        self.now = clock.estimate(write_database(row))
        self.title = bound.field.verbose_name
        self.badge = states.badge(bound.machine, handle.value)
        self.configuration = bound.machine.configurations.parse(handle.value)
        self.is_paged = page_parameter(bound) in query
        self.problem = ""
        try:
            self.done = handle.snapshot.done
        except Stranded as stranded:
            self.problem = str(stranded)

    @cached_property
    def keys(self) -> dict[str, str]:
        """A part with a key is sent again only when that has changed."""
        value, version = self.handle.value, str(self.handle.version)
        offers = [f"{offer.button.name} {offer.blocked} {offer.is_in_use}" for offer in self.offers]
        # The timeline says what came of a retry, and a job can end or fail without a step.
        jobs = sorted(f"{job.id} {job.status == job.Status.FAILED}" for job in self.work.jobs)
        return {
            "seen": version,
            "offers": digest(value, *offers)[:12],
            "chart": digest(value)[:12],
            "timeline": digest(version, self.query.urlencode(), *jobs)[:12],
        }

    def outdated(self, held: Mapping[str, str]) -> set[str]:
        """The parts whose keys differ from those that a page holds, by the ids of its elements."""
        keys = {name: held.get(f"{self.id}-{name}", "") for name in (*self.keys, "fields")}
        parts = {name for name, key in self.keys.items() if keys[name] != key}
        # This key is empty once the page says so.
        if keys["fields"] and fields_differ(self.admin, self.request, self.handle, keys["fields"]):
            parts.add("fields")
        # A tick may have changed a field, which the page goes on showing as it was.
        seen = whole_number(keys["seen"])
        if seen is not None and not has_news(self.handle, seen):
            parts.discard("seen")
        return parts

    def next_poll(self) -> float:
        """In seconds. It is sooner while a job is about to run."""
        waits = [
            abs(job.due_at - self.now).total_seconds()
            for job in self.work.jobs
            if job.due_at and job.status in (Job.Status.PENDING, Job.Status.RUNNING)
        ]
        soonest = min(waits, default=inf)
        return 0.5 if soonest < 3 else 1 if soonest < 60 else 3

    @cached_property
    def seen(self) -> Seen:
        return Seen.of(self.admin, self.request, self.handle)

    def time_in_state(self) -> str | None:
        return TimeInState(self.bound, "")(self.handle.instance)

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
    def offers(self) -> list[Offer]:
        offers = []
        for button in buttons_of(self.bound):
            is_in_use = button.name in self.forms.in_use
            if not button.is_force and not self._handles(button.event):
                missing = _("It is not possible in this state.")
            elif not button.is_allowed(self.admin, self.request, self.handle.instance):
                missing = _("You may not send it now.")
            else:
                offers.append(Offer(button, self._why_blocked(button), is_in_use))
                continue
            if is_in_use:
                offers.append(Offer(button, missing, is_in_use))
        return offers

    def offers_with_forms(self) -> list[tuple[Offer, ReasonForm, bool]]:
        """With whether it starts open: the one that was pressed, or else the first typed in."""
        typed = (offer.button for offer in self.offers if offer.is_in_use and self.forms.typed)
        opened = self.forms.pressed or next(typed, None)
        return [(offer, self._form(offer), offer.button == opened) for offer in self.offers]

    def _form(self, offer: Offer) -> ReasonForm:
        form = offer.button.form(self.forms.typed if offer.is_in_use else None)
        if offer.button != self.forms.pressed:
            form.errors.clear()  # It was not sent, so it need not be complete.
        return form

    def _handles(self, event: str) -> bool:
        configuration = None if self.problem else self.configuration
        return bool(configuration and configuration.choices_for(event))

    def _why_blocked(self, button: Button) -> str:
        # Edits that come back unsaved may satisfy the guard.
        if button.is_force or button == self.forms.pressed:
            return ""
        try:
            refusal = self.handle.refusal(button.event, actor=self.request.user, external=True)
        except Exception as error:
            # Staff come here to repair a broken row, so the page must still open.
            if POLL not in self.request.GET:  # once, not every second
                log_error(f'A guard of "{button.event}" on {self.bound.label} raised', error)
            return _("Its guard raised %s") % formatting.failure(error)
        return (refusal.reason or _("A guard refuses it.")) if refusal else ""

    def consequences(self) -> list[dict[str, Any]]:
        return force.consequences(self.bound.machine, None if self.problem else self.configuration)

    @cached_property
    def work(self) -> PendingList:
        return PendingList(self.admin.admin_site, self.request, self.handle, self.now)

    def latest(self) -> TimelineStep | None:
        entry = self.handle.history().filter(version=self.handle.version).first()
        return Wording(self.bound).step(entry) if entry else None

    @cached_property
    def timeline(self) -> dict[str, Any]:
        return timeline(self.handle, self.query)
