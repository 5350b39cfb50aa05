"""A pressed button: the change form's edits and the event are stored together or not at all."""

from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db import IntegrityError, transaction
from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from django_statekit.charts.adopt_and_force import FORCED
from django_statekit.charts.errors import EventRefused
from django_statekit.charts.force_preview import previews
from django_statekit.facade import (
    access,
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
from django_statekit.tables import Entry

from . import formatting
from .buttons import Button, buttons_of
from .drafts import drafted, keep
from .editing import Editing
from .pages import back_to_row
from .stale_buttons import Seen

PRESSED = "_statekit"
_EDITABLE = "_statekit_editable"
_ENTER = "enter"  # the value of the unseen Save button that the Enter key presses


class _NotSent(Exception):
    """Carries the message for the user."""


def submission_of(request: HttpRequest) -> "Submission | None":
    return getattr(request, "statekit_submission", None)


def button_in(editing: Editing) -> Button | None:
    """The button that was pressed, or the one in whose form Enter was."""
    data = editing.request.POST
    model: type[Model] = editing.admin.model
    if PRESSED in data:
        buttons = (button for bound in machines_of(model) for button in buttons_of(bound))
        if pressed := next((button for button in buttons if button.name == data[PRESSED]), None):
            return pressed
        raise PermissionDenied
    # Without a script, a browser does not say where Enter was. What has been typed in does.
    typed_in = drafted(data, model) if data.get("_save") == _ENTER else []
    return typed_in[0] if len(typed_in) == 1 and not editing.posted.has_edits() else None


def is_unclear_enter(editing: Editing) -> bool:
    """Whether Enter, which names no button, may have been meant for an event."""
    data, posted = editing.request.POST, editing.posted
    if data.get("_save") != _ENTER:
        return False
    return not posted.has_edits() or bool(drafted(data, editing.admin.model))


def show_again(editing: Editing, row: Model, message: str, level: int) -> HttpResponse:
    """The page with all that was typed."""
    admin, request = editing.admin, editing.request
    admin.message_user(request, message, level)
    if _EDITABLE in request.POST and admin.has_change_permission(request, row):
        return editing.show_unsaved()
    return editing.show()


class Submission:
    def __init__(self, editing: Editing, object_id: str, row: Model, button: Button) -> None:
        self.editing, self.object_id, self.button = editing, object_id, button
        self.admin, self.request = editing.admin, editing.request
        self.handle = Handle(button.bound, row)
        self.form = button.form(self.request.POST)
        self.seen = Seen.posted(self.request, button.bound)
        self.entry: Entry | None = None
        self.request.statekit_submission = self  # type: ignore[attr-defined]

    def respond(self) -> HttpResponse:
        admin, request, row = self.admin, self.request, self.handle.instance
        is_allowed = self.button.is_allowed(admin, request, row) or self._may_be_double_click()
        if is_allowed and self.form.is_valid():
            return self._apply()
        if self._is_stale() and admin.has_view_or_change_permission(request, row):
            # The button may have been allowed when the page was loaded, so this is no 403.
            return self._fail(self._stale_text())
        if not is_allowed:
            raise PermissionDenied
        return self._fail(_("Please correct its form."))

    def _may_be_double_click(self) -> bool:
        """The first click may have ended the user's assignment."""
        return (
            not self.button.is_force
            and self._is_stale()
            and self.admin.has_view_or_change_permission(self.request, self.handle.instance)
            and may_repeat(self.handle, self.button.event, self.request.user)
        )

    def _stale_text(self) -> str:
        text = _("This %s has changed since the page was loaded. Look again before you decide.")
        return text % self.admin.opts.verbose_name

    def _is_stale(self) -> bool:
        return self.seen.is_stale(self.admin, self.request, self.handle)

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
        return self._fail(problem) if problem else self._succeed()

    def _apply_to_locked_row(self, db: str) -> str:
        """Returns why the event was not applied, if it was not."""
        is_current = not self._is_stale()
        timers_go_first = is_current and not self.button.is_force
        if timers_go_first and fire_overdue_timers(self.button.bound, self.handle.instance):
            is_current = not self._is_stale()
        try:
            # A savepoint, so that timers which have just fired stay fired.
            with transaction.atomic(using=db):
                if is_current and _EDITABLE in self.request.POST:
                    self._save_edits()
                self._send(is_current)
                if is_current:
                    self._log()
        except _NotSent as not_sent:
            return str(not_sent)
        return ""

    def _save_edits(self) -> None:
        editing, row = self.editing, self.handle.instance
        if editing.posted.record and not self.admin.has_change_permission(self.request, row):
            if editing.posted.has_edits():
                raise _NotSent(
                    _("You can no longer change this %s.") % self.admin.opts.verbose_name
                )
            return
        context = getattr(editing.save(before_event=True), "context_data", None) or {}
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
                self.entry = self.handle.send(
                    form.event,
                    form.payload,
                    actor=actor,
                    key=click_key(self.request),
                    reason=reason,
                    version=None if is_current else -1,
                    external=True,
                )
            elif is_current:
                self.entry = self.handle.force(
                    form.cleaned_data["state"], actor=actor, reason=reason
                )
            else:
                self.entry = self._earlier_force()
            if self.entry is None:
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

    def _earlier_force(self) -> Entry | None:
        """That of the first request, if this is the second of a double click."""
        typed, machine = self.form.cleaned_data, self.handle.machine
        kind, key, _label = access.identify(self.request.user)
        since = self.handle.history().filter(version__gt=self.seen.version)
        entry = since.filter(event=FORCED, actor_kind=kind, actor_key=key).first()
        if entry is None or entry.reason != typed["reason"]:
            return None
        configurations, goal = machine.configurations, machine.chart.nodes[typed["state"]]
        reached = configurations.parse(entry.target)
        moves_on = previews(configurations, configurations.parse(entry.source))[goal].moves_on
        return entry if moves_on or (reached and goal in reached.nodes) else None

    def _log(self) -> None:
        """For the admin's own History page and its recent actions."""
        row, machine = self.handle.instance, self.handle.machine
        if self.button.is_force:
            message = _("Forced to “%s”.") % machine.label(self.form.cleaned_data["state"])
        else:
            message = _("Sent “%s”.") % self.button.label
        if row.pk is not None:  # An action may have deleted it.
            self.admin.log_change(self.request, row, message)

    def _fail(self, why: str) -> HttpResponse:
        text = _("“%(event)s” was not applied. %(why)s") % {"event": self.button.label, "why": why}
        return show_again(self.editing, self.handle.instance, text, messages.ERROR)

    def _succeed(self) -> HttpResponse:
        admin, request, handle, entry = self.admin, self.request, self.handle, self.entry
        assert entry
        # The message stays while the page follows the row, so it speaks only of this step.
        said = {"event": self.button.label, "state": handle.machine.label(entry.target)}
        text = _("“%(event)s” was applied. It led to “%(state)s”.")
        if entry.deferred:
            text = _("“%(event)s” was deferred. It waits until “%(state)s” can take it or is left.")
        elif entry.source == entry.target:
            text = _("“%(event)s” was applied.")
        if not _is_waiting_to_be_shown(request, text % said):
            admin.message_user(request, text % said, messages.SUCCESS)
        keep(request, [b for b in drafted(request.POST, admin.model) if b != self.button])
        return back_to_row(admin, request, handle.instance)


def _is_waiting_to_be_shown(request: HttpRequest, text: str) -> bool:
    """The first request of a double click may have left its message."""
    waiting: Any = messages.get_messages(request)
    found = any(message.message == text for message in waiting)
    if waiting:
        waiting.used = False
    return found
