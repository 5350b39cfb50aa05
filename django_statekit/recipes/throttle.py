"""Commits the first of a burst of inputs."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django_statekit.charts.definition import State, To
from django_statekit.charts.step import Step
from django_statekit.machine import Machine

from ._options import duration


@dataclass
class ThrottleContext:
    value: Any = None


def throttle(*, interval: timedelta | float = 0.1, name: str = "throttle") -> Machine:
    """Emits the output `commit` for an input, then ignores others for `interval`."""
    return Machine(
        name,
        initial="ready",
        context=ThrottleContext,
        states={
            "ready": State(on={"input": To("cooldown", do=commit)}),
            "cooldown": State(
                on={"input": To()}, after={duration("throttle", "interval", interval): "ready"}
            ),
        },
    )


def commit(step: Step) -> None:
    step.context.value = step.payload
    step.emit("commit", step.payload)
