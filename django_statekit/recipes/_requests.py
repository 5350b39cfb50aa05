"""Shared by recipes that make a request, whose reply is an event or an invocation's result."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

from django_statekit.charts.definition import Invoke, Transitions
from django_statekit.charts.names import function_name
from django_statekit.charts.step import Refuse, Step
from django_statekit.lifecycle.hooks import Adapted
from django_statekit.middleware import Call, Proceed
from django_statekit.retry import Retry

from ._options import duration, function

ONCE = Retry(attempts=1)


def is_current(step: Step) -> bool | Refuse:
    return replies_to_latest(step, step.payload)


def replies_to_latest(step: Step, payload: Any) -> bool | Refuse:
    """A reply that has a `reply_to` must name the latest request."""
    if isinstance(payload, Mapping):
        answered = payload.get("reply_to")
    else:
        answered = getattr(payload, "reply_to", None)
    if answered is None or answered == step.context.request_id:
        return True
    return Refuse("The reply is to another request than the latest.")


def next_request(step: Step) -> None:
    step.context.request_id += 1


def invocation(
    recipe: str,
    fn: Callable[[Call], Any],
    timeout: timedelta | float,
    on_done: Transitions,
    on_error: Transitions,
    **options: Any,
) -> Invoke:
    """Calls `fn` with the payload that the context kept, whichever event led to this call."""

    def with_params(call: Call, proceed: Proceed) -> Any:
        return proceed(replace(call, payload=call.context.params))

    label = function_name(function(recipe, "invoke", fn))
    return Invoke(
        Adapted(fn, with_params),
        timeout=duration(recipe, "timeout", timeout),
        on_done=on_done,
        on_error=on_error,
        name=label or "call",
        **{"retry": ONCE, **options},
    )


def keep_params(step: Step) -> None:
    step.context.params = step.payload


def keep_result(step: Step) -> None:
    step.context.result = step.payload


def keep_error(step: Step) -> None:
    step.context.error = step.payload
