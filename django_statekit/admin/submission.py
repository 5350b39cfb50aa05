"""A pressed button: the change form's edits and the event are stored together or not at all."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any

from django.contrib import messages
from django.contrib.admin import ModelAdmin
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.core.exceptions import ObjectDoesNotExist, PermissionDenied
from django.db import transaction
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.encoding import escape_uri_path
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from django_statekit.charts.adopt_and_force import FORCED
from django_statekit.charts.errors import EventRefused, Stranded
from django_statekit.facade import (
    LockedRow,
    all_rows,
    catch_up,
    machines_of,
    run_or_queue,
    write_database,
)
from django_statekit.logs import log_error
from django_statekit.models import Handle

from . import wording
from .forms import EventForm
from .pages import click_key
from .panel import Button, buttons_of, is_stale

PRESSED = "_statekit"
_EDITABLE = "_statekit_editable"
_ENTER = "enter"  # the value of the unseen Save button that the Enter key presses

View = Callable[[HttpRequest], HttpResponse]


class _NotSent(Exception):
    """Carries the message for the user."""


def submission_of(request: HttpRequest) -> "Submission | None":
    return getattr(request, "statekit_submission", None)


def button_in(request: HttpRequest, model: type[Model]) -> Button | None:
    """The button that was pressed, or the one in whose form Enter was."""
    data = request.POST
    buttons = [button for bound in machines_of(model) for button in buttons_of(bound)]
    if PRESSED in data:
        if pressed := next((b for b in buttons if b.name == data[PRESSED]), None):
            return pressed
        raise PermissionDenied
    if data.get("_save") != _ENTER:
        return None
    shown = (button for button in buttons if f"{button.name}-reason" in data)
    return next((button for button in shown if button.form(data).has_changed()), None)


def edited_parts(context: dict[str, Any]) -> list[str]:
    """The labels of the fields and inlines in which a change form differs from the database."""
    form = context["adminform"].form
    if not form.is_bound:
        return []
    inlines = (
        inline for inline in context["inline_admin_formsets"] if inline.formset.has_changed()
    )
    labels = [form[name].label for name in form.changed_data]
    labels += [inline.opts.verbose_name_plural for inline in inlines]
    return [str(capfirst(label)) for label in labels]


class Submission:
    """`view` is Django's change view, which saves the edits unless `holding` is set."""

    def __init__(
        self, admin: "ModelAdmin[Any]", request: HttpRequest, row: Model, button: Button, view: View
    ) -> None:
        self.admin, self.request, self.button, self.view = admin, request, button, view
        self.handle = Handle(button.bound, row)
        self.form = button.form(request.POST)
        self.editable = _EDITABLE in request.POST
        self.holding = False
        request.statekit_submission = self  # type: ignore[attr-defined]

    def respond(self) -> HttpResponse:
        admin, request, row = self.admin, self.request, self.handle.instance
        is_allowed = self.button.is_allowed(admin, request, row)
        if is_allowed and PRESSED in request.POST and self.form.is_valid():
            return self._apply()
        if is_stale(request, self.handle) and admin.has_view_or_change_permission(request, row):
            # What the page offered may have been right when it was loaded.
            return self._show_again(self._not_sent(self._stale_text()))
        if not is_allowed:
            raise PermissionDenied
        if PRESSED in request.POST:
            return self._show_again(self._not_sent(_("Please correct its form.")))
        text = _("Nothing was saved or sent. Press “%s” to send it, or Save to save without it.")
        return self._show_again(text % self.button.label, messages.WARNING)

    def _stale_text(self) -> str:
        text = _("This %s has changed since the page was loaded. Look again before you decide.")
        return text % self.admin.opts.verbose_name

    def _apply(self) -> HttpResponse:
        row = self.handle.instance
        db = write_database(row)
        problem = ""
        with transaction.atomic(using=db):
            try:
                is_current = bool(run_or_queue(db, self.button.bound, row, self._catch_up))
            except ObjectDoesNotExist:
                if all_rows(type(row), db).filter(pk=row.pk).exists():
                    raise
                return self.view(self.request)  # which says that the row is gone
            try:
                # A savepoint, so that timers which have just fired stay fired.
                with transaction.atomic(using=db):
                    if is_current and self.editable:
                        self._save_edits()
                    self._send(is_current)
            except _NotSent as not_sent:
                problem = str(not_sent)
        return self._show_again(self._not_sent(problem)) if problem else self._succeed()

    def _catch_up(self, row: LockedRow) -> bool:
        """Fire overdue timers, and say whether the row is still as the page showed it."""
        bound = self.button.bound
        # A step of any machine may have written to a field that the form would write back.
        watched = machines_of(type(row.instance)) if self.editable else [bound]
        if any(is_stale(self.request, Handle(each, row.instance)) for each in watched):
            return False
        with suppress(Stranded):
            if self.button.event != FORCED:
                return not catch_up(row, bound)
        return True

    def _save_edits(self) -> None:
        context = getattr(self.view(self.request), "context_data", None) or {}
        # A row that was invalid before anyone touched the form can still take events.
        if "adminform" in context and edited_parts(context):
            raise _NotSent(_("Please correct the errors below."))

    def _send(self, is_current: bool) -> None:
        form, actor = self.form, self.request.user
        reason = form.cleaned_data["reason"]
        try:
            if isinstance(form, EventForm):
                # From a stale page, only the replay of a double click gets past version -1.
                self.handle.send(
                    form.event,
                    form.payload,
                    actor=actor,
                    key=click_key(self.request),
                    reason=reason,
                    version=None if is_current else -1,
                    external=True,
                )
            elif is_current:
                self.handle.force(form.cleaned_data["state"], actor=actor, reason=reason)
            else:
                raise EventRefused("", "version_conflict")
        except EventRefused as refusal:
            if refusal.code != "version_conflict":
                raise _NotSent(refusal.reason or str(refusal)) from None
            raise _NotSent(self._stale_text()) from None
        except Exception as error:
            log_error(f'"{self.button.event}" raised on {self.button.bound.label}', error)
            raise _NotSent(_("It raised %s") % wording.failure(error)) from None

    def _not_sent(self, why: str) -> str:
        said = {"event": self.button.label, "why": why}
        return _("“%(event)s” was not applied. %(why)s") % said

    def _show_again(self, message: str, level: int = messages.ERROR) -> HttpResponse:
        self.admin.message_user(self.request, message, level)
        self.holding = True
        if self.request.FILES:
            # A page cannot hold an upload, and the undone save may have moved its file.
            text = _("Your uploads were not saved. Choose the files again.")
            self.admin.message_user(self.request, text, messages.WARNING)
            self.request.FILES.clear()
        request = self.request
        if not (self.editable and self.admin.has_change_permission(request, self.handle.instance)):
            request = copy(request)
            request.method = "GET"
        return self.view(request)

    def _succeed(self) -> HttpResponse:
        admin, request, handle = self.admin, self.request, self.handle
        said = {"event": self.button.label, "state": handle.machine.label(handle.value)}
        text = _("“%(event)s” was applied. The state is now “%(state)s”.")
        admin.message_user(request, text % said, messages.SUCCESS)
        if not admin.get_queryset(request).filter(pk=handle.instance.pk).exists():
            # The event has moved the row out of what this admin shows.
            return admin.response_post_save_change(request, handle.instance)
        filters: Any = {
            "preserved_filters": admin.get_preserved_filters(request),
            "opts": admin.opts,
        }
        return HttpResponseRedirect(add_preserved_filters(filters, escape_uri_path(request.path)))
