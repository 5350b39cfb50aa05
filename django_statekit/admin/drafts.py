"""What was typed in the forms of buttons that were not pressed."""

from django.db.models import Model
from django.http import HttpRequest, QueryDict

from django_statekit.facade import machines_of
from django_statekit.forms import EventForm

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
    """For the page that a redirect leads to. Secrets stay out of the session."""
    kept = QueryDict(mutable=True)
    for form in (button.form() for button in buttons):
        secret = form.secret_fields if isinstance(form, EventForm) else ()
        for field in form:
            if field.name not in secret:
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
