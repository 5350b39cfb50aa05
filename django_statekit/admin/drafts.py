"""What was typed in the forms of buttons that were not pressed."""

from django import forms
from django.db.models import Model
from django.http import HttpRequest, QueryDict

from django_statekit.facade import machines_of

from .buttons import Button, buttons_of
from .page_record import inputs_showing

_KEPT = "statekit_drafts"


def drafted(data: QueryDict, model: type[Model]) -> list[Button]:
    buttons = (button for bound in machines_of(model) for button in buttons_of(bound))
    shown = (button for button in buttons if f"{button.name}-reason" in data)
    return [button for button in shown if _is_typed_in(button, data)]


def _is_typed_in(button: Button, data: QueryDict) -> bool:
    """A browser may reword a default, and an input may be unable to show one. Neither is typing."""
    untouched = button.form()
    for name in button.form(data).changed_data:
        field = untouched[name]
        if data.getlist(field.html_name) != inputs_showing(field.field.widget, field.value())[""]:
            return True
    return False


def keep(request: HttpRequest, buttons: list[Button]) -> None:
    """For the page that a redirect leads to. Passwords are never shown again, so never stored."""
    kept = QueryDict(mutable=True)
    for field in (field for button in buttons for field in button.form()):
        if not isinstance(field.field.widget, forms.PasswordInput):
            kept.setlist(field.html_name, request.POST.getlist(field.html_name))
    if buttons:
        request.session[_KEPT] = [request.path, kept.urlencode()]


def typed(request: HttpRequest) -> QueryDict:
    """What this request posted, or else what the last one kept for this page."""
    if request.POST:
        return request.POST
    session = getattr(request, "session", {})
    is_for_this_page = session.get(_KEPT, [""])[0] == request.path
    return QueryDict(session.pop(_KEPT)[1] if is_for_this_page else "")
