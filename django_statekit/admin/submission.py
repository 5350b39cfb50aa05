"""A pressed button: the change form's edits and the event are stored together or not at all."""

from typing import Any

from django.contrib import messages
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.core.exceptions import PermissionDenied
from django.db import IntegrityError, transaction
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.encoding import escape_uri_path
from django.utils.translation import gettext as _

from django_statekit.charts.adopt_and_force import FORCED
from django_statekit.charts.errors import EventRefused
from django_statekit.facade import (
    check_deferred_constraints,
    fire_overdue_timers,
    lock_keys,
    machines_of,
    write_database,
)
from django_statekit.forms import EventForm, click_key
from django_statekit.logs import log_error
from django_statekit.models import Handle
from django_statekit.presentation import may_repeat
from django_statekit.rejections import BROKEN_RULE, explain

from . import formatting
from .buttons import Button, buttons_of, version_name
from .editing import Editing

PRESSED = "_statekit"
_EDITABLE = "_statekit_editable"
_ENTER = "enter"  # the value of the unseen Save button that the Enter key presses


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


class Submission:
    def __init__(self, editing: Editing, object_id: str, row: Model, button: Button) -> None:
        self.editing, self.object_id, self.button = editing, object_id, button
        self.admin, self.request = editing.admin, editing.request
        self.handle = Handle(button.bound, row)
        self.form = button.form(self.request.POST)
        self.is_deferred = False
        self.has_form = _EDITABLE in self.request.POST
        self.request.statekit_submission = self  # type: ignore[attr-defined]

    def respond(self) -> HttpResponse:
        admin, request, row = self.admin, self.request, self.handle.instance
        is_allowed = self.button.is_allowed(admin, request, row) or self._may_be_double_click()
        if is_allowed and PRESSED in request.POST and self.form.is_valid():
            return self._apply()
        if self._is_stale() and admin.has_view_or_change_permission(request, row):
            # The button may have been allowed when the page was loaded, so this is no 403.
            return self._show_again(self._not_sent(self._stale_text()))
        if not is_allowed:
            raise PermissionDenied
        if PRESSED in request.POST:
            return self._show_again(self._not_sent(_("Please correct its form.")))
        text = _("Nothing was saved or sent. Press “%s” to send it, or Save to save without it.")
        return self._show_again(text % self.button.label, messages.WARNING)

    def _may_be_double_click(self) -> bool:
        """The first click may have ended the user's assignment."""
        return (
            self.button.event != FORCED
            and self._is_stale()
            and self.admin.has_view_or_change_permission(self.request, self.handle.instance)
            and may_repeat(self.handle, self.button.event, self.request.user)
        )

    def _stale_text(self) -> str:
        text = _("This %s has changed since the page was loaded. Look again before you decide.")
        return text % self.admin.opts.verbose_name

    def _is_stale(self) -> bool:
        """Whether the machine has taken a step since the page was made, other than starting."""
        seen, version = self.request.POST.get(version_name(self.button.bound)), self.handle.version
        return seen != str(version) and (seen, version) != ("0", 1)

    def _apply(self) -> HttpResponse:
        db = write_database(self.handle.instance)
        committed: list[bool] = []
        try:
            with transaction.atomic(using=db):
                transaction.on_commit(lambda: committed.append(True), using=db)
                lock_keys(db, self.admin.model, [self.handle.instance.pk])
                if not (row := self.admin.get_object(self.request, self.object_id)):
                    return self.editing.show()  # which says that the row is gone
                self.handle = Handle(self.button.bound, row)
                problem = self._apply_to_locked_row(db)
        except IntegrityError as error:  # SQLite checks foreign keys only at the commit.
            if committed:
                raise
            problem = explain(error)
        return self._show_again(self._not_sent(problem)) if problem else self._succeed()

    def _apply_to_locked_row(self, db: str) -> str:
        """Returns why the event was not applied, if it was not."""
        is_current = not self._is_stale()
        if is_current and self.button.event != FORCED:
            is_current = not fire_overdue_timers(self.button.bound, self.handle.instance)
        try:
            # A savepoint, so that timers which have just fired stay fired.
            with transaction.atomic(using=db):
                if is_current and self.has_form:
                    self._save_edits()
                self._send(is_current)
        except _NotSent as not_sent:
            return str(not_sent)
        return ""

    def _may_edit(self) -> bool:
        return self.admin.has_change_permission(self.request, self.handle.instance)

    def _save_edits(self) -> None:
        editing = self.editing
        if editing.posted.record and not self._may_edit():
            if editing.posted.has_edits():
                raise _NotSent(
                    _("You can no longer change this %s.") % self.admin.opts.verbose_name
                )
            return
        context = getattr(editing.save(is_last_write=False), "context_data", None) or {}
        if editing.conflicts:
            raise _NotSent(_("Your edits conflict with later changes."))
        # A row that was invalid before anyone touched the form can still take events.
        if editing.error or ("adminform" in context and editing.edited_labels(context)):
            raise _NotSent(_("Please correct the errors below."))

    def _send(self, is_current: bool) -> None:
        form, actor = self.form, self.request.user
        reason = form.cleaned_data["reason"]
        try:
            if isinstance(form, EventForm):
                # No row is at version -1, so a stale page can only replay its own double click.
                entry = self.handle.send(
                    form.event,
                    form.payload,
                    actor=actor,
                    key=click_key(self.request),
                    reason=reason,
                    version=None if is_current else -1,
                    external=True,
                )
                self.is_deferred = bool(entry and entry.deferred)
            elif is_current:
                self.handle.force(form.cleaned_data["state"], actor=actor, reason=reason)
            else:
                raise EventRefused("", "version_conflict")
            check_deferred_constraints(write_database(self.handle.instance))
        except EventRefused as refusal:
            if refusal.code != "version_conflict":
                raise _NotSent(refusal.reason or str(refusal)) from None
            raise _NotSent(self._stale_text()) from None
        except BROKEN_RULE as error:
            raise _NotSent(explain(error)) from None
        except Exception as error:
            log_error(f'"{self.button.event}" raised on {self.button.bound.label}', error)
            raise _NotSent(_("It raised %s") % formatting.failure(error)) from None

    def _not_sent(self, why: str) -> str:
        said = {"event": self.button.label, "why": why}
        return _("“%(event)s” was not applied. %(why)s") % said

    def _show_again(self, message: str, level: int = messages.ERROR) -> HttpResponse:
        self.admin.message_user(self.request, message, level)
        if self.has_form and self._may_edit():
            return self.editing.show_unsaved()
        return self.editing.show()

    def _succeed(self) -> HttpResponse:
        admin, request, handle = self.admin, self.request, self.handle
        said = {"event": self.button.label, "state": handle.machine.label(handle.value)}
        text = _("“%(event)s” was applied. The state is now “%(state)s”.")
        if self.is_deferred:
            text = _("“%(event)s” was deferred. It waits until “%(state)s” can take it or is left.")
        admin.message_user(request, text % said, messages.SUCCESS)
        if not admin.get_queryset(request).filter(pk=handle.instance.pk).exists():
            # The event has moved the row out of what this admin shows.
            return admin.response_post_save_change(request, handle.instance)
        filters: Any = {
            "preserved_filters": admin.get_preserved_filters(request),
            "opts": admin.opts,
        }
        return HttpResponseRedirect(add_preserved_filters(filters, escape_uri_path(request.path)))
