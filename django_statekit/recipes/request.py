"""Loading one thing, with cancel, refresh and retry."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django_statekit.charts.definition import DEFAULT_TIMEOUT, State, To
from django_statekit.charts.step import Step
from django_statekit.machine import Machine
from django_statekit.middleware import Call
from django_statekit.retry import Retry

from ._requests import ONCE, invocation, is_current, keep_error, keep_params, next_request


@dataclass
class RequestContext:
    params: Any = None
    request_id: int = 0
    data: Any = None
    error: Any = None


def request(
    invoke: Callable[[Call], Any] | None = None,
    *,
    retry: Retry = ONCE,
    timeout: timedelta | float = DEFAULT_TIMEOUT,
    name: str = "request",
) -> Machine:
    """With `invoke`, the machine does the loading itself."""
    guard = None if invoke else is_current
    succeed = To("success", guard=guard, do=keep_data)
    fail = To("error", guard=guard, do=keep_error)
    if invoke is None:
        loading = State(
            entry=next_request, on={"success": succeed, "error": fail, "cancel": "idle"}
        )
    else:
        call = invocation("request", invoke, timeout, succeed, fail, retry=retry)
        loading = State(entry=next_request, invoke=call, on={"cancel": "idle"})
    fetch, reset = To("loading", do=keep_params), To("idle", do=forget)
    return Machine(
        name,
        initial="idle",
        context=RequestContext,
        states={
            "idle": State(on={"fetch": fetch, "reset": To(do=forget)}),
            "loading": loading,
            "success": State(on={"refresh": "loading", "fetch": fetch, "reset": reset}),
            "error": State(on={"retry": "loading", "fetch": fetch, "reset": reset}),
        },
    )


def keep_data(step: Step) -> None:
    step.context.data, step.context.error = step.payload, None


def forget(step: Step) -> None:
    # The count goes on, or an old reply could match a new request.
    step.context = RequestContext(request_id=step.context.request_id)
