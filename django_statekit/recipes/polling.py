"""Asking for a status less and less often, until it is the one that is wanted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django_statekit.charts.definition import DEFAULT_TIMEOUT, Final, State, To
from django_statekit.charts.step import Step
from django_statekit.machine import Machine
from django_statekit.middleware import Call
from django_statekit.retry import Exponential

from ._options import BadOption, count, duration, function
from ._requests import invocation, is_current, keep_error, keep_params, next_request


@dataclass
class PollingContext:
    params: Any = None
    request_id: int = 0
    status: Any = None
    error: Any = None

    @property
    def polls(self) -> int:
        return self.request_id


def looks_complete(status: Any) -> bool:
    words = ("complete", "completed", "done")
    if isinstance(status, Mapping):
        flagged = any(status.get(word) is True for word in words)
        return flagged or looks_complete(status.get("status", status.get("state")))
    return status is True or (isinstance(status, str) and status.lower() in words)


def polling(
    invoke: Callable[[Call], Any] | None = None,
    *,
    interval: timedelta | float = 1,
    cap: timedelta | float = 30,
    max_polls: int = 100,
    until: Callable[[Any], object] = looks_complete,
    timeout: timedelta | float = DEFAULT_TIMEOUT,
    name: str = "polling",
) -> Machine:
    """`until` judges each status. With `invoke`, the machine asks for them itself."""
    first, longest = duration("polling", "interval", interval), duration("polling", "cap", cap)
    if longest < first:
        raise BadOption("polling", "cap", cap, f"Give a cap of at least the interval, {interval}.")
    count("polling", "max_polls", max_polls)
    function("polling", "until", until)
    doubling = Exponential(first, cap=longest)
    guard = None if invoke else is_current

    def wait(step: Step) -> timedelta:
        return doubling(step.context.polls)

    def is_complete(step: Step) -> object:
        return (guard is None or guard(step)) and until(step.payload)

    def has_polls_left(step: Step) -> object:
        return (guard is None or guard(step)) and step.context.polls < max_polls

    def poll_again(keep: Callable[[Step], None]) -> list[To]:
        return [To("waiting", guard=has_polls_left, do=keep), To("timeout", guard=guard, do=keep)]

    on_status = [To("complete", guard=is_complete, do=keep_status), *poll_again(keep_status)]
    if invoke is None:
        asking = State(entry=next_request, on={"status": on_status})
    else:
        call = invocation("polling", invoke, timeout, on_status, poll_again(keep_error))
        asking = State(entry=next_request, invoke=call)
    return Machine(
        name,
        initial="idle",
        context=PollingContext,
        states={
            "idle": State(on={"start": To("polling", do=keep_params)}),
            "polling": asking,
            "waiting": State(after={wait: "polling"}),
            "complete": Final(),
            "timeout": Final(),
        },
    )


def keep_status(step: Step) -> None:
    step.context.status, step.context.error = step.payload, None
