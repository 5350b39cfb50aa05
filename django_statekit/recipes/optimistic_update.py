"""Shows a new value at once, and takes it back unless the server agrees in time."""

from copy import deepcopy
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from django_statekit.charts.definition import State, To
from django_statekit.charts.step import Step
from django_statekit.machine import Machine

from ._options import duration
from ._requests import is_current, next_request


@dataclass
class UpdateContext:
    value: Any = None
    previous: Any = None
    request_id: int = 0
    result: Any = None
    error: Any = None


def optimistic_update(
    *, timeout: timedelta | float = 10, initial: Any = None, name: str = "optimistic_update"
) -> Machine:
    """`initial` is the value before the first update."""

    @dataclass
    class Context(UpdateContext):
        value: Any = field(default_factory=lambda: deepcopy(initial))

    limit = duration("optimistic_update", "timeout", timeout)
    return Machine(
        name,
        initial="idle",
        context=Context,
        states={
            "idle": State(on={"update": To("pending", do=apply)}),
            "pending": State(
                entry=next_request,
                on={
                    "server_success": To("idle", guard=is_current, do=confirm),
                    "server_failure": To("idle", guard=is_current, do=roll_back),
                },
                after={limit: To("idle", do=time_out)},
            ),
        },
    )


def apply(step: Step) -> None:
    context = step.context
    context.previous, context.value = context.value, step.payload
    context.result = context.error = None


def confirm(step: Step) -> None:
    step.context.previous, step.context.result = None, step.payload


def roll_back(step: Step) -> None:
    context = step.context
    context.value, context.previous, context.error = context.previous, None, step.payload


def time_out(step: Step) -> None:
    roll_back(step)
    step.context.error = "timeout"
