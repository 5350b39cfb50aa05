"""List actions that ask first, act once on the rows that were confirmed, and account for each."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import UUID, uuid4

from django.contrib import messages
from django.contrib.admin import ModelAdmin
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.utils import model_ngettext
from django.contrib.admin.views.main import PAGE_VAR
from django.core.exceptions import BadRequest, PermissionDenied
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.forms import BooleanField, Form
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.urls import URLPattern, path, reverse
from django.utils.http import urlencode
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from django_statekit.facade import chunks, for_writing, key_chunks
from django_statekit.forms import click_key
from django_statekit.presentation import whole_number

from . import formatting, pages
from .selections import APPLIED, DEFERRED, WAITING, Outcome, Selection

if TYPE_CHECKING:
    _Admin = ModelAdmin[Any]
else:
    _Admin = object

_CONFIRMED = "_confirmed"  # holds the selection's token
_FROM_ROW = "_from_row"  # the action was chosen on a row's own page, and leads back to it
_CAUSE = "_cause"
_SAMPLE, _PER_PAGE = 10, 100
_CAUSES_SAID, _CAUSES_LISTED = 3, 20


class BulkAction(ABC):
    """Goes in the `actions` of an admin that has `BulkActionsMixin`."""

    __name__: str
    title: Any
    button: Any
    note: Any

    @abstractmethod
    def form(self, data: QueryDict | None) -> Form: ...

    def marks(self, rows: QuerySet[Any], keys: Sequence[Any]) -> dict[str, str]:
        """What to remember of each row when asking, so that `apply` can tell if it has changed."""
        return dict.fromkeys(map(str, keys), "")

    @abstractmethod
    def apply(
        self,
        admin: Any,
        request: HttpRequest,
        form: Any,
        rows: QuerySet[Any],
        marks: dict[str, str],
    ) -> Iterable[tuple[Any, Outcome]]:
        """Each row's primary key and outcome. A row that has left `rows` has none."""

    @abstractmethod
    def summary(self, admin: Any, selection: Selection) -> str:
        """Says how many rows took the action."""

    @abstractmethod
    def describe(self, row: Any) -> tuple[str, str]:
        """A row's name and its badge."""

    def __call__(
        self, admin: _Admin, request: HttpRequest, rows: QuerySet[Any]
    ) -> HttpResponse | None:
        selection = Selection(admin, request, uuid4())
        if BooleanField(required=False).to_python(request.POST.get("select_across")):
            chosen = key_chunks(rows)
        else:
            # Not from `rows`, which lacks those that have left the filter since they were ticked.
            ticked = map(admin.opts.pk.to_python, request.POST.getlist(ACTION_CHECKBOX_NAME))
            chosen = chunks(sorted(set(ticked)))
        every_row = for_writing(admin.get_queryset(request))
        selection.store(self.__name__, (self.marks(every_row, keys) for keys in chosen))
        if not selection.count():
            admin.message_user(request, _("Nothing was done: the list is empty."), messages.WARNING)
            return None
        return _BulkRun(admin, request, self, selection).ask(self.form(None))


class BulkActionsMixin(_Admin):
    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(partial(_result_view, self))
        name = f"{self.opts.app_label}_{self.opts.model_name}_bulk_result"
        return [path("bulk/<uuid:token>/", view, name=name), *super().get_urls()]

    def changelist_view(
        self, request: HttpRequest, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        """Django would drop, without a word, an action whose page or permission has gone."""
        names, index = request.POST.getlist("action"), request.POST.get("index", "")
        chosen = dict(enumerate(names)).get(whole_number(index) or 0)
        action = None if "_save" in request.POST else _action_named(self, chosen)
        if action is None:
            return super().changelist_view(request, extra_context)
        request.GET = request.GET.copy()  # type: ignore[assignment]
        request.GET.pop(PAGE_VAR, None)  # type: ignore[misc]
        if not self.has_view_or_change_permission(request):
            self.message_user(request, _not_permitted(action), messages.ERROR)
            return HttpResponseRedirect(reverse("admin:index", current_app=self.admin_site.name))
        if _CONFIRMED in request.POST:
            return _BulkRun(
                self, request, action, Selection(self, request, _token(request))
            ).confirm()
        if action.__name__ not in self.get_actions(request):
            return _back_to_list(self, request, _not_permitted(action))
        return super().changelist_view(request, extra_context)


def _action_named(admin: _Admin, name: str | None) -> BulkAction | None:
    ours = (action for action in admin.actions or () if isinstance(action, BulkAction))
    return next((action for action in ours if action.__name__ == name), None)


def _token(request: HttpRequest) -> UUID:
    try:
        return UUID(request.POST[_CONFIRMED])
    except ValueError:
        raise BadRequest("This is not a confirmation that the admin made.") from None


def _not_permitted(action: BulkAction) -> str:
    return _("Nothing was done: you no longer have permission for “%s”.") % str(action.button)


def _list_url(admin: _Admin, request: HttpRequest) -> str:
    """The list's filters go along from page to page, in the address."""
    filters = [pair for pair in request.GET.lists() if pair[0] not in (PAGE_VAR, _CAUSE, _FROM_ROW)]
    listing = pages.admin_url(admin.admin_site, admin.model, "changelist")
    return f"{listing}?{urlencode(filters, doseq=True)}" if filters else listing


def _back_to_list(admin: _Admin, request: HttpRequest, problem: str) -> HttpResponse:
    admin.message_user(request, problem, messages.ERROR)
    return HttpResponseRedirect(_list_url(admin, request))


def _result_view(admin: _Admin, request: HttpRequest, token: UUID) -> HttpResponse:
    if not admin.has_view_or_change_permission(request):
        raise PermissionDenied
    selection = Selection(admin, request, token)
    action = _action_named(admin, selection.action)
    if action and selection.is_confirmed:
        return _BulkRun(admin, request, action, selection).result()
    text = _("There is no such result. Each is kept for a week, for the person who confirmed it.")
    admin.message_user(request, text, messages.WARNING)
    return HttpResponseRedirect(_list_url(admin, request))


class _BulkRun:
    """One action on one selection, from its confirmation to its result."""

    def __init__(
        self,
        admin: _Admin,
        request: HttpRequest,
        action: BulkAction,
        selection: Selection,
    ) -> None:
        self.admin, self.request, self.action, self.selection = admin, request, action, selection

    def ask(self, form: Form) -> HttpResponse:
        keys, posted = self.selection.keys[WAITING], self.request.POST
        hidden = {"action": self.action.__name__, _CONFIRMED: self.selection.token}
        if _FROM_ROW in posted:
            hidden[_FROM_ROW] = posted[_FROM_ROW]
        return self._page(
            "confirm",
            form=form,
            hidden=hidden,
            count=self._rows(len(keys)),
            sample=self._described(keys[:_SAMPLE]),
            unlisted=formatting.number(len(keys) - _SAMPLE) if len(keys) > _SAMPLE else "",
            back=self._back_url(_FROM_ROW in posted),
        )

    def confirm(self) -> HttpResponse:
        admin, request, action, selection = self.admin, self.request, self.action, self.selection
        if selection.action != action.__name__:
            text = _("Nothing was done: the confirmation has expired. Select again.")
            return _back_to_list(admin, request, text)
        if selection.is_confirmed:
            return self._to_result()
        if action.__name__ not in admin.get_actions(request):
            return _back_to_list(admin, request, _not_permitted(action))
        if not (form := action.form(request.POST)).is_valid():
            return self.ask(form)
        try:
            listed = for_writing(admin.get_changelist_instance(request).queryset)
        except IncorrectLookupParameters:
            text = _("Nothing was done: the list no longer has that filter. Select again.")
            return _back_to_list(admin, request, text)
        if selection.confirm(click_key(request)):
            selection.work_through(partial(self._apply, form, listed))
        return self._to_result()

    def _apply(
        self, form: Form, listed: QuerySet[Any], marks: dict[str, str]
    ) -> dict[str, Outcome]:
        chosen = listed.filter(pk__in=list(marks))
        found = self.action.apply(self.admin, self.request, form, chosen, marks)
        outcomes = {str(key): outcome for key, outcome in found}
        if left_out := [key for key in marks if key not in outcomes]:
            gone = Outcome("refused", _("It has been deleted, or you can no longer view it."))
            moved = Outcome("refused", _("It has changed, and no longer matches the list."))
            rows = self.admin.get_queryset(self.request).using(listed.db).filter(pk__in=left_out)
            present = set(map(str, rows.values_list("pk", flat=True)))
            outcomes |= {key: moved if key in present else gone for key in left_out}
        return outcomes

    def _to_result(self) -> HttpResponse:
        """Both requests of a double click lead to the same page, which reports once."""
        admin, request = self.admin, self.request
        if not self.selection.was_confirmed_by(click_key(request)):
            text = _("You had confirmed this already, so nothing more was done.")
            admin.message_user(request, text, messages.WARNING)
        query = request.GET.copy()
        if _FROM_ROW in request.POST:
            query[_FROM_ROW] = "1"
        url = pages.admin_url(admin.admin_site, admin.model, "bulk_result", self.selection.token)
        return HttpResponseRedirect(f"{url}?{query.urlencode()}")

    def result(self) -> HttpResponse:
        admin, request, selection = self.admin, self.request, self.selection
        back = self._back_url(_FROM_ROW in request.GET)
        if selection.is_under_way:
            done = selection.count() - selection.count("waiting")
            response = self._page("progress", done=done, total=selection.count(), back=back)
            response["Refresh"] = "1"
            return response
        summary = self.action.summary(admin, selection)
        if not (causes := self._causes()):
            admin.message_user(request, summary, messages.SUCCESS)
            return HttpResponseRedirect(back)
        for how in causes[:_CAUSES_SAID]:
            text = _("%(count)s refused: %(why)s")
            if how.kind != "refused":
                text = _("%(count)s failed: %(why)s")
            count = formatting.number(len(selection.keys[how]))
            summary += " " + text % {"count": count, "why": _cause(how)}
        if causes[_CAUSES_SAID:]:
            summary += " " + _("The other causes are below.")
        level = messages.ERROR if selection.count("failed", "waiting") else messages.WARNING
        admin.message_user(request, summary, level)
        return self._page("result", back=back, **self._missed(causes))

    def _causes(self) -> list[Outcome]:
        """Failures come first, and then the commonest."""
        keys = self.selection.keys
        causes = (how for how in keys if how not in (APPLIED, DEFERRED))
        return sorted(causes, key=lambda how: (how.kind == "refused", -len(keys[how])))

    def _missed(self, causes: list[Outcome]) -> dict[str, Any]:
        """The causes, and a page of the rows of one of them or of all."""
        keys, query = self.selection.keys, self.request.GET
        chosen = dict(enumerate(causes, 1)).get(whole_number(query.get(_CAUSE, "")) or 0)
        rows = [(key, how) for how in ([chosen] if chosen else causes) for key in keys[how]]
        page = Paginator(rows, _PER_PAGE).get_page(query.get(PAGE_VAR))
        described = self._described([key for key, _how in page])
        return {
            "causes": [
                {"text": _cause(how), "count": self._rows(len(keys[how])), "chosen": how == chosen}
                for how in causes[:_CAUSES_LISTED]
            ],
            "is_one_cause": bool(chosen),
            "more_causes": len(causes[_CAUSES_LISTED:]),
            "page": page,
            "rows": [
                row | {"cause": _cause(how)}
                for row, (_key, how) in zip(described, page, strict=True)
            ],
        }

    def _described(self, keys: list[str]) -> list[dict[str, str]]:
        found = dict(self._viewable(keys))
        name = capfirst(self.admin.opts.verbose_name)
        return [found.get(key) or {"name": f"{name} {key}"} for key in keys]

    def _viewable(self, keys: list[str]) -> Iterator[tuple[str, dict[str, str]]]:
        admin, request = self.admin, self.request
        for row in for_writing(admin.get_queryset(request)).filter(pk__in=keys):
            if admin.has_view_or_change_permission(request, row):
                name, badge = self.action.describe(row)
                url = pages.admin_url(admin.admin_site, admin.model, "change", row.pk)
                yield str(row.pk), {"name": name, "badge": badge, "url": url}

    def _back_url(self, is_from_row: bool) -> str:
        if not is_from_row:
            return _list_url(self.admin, self.request)
        key = next(iter(self.selection.keys.values()))[0]
        return pages.admin_url(self.admin.admin_site, self.admin.model, "change", key)

    def _rows(self, count: int) -> str:
        return f"{formatting.number(count)} {model_ngettext(self.admin.opts, count)}"

    def _page(self, template: str, **context: Any) -> HttpResponse:
        context.update(title=self.action.title, button=self.action.button, note=self.action.note)
        return pages.page(self.admin, self.request, template, **context)


def _cause(outcome: Outcome) -> str:
    if outcome == WAITING:
        return _("The work stopped before its result was known. See its state.")
    return outcome.cause
