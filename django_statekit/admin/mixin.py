"""Joins the state pages to a project's `ModelAdmin`, adding to whatever that declares."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.options import TO_FIELD_VAR
from django.contrib.admin.utils import flatten, flatten_fieldsets, unquote
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.db.models.constants import LOOKUP_SEP
from django.forms import Media
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from django_statekit.facade import (
    BoundMachine,
    access,
    assigned_events,
    machine_of,
    machines_of,
)
from django_statekit.models import Handle

from . import drafts, pages, states
from .assigned_filter import AssignedFilter
from .bulk import BulkActionsMixin
from .buttons import may_send_in_bulk
from .counting import CappedCountMixin
from .editing import Editing, MergeEditsMixin, editing_of
from .overview import overview, overview_title
from .panel import POLL, Forms, Panel
from .poll import poll
from .send_action import SendAction
from .submission import Submission, button_in, is_unclear_enter, show_again, submission_of
from .time_in_state import TimeInState


class StateMachineAdminMixin(MergeEditsMixin, BulkActionsMixin, CappedCountMixin):
    """Put it before `ModelAdmin`. It serves every `StateField` of the model."""

    def __init__(self, model: type[Model], admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        machine_of(model)  # says so if the model has no machine
        self._machines = machines_of(model)
        self._badges = {bound.name: _badge_column(bound) for bound in self._machines}
        if self.actions is None:
            return
        for bound in self._machines:
            for event in access.public_events(bound.machine):
                action = SendAction(model, bound, event)
                self.actions = [*self.actions, action]
                allowed = partial(may_send_in_bulk, self, bound.machine, event)
                setattr(self, f"has_{action.__name__}_permission", allowed)

    def get_urls(self) -> list[URLPattern]:
        prefix = f"{self.opts.app_label}_{self.opts.model_name}"
        overviews = [
            path(
                f"overview/{bound.name}/",
                self.admin_site.admin_view(partial(overview, self, bound)),
                name=f"{prefix}_{bound.name}_overview",
            )
            for bound in self._machines
        ]
        return [*overviews, *super().get_urls()]

    def _with_badges(self, columns: Iterable[Any]) -> list[Any]:
        return [self._badges.get(column, column) for column in columns]

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        columns = self._with_badges(super().get_list_display(request))
        columns += [badge for badge in self._badges.values() if badge not in columns]
        return columns + self._time_columns(request)

    def _time_columns(self, request: HttpRequest) -> list[TimeInState]:
        return [TimeInState.for_list(bound, request) for bound in self._machines]

    def get_list_display_links(self, request: HttpRequest, list_display: Any) -> Any:
        links = super().get_list_display_links(request, list_display)
        return links and self._with_badges(links)

    def get_sortable_by(self, request: HttpRequest) -> list[Any]:
        return self._with_badges(super().get_sortable_by(request)) + self._time_columns(request)

    def get_changelist_instance(self, request: HttpRequest) -> ChangeList:
        changelist = super().get_changelist_instance(request)
        states.choose_counts(changelist, request)
        return changelist

    def get_list_filter(self, request: HttpRequest) -> list[Any]:
        ours = {name: (name, states.StateFilter) for name in self._badges}
        listed = [
            ours.get(item, item) if isinstance(item, str) else item
            for item in super().get_list_filter(request)
        ]
        added: list[Any] = list(ours.values())
        if any(assigned_events(bound.machine) for bound in self._machines):
            added.insert(0, AssignedFilter)
        return [item for item in added if item not in listed] + listed

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        # Django allows any column of the model, and a filter on the context would reveal it.
        if lookup.split(LOOKUP_SEP)[0] in (bound.data_field.name for bound in self._machines):
            return False
        return "\0" not in value and super().lookup_allowed(lookup, value, request)

    def changelist_view(
        self, request: HttpRequest, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        site, model = self.admin_site, self.model
        links = {
            pages.admin_url(site, model, f"{b.name}_overview"): overview_title(model, b)
            for b in self._machines
        }
        context = {"statekit_overviews": links, **(extra_context or {})}
        return super().changelist_view(request, context)

    def get_readonly_fields(self, request: HttpRequest, obj: Model | None = None) -> list[Any]:
        """A state that `fields` or `fieldsets` names is read-only, since only events move it."""
        readonly = list(super().get_readonly_fields(request, obj))
        named = flatten(self.fields or ()) + flatten_fieldsets(self.fieldsets or ())
        return readonly + [name for name in self._badges if name in named and name not in readonly]

    @property
    def media(self) -> Any:
        return super().media + Media(js=["statekit/row.js"])

    def changeform_view(
        self,
        request: HttpRequest,
        object_id: str | None = None,
        form_url: str = "",
        extra_context: dict[str, Any] | None = None,
    ) -> HttpResponse:
        if object_id is not None and request.method == "GET" and POLL in request.GET:
            return poll(self, request, unquote(object_id))
        return super().changeform_view(request, object_id, form_url, extra_context)

    def _post_row(self, editing: Editing, object_id: str) -> HttpResponse:
        request, button = editing.request, button_in(editing)
        if not (button or is_unclear_enter(editing)):
            return super()._post_row(editing, object_id)
        if TO_FIELD_VAR in request.POST or TO_FIELD_VAR in request.GET:
            raise PermissionDenied  # The URL would name one row here and another to Django.
        if not (row := self.get_object(request, object_id)):
            return editing.show()
        if button:
            return Submission(editing, object_id, row, button).respond()
        text = _("Nothing was saved or sent. Press the button that you mean.")
        return show_again(editing, row, text, messages.WARNING)

    def log_change(self, request: HttpRequest, obj: Model, message: Any) -> Any:
        if message or not submission_of(request):
            return super().log_change(request, obj, message)
        return None

    def response_change(self, request: HttpRequest, obj: Model) -> HttpResponse:
        if submission_of(request):
            return HttpResponse()  # The save may yet be undone, so nothing is announced here.
        response = super().response_change(request, obj)
        if not (unsent := drafts.drafted(request.POST, self.model)):
            return response
        drafts.keep(request, unsent)
        for button in unsent:
            text = _("“%s” was not sent. What you typed is still in its form.") % button.label
            self.message_user(request, text, messages.WARNING)
        return pages.back_to_row(self, request, obj)

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        response = super().render_change_form(request, context, *args, **kwargs)
        row = context.get("original")
        if row is None or context.get("is_popup") or context.get("to_field"):
            return response
        if request.method == "POST":  # The form has put its unsaved edits on the instance.
            row = self.get_object(request, unquote(context["object_id"])) or row
        typed, submission = drafts.typed(request), submission_of(request)
        pressed = submission.button if submission else None
        in_use = [b.name for b in (*drafts.drafted(typed, self.model), pressed) if b]
        forms = Forms(in_use, typed, pressed)
        panels = [Panel(self, request, bound, row, forms, request.GET) for bound in self._machines]
        editing = editing_of(self, request)
        unsaved = editing.edited_labels(context) if editing and not editing.may_save else []
        pages.extend(response, "change_form", statekit_panels=panels, statekit_unsaved=unsaved)
        return response


def _badge_column(bound: BoundMachine) -> Callable[[Model], str]:
    @admin.display(description=bound.field.verbose_name, ordering=bound.name)
    def column(row: Model) -> str:
        return states.badge(bound.machine, Handle(bound, row).value)

    column.__name__ = bound.name
    return column
