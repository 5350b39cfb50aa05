"""The list's action for an event."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from django.contrib.admin.utils import model_ngettext
from django.db.models import Model, QuerySet
from django.http import HttpRequest, QueryDict
from django.utils.functional import lazy
from django.utils.text import capfirst
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_statekit.charts.errors import EventRefused, Stranded
from django_statekit.facade import BoundMachine, SendRequest, machines_of, send_in_chunks
from django_statekit.forms import EventForm
from django_statekit.logs import log_error
from django_statekit.models import Handle

from . import formatting, states
from .bulk import BulkAction
from .buttons import admin_allows
from .selections import APPLIED, DEFERRED, Outcome, Selection


class SendAction(BulkAction):
    note = gettext_lazy("Any that cannot take the event are left as they are, and then listed.")

    def __init__(self, model: type[Model], bound: BoundMachine, event: str) -> None:
        self.model, self.bound, self.event = model, bound, event
        self.__name__ = f"send-{bound.name}-{event}"
        self.allowed_permissions = [self.__name__]
        self.button = bound.machine.events[event].label
        self.title = lazy(self._title, str)()
        # The admin formats a description with %.
        self.short_description = lazy(lambda: self._title().replace("%", "%%"), str)()

    def _title(self) -> str:
        title: str = _("Send “%s”") % self.button
        if len(machines_of(self.model)) == 1:
            return title
        return f"{capfirst(self.bound.field.verbose_name)}: {title}"

    def form(self, data: QueryDict | None) -> EventForm:
        return EventForm(self.bound.machine, self.event, data)

    def apply(
        self,
        admin: Any,
        request: HttpRequest,
        form: EventForm,
        rows: QuerySet[Any],
        marks: dict[str, str],
    ) -> Iterator[tuple[Any, Outcome]]:
        send_request = SendRequest(
            self.bound,
            self.event,
            form.payload,
            request.user,
            reason=form.cleaned_data["reason"],
            external=True,
            allows=partial(admin_allows, admin, request, self.bound.machine.events[self.event]),
        )
        # A child model's primary key need not be that of the model with the machine.
        pks = dict(rows.order_by().values_list(self.bound.model._meta.pk.attname, "pk"))
        for outcomes in send_in_chunks(rows.filter(pk__in=pks.values()), send_request):
            for key, outcome in outcomes.items():
                yield pks[key], self._outcome(key, outcome)

    def _outcome(self, key: Any, outcome: object) -> Outcome:
        if isinstance(outcome, EventRefused):
            return Outcome("refused", _cause(outcome))
        if isinstance(outcome, Exception):
            log_error(f'"{self.event}" raised on {self.bound.label} {key}', outcome)
            return Outcome("failed", formatting.failure(outcome))
        return DEFERRED if getattr(outcome, "deferred", False) else APPLIED

    def summary(self, admin: Any, selection: Selection) -> str:
        def say(text: str, count: int) -> str:
            rows = f"{formatting.number(count)} {model_ngettext(admin.opts, count)}"
            return text % {"event": self.button, "rows": rows}

        applied, deferred = selection.count("applied"), selection.count("deferred")
        parts = []
        if applied or not deferred:
            parts.append(say(_("“%(event)s” was applied to %(rows)s."), applied))
        if deferred:
            parts.append(say(_("“%(event)s” was deferred by %(rows)s."), deferred))
        return " ".join(parts)

    def describe(self, row: Model) -> tuple[str, str]:
        return str(row), states.badge(self.bound.machine, Handle(self.bound, row).value)


def _cause(refusal: EventRefused) -> str:
    """Without the row's name, so that rows refused alike are counted together."""
    if isinstance(refusal, Stranded):
        return _("Its stored state does not fit the chart.")
    causes = {
        "wrong_state": _("Its state does not accept this event."),
        "guard_failed": _("A guard refused it."),
        "too_many_deferred": _("Too many deferred events already wait."),
        "not_permitted": _("You do not have permission."),
    }
    return formatting.first_line(str(refusal.reason or causes.get(refusal.code) or refusal))
