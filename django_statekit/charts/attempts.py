"""An invocation's attempt as both drivers see it: its result or failure in stored form."""

from collections.abc import Callable, Sequence
from typing import Any

from django_statekit.middleware import Call, Failed, Middleware, Outcome, Succeeded, run_attempt

from . import limits
from .errors import Unstorable
from .values import encode, scrub

_MESSAGE_LENGTH = 2000


def attempt(fn: Callable[[Call], Any], call: Call, middleware: Sequence[Middleware]) -> Outcome:
    """Run one attempt whose result will become an event's payload."""
    outcome = run_attempt(fn, call, middleware)
    if not isinstance(outcome, Succeeded):
        return outcome
    try:
        return Succeeded(encode(outcome.value, "The result", limits.PAYLOAD_SIZE))
    except Unstorable as error:
        # The work was done, so it is not repeated, and its compensation is owed.
        return Failed(error, uncertain=True)


def failure_payload(error: BaseException, uncertain: bool) -> dict[str, Any]:
    """What `on_error` receives. `uncertain` says that an attempt may have taken effect."""
    payload = {"type": type(error).__name__, "message": scrub(str(error)[:_MESSAGE_LENGTH])}
    return {**payload, "uncertain": True} if uncertain else payload
