"""Attempts with growing waits between them, each visible as a state."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from uuid import uuid4

from django_statekit.charts.definition import DEFAULT_RETRY, DEFAULT_TIMEOUT, Final, State, To
from django_statekit.charts.step import Step
from django_statekit.machine import Machine
from django_statekit.middleware import Call, Proceed
from django_statekit.retry import Backoff, Constant, Permanent, as_timedelta
from django_statekit.retry.backoff import LONGEST_DELAY

from ._options import count, duration, function
from ._requests import (
    invocation,
    is_current,
    keep_error,
    keep_params,
    keep_result,
    next_request,
)


@dataclass
class RetryContext:
    id: str = ""
    params: Any = None
    request_id: int = 0
    result: Any = None
    error: Any = None

    @property
    def attempts(self) -> int:
        return self.request_id


def retry(
    invoke: Callable[[Call], Any] | None = None,
    *,
    attempts: int = 3,
    backoff: Backoff | timedelta | float = DEFAULT_RETRY.backoff,
    timeout: timedelta | float = DEFAULT_TIMEOUT,
    name: str = "retry",
) -> Machine:
    """`attempts` counts the first too. With `invoke`, the machine makes the attempts itself."""
    count("retry", "attempts", attempts)
    if not callable(backoff):
        backoff = Constant(duration("retry", "backoff", backoff))
    wait_after = function("retry", "backoff", backoff)

    def wait(step: Step) -> timedelta:
        return min(as_timedelta(wait_after(step.context.attempts)), LONGEST_DELAY)

    def may_retry(step: Step) -> object:
        if invoke:
            return step.context.attempts < attempts and step.payload["type"] != "Permanent"
        return step.context.attempts < attempts and is_current(step)

    guard = None if invoke else is_current
    succeed = To("success", guard=guard, do=keep_result)
    fail = [To("waiting", guard=may_retry, do=keep_error), To("failed", guard=guard, do=keep_error)]
    if invoke is None:
        attempting = State(entry=next_request, on={"success": succeed, "failure": fail})
    else:
        call = invocation(
            "retry", invoke, timeout, succeed, fail, middleware=[_share_key_and_count]
        )
        attempting = State(entry=next_request, invoke=call)
    return Machine(
        name,
        initial="idle",
        context=RetryContext,
        states={
            "idle": State(on={"start": To("attempting", do=[begin, keep_params])}),
            "attempting": attempting,
            "waiting": State(after={wait: "attempting"}),
            "success": Final(),
            "failed": Final(),
        },
    )


def begin(step: Step) -> None:
    step.context = RetryContext(uuid4().hex)


def _share_key_and_count(call: Call, proceed: Proceed) -> Any:
    """Each attempt is an invocation of its own, but they share a key and a count."""
    context = call.context
    try:
        return proceed(replace(call, key=context.id or call.key, attempt=context.attempts))
    except Permanent as error:
        # The chart sees only the name of an error's class, which a subclass would change.
        raise Permanent(str(error)) from error
