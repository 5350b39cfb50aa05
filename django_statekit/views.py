"""A page of a project's own that sends an event."""

from functools import cached_property
from typing import Any

from django.contrib.auth.mixins import AccessMixin
from django.contrib.auth.views import RedirectURLMixin
from django.core.exceptions import ImproperlyConfigured, ObjectDoesNotExist, ValidationError
from django.db.models import Model, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import get_script_prefix
from django.utils.translation import gettext as _
from django.views.generic.detail import SingleObjectMixin, SingleObjectTemplateResponseMixin
from django.views.generic.edit import BaseFormView

from .charts.errors import EventRefused, Stranded
from .charts.names import plain
from .facade import access, all_rows, machines_on, write_database
from .forms import EventForm, click_key
from .logs import log_error
from .models import Entry, Handle
from .presentation import may_repeat, may_view, whole_number
from .rejections import BROKEN_RULE, REJECTIONS, explain, was_applied
from .stale_pages import has_only_ticked, page_version

__all__ = ["EventView"]

_CHANGED = ("version_conflict", "not_permitted")


class EventView(
    AccessMixin,
    RedirectURLMixin,
    SingleObjectTemplateResponseMixin,
    SingleObjectMixin,  # type: ignore[type-arg]
    BaseFormView,  # type: ignore[type-arg]
):
    """Shows an event's form on GET, and sends the event on POST by the rules for outside callers.

    `form_valid` runs once the event has been applied, with its history entry in `self.entry`.
    """

    event: str | None = None
    """By default, the URL's `event` argument."""

    field: str | None = None
    """By default, the machine that `?field=` names, or else the first one that has the event."""

    form_class = EventForm
    template_name_suffix = "_event_form"
    http_method_names = ["get", "head", "post", "options"]

    entry: Entry | None = None
    refusal: EventRefused | None = None

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        self.object = self.get_object()
        if not self._may_send():
            return self.handle_no_permission()
        self.refusal = self.handle.refusal(self.event_name, actor=request.user, external=True)
        return super().get(request, *args, **kwargs)

    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        self.object = self.get_object()
        form = self.get_form()
        if not self._may_send():
            self.refusal = EventRefused("", "not_permitted")
        is_repeat = self.refusal and may_repeat(self.handle, self.event_name, request.user)
        if (is_repeat or not self.refusal) and form.is_valid():
            self._send(form, self._posted_version)
            if self._was_refused_for_ticks():
                self._send(form, self.handle.version)
        if self.entry:
            return self.form_valid(form)
        if self.refusal and self.refusal.code == "not_permitted" and not self._was_overtaken():
            return self.handle_no_permission()
        return self.form_invalid(form)

    def get_object(self, queryset: QuerySet[Any] | None = None) -> Any:
        """A key that no row could have is not found, whichever converter the URL uses."""
        rows = self.get_queryset() if queryset is None else queryset
        if any("\0" in str(value) for value in self.kwargs.values()):
            raise Http404  # PostgreSQL would raise.
        try:
            return super().get_object(rows)
        except (ValueError, ValidationError):
            raise Http404 from None

    @cached_property
    def event_name(self) -> str:
        name = self.event or self.kwargs.get("event")
        if name is None:
            raise ImproperlyConfigured(
                f"{type(self).__name__} has no event. Put <event> in its URL, or set `event`."
            )
        return str(plain(name))

    @cached_property
    def handle(self) -> Handle:
        model = self.object._meta.model
        machines = machines_on(model, self.field)
        if name := self.request.GET.get("field"):
            machines = [bound for bound in machines if bound.name == name]
        if not (bound := access.machine_with(machines, self.event_name)):
            raise Http404(f"{model.__name__} has no such public event.")
        return Handle(bound, self.object)

    @cached_property
    def _posted_version(self) -> int | None:
        """None for a form that has no version. One that cannot be read matches no row."""
        text = self.request.POST.get("version")
        if text is None:
            return None
        return -1 if (version := whole_number(text.partition("-")[0])) is None else version

    def _may_send(self) -> bool:
        machine, user = self.handle.machine, self.request.user
        return access.may_send(machine, self.event_name, user, self.object, external=True)

    def _was_overtaken(self) -> bool:
        """A step may have taken the event from this user since their page was made."""
        is_stale = self._posted_version not in (None, self.handle.version)
        return is_stale and may_view(self.request.user, type(self.object), self.object)

    def _was_refused_for_ticks(self) -> bool:
        """Asked after a send, since that fires the overdue timers."""
        version = self._posted_version
        if version is None or not self.refusal or self.refusal.code != "version_conflict":
            return False
        return has_only_ticked(self.handle, version, self.request.POST["version"])

    def _send(self, form: EventForm, version: int | None) -> None:
        handle = self.handle
        before, self.refusal = handle.version, None
        try:
            self.entry = handle.send(
                form.event,
                form.payload,
                actor=self.request.user,
                # Without a version, the same request made tomorrow would pass for a double click.
                key=None if version is None else click_key(self.request),
                reason=form.cleaned_data["reason"],
                version=version,
                external=True,
            )
        except EventRefused as refusal:
            self.refusal = refusal
        except ObjectDoesNotExist:
            if _exists(self.object):
                raise
            raise Http404 from None
        except REJECTIONS as error:
            is_users_doing = form.payload is not None or isinstance(error, BROKEN_RULE)
            if not is_users_doing or was_applied(handle, form.event, before):
                raise
            log_error(f'"{form.event}" on {handle.bound.label} could not be stored', error)
            form.add_error(None, explain(error))

    def get_form_kwargs(self) -> dict[str, Any]:
        ours = {"machine": self.handle.machine, "event": self.event_name}
        return {**super().get_form_kwargs(), **ours, "use_required_attribute": True}

    def form_invalid(self, form: EventForm) -> HttpResponse:
        if self.refusal:
            form.add_error(None, self._explain(self.refusal))
        return super().form_invalid(form)

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        handle, is_posted = self.handle, self.request.method == "POST"
        version = self.request.POST.get("version")
        # The version only moves on once the user has been told that the row has changed.
        if version is None or (self.refusal and self.refusal.code in _CHANGED):
            version = page_version(handle)
        ours = {
            "event": handle.machine.events[self.event_name],
            "state": handle.machine.label(handle.value),
            "version": version,
            "blocked": self._explain(self.refusal) if self.refusal and not is_posted else "",
            "next": self.get_redirect_url(),
        }
        return super().get_context_data(**(ours | kwargs))

    def _explain(self, refusal: EventRefused) -> str:
        """A refusal's own message is for developers, and may quote the context."""
        if refusal.reason:
            return refusal.reason
        if isinstance(refusal, Stranded):
            text = _("This %(row)s must be repaired by an administrator.")
        elif refusal.code in _CHANGED:
            text = _("This %(row)s has changed since the page was loaded. Please look again.")
        elif refusal.code == "wrong_state":
            text = _("“%(event)s” is not possible while this %(row)s is “%(state)s”.")
        else:
            text = _("“%(event)s” is not possible at the moment.")
        machine = self.handle.machine
        return text % {
            "row": self.object._meta.verbose_name,
            "event": machine.events[self.event_name].label,
            "state": machine.label(self.handle.value),
        }

    def get_template_names(self) -> list[str]:
        return [*super().get_template_names(), "statekit/event_form.html"]

    def get_success_url(self) -> str:
        if self.success_url:
            return str(self.success_url).format(**vars(self.object))
        own_page = getattr(self.object, "get_absolute_url", get_script_prefix)
        return self.get_redirect_url() or own_page()


def _exists(row: Model) -> bool:
    return all_rows(type(row), write_database(row)).filter(pk=row.pk).exists()
