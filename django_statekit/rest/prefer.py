"""`Prefer: wait=5` (RFC 7240): answer once the row's calls have ended."""

import re
from collections.abc import Callable

from django.db import Error
from rest_framework.request import Request

from django_statekit.facade import outside_transaction, wait_for_calls, write_database
from django_statekit.logs import log_error
from django_statekit.models import Handle
from django_statekit.retry import as_timedelta

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_PREFERENCE = re.compile(rf"(?:[^,\"]|{_QUOTED})+")
_WAIT = re.compile(r'\s*wait\s*=\s*("?)([0-9]{1,18})\1\s*(?:;|$)', re.IGNORECASE)


def seconds_to_wait(request: Request, longest: int) -> int:
    """0 for no preference. As the RFC asks, one that cannot be read is ignored."""
    for preference in _PREFERENCE.findall(request.headers.get("Prefer", "")):
        if found := _WAIT.match(preference):
            return min(int(found[2]), longest)
    return 0


def after_waiting(handle: Handle, seconds: int, update_response: Callable[[], None]) -> None:
    """Under ATOMIC_REQUESTS, the wait comes between the commit and the rendering."""

    def wait() -> None:
        try:
            wait_for_calls(handle.bound, handle.instance, as_timedelta(seconds))
            update_response()
        except Error as error:
            # The event is stored, and the response must go on saying so.
            log_error(f"Could not wait for {handle.bound.label} {handle.instance.pk}", error)

    outside_transaction(write_database(handle.instance), wait)
