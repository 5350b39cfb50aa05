"""A list action for each event: confirm, send in chunks, and report."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any

from django.contrib import messages
from django.contrib.admin import ModelAdmin
from django.contrib.admin.utils import model_ngettext
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.functional import lazy
from django.utils.html import format_html, format_html_join
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from django_statekit.charts.errors import EventRefused, Stranded
from django_statekit.facade import (
    BoundMachine,
    BulkResult,
    SendRequest,
    machines_of,
    send_to_all,
)
from django_statekit.forms import EventForm, click_key
from django_statekit.logs import log_error

from . import formatting, pages
from .buttons import admin_allows

_EXAMPLES = 5
_CAUSES = 8


class SkippedRows:
    """Counts the rows that an action skipped, by cause, and keeps a few keys for each."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[int, str]] = Counter()
        self.examples: dict[tuple[int, str], list[Any]] = defaultdict(list)

    def add(self, key: Any, why: str, level: int = messages.WARNING) -> None:
        if (level, why) not in self.counts and len(self.counts) >= _CAUSES:
            why = _("Other causes.")
        self.counts[level, why] += 1
        if self.counts[level, why] <= _EXAMPLES:
            self.examples[level, why].append(key)

    def report(self, admin: "ModelAdmin[Any]", request: HttpRequest) -> None:
        for (level, why), count in self.counts.most_common():
            keys = self.examples[level, why]
            urls = (pages.admin_url(admin.admin_site, admin.model, "change", key) for key in keys)
            links = format_html_join(", ", '<a href="{}">{}</a>', zip(urls, keys, strict=True))
            text = _("{count} failed: {why}")
            if level != messages.ERROR:
                text = _("{count} refused: {why}")
            summary = text.format(count=count, why=why)
            more = ", …" if count > len(keys) else ""
            admin.message_user(request, format_html("{} ({}{})", summary, links, more), level)


class SendAction:
    def __init__(self, model: type[Model], bound: BoundMachine, event: str) -> None:
        self.model, self.bound, self.event = model, bound, event
        self.__name__ = f"send-{bound.name}-{event}"
        self.allowed_permissions = [self.__name__]
        # The admin formats a description with %.
        self.short_description = lazy(lambda: self._title().replace("%", "%%"), str)()

    def _title(self) -> str:
        title: str = _("Send “%s”") % self.bound.machine.events[self.event].label
        if len(machines_of(self.model)) == 1:
            return title
        return f"{capfirst(self.bound.field.verbose_name)}: {title}"

    def __call__(
        self, admin: "ModelAdmin[Any]", request: HttpRequest, rows: QuerySet[Any]
    ) -> HttpResponse | None:
        machine = self.bound.machine
        label = machine.events[self.event].label
        form = EventForm(
            machine, self.event, request.POST if pages.CONFIRMED in request.POST else None
        )
        if not form.is_valid():
            return pages.confirmation(
                admin,
                request,
                form,
                rows,
                action=self.__name__,
                title=self._title(),
                button=label,
                note=_("Any that cannot take the event are left as they are."),
            )
        send_request = SendRequest(
            self.bound,
            self.event,
            form.payload,
            request.user,
            key=click_key(request),
            reason=form.cleaned_data["reason"],
            external=True,
            allows=partial(admin_allows, admin, request, machine.events[self.event]),
        )
        skipped = SkippedRows()

        def note_skipped(result: BulkResult) -> None:
            for key, refusal in result.refused.items():
                skipped.add(key, _cause(refusal))
            for key, error in result.failed.items():
                log_error(f'"{self.event}" raised on {self.bound.label} {key}', error)
                skipped.add(key, formatting.failure(error), messages.ERROR)
            # Memory stays flat however many rows refuse.
            result.refused.clear()
            result.failed.clear()

        result = send_to_all(rows, send_request, note_skipped)
        applied = result.applied - result.deferred
        said = {"event": label, "count": applied, "rows": model_ngettext(admin.opts, applied)}
        if applied or not result.deferred:
            text = _("“%(event)s” was applied to %(count)d %(rows)s.") % said
            admin.message_user(request, text, messages.SUCCESS if applied else messages.WARNING)
        if count := result.deferred:
            said.update(count=count, rows=model_ngettext(admin.opts, count))
            admin.message_user(request, _("“%(event)s” was deferred by %(count)d %(rows)s.") % said)
        skipped.report(admin, request)
        return None


def _cause(refusal: EventRefused) -> str:
    """Without the row's name, so that rows refused alike are counted together."""
    if isinstance(refusal, Stranded):
        return _("Their stored state does not fit the chart.")
    causes = {
        "wrong_state": _("Their state does not accept this event."),
        "guard_failed": _("A guard refused it."),
        "too_many_deferred": _("Too many deferred events already wait."),
        "not_permitted": _("You do not have permission."),
    }
    return formatting.first_line(refusal.reason or causes.get(refusal.code, str(refusal)))
