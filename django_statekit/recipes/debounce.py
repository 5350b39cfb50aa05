"""Commits the last of a burst of inputs."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django_statekit.charts.definition import State, To
from django_statekit.charts.step import Step
from django_statekit.machine import Machine

from ._options import duration


@dataclass
class DebounceContext:
    pending: Any = None
    value: Any = None


def debounce(*, wait: timedelta | float = 0.3, name: str = "debounce") -> Machine:
    """Emits the output `commit` once `wait` has passed with no input."""
    return Machine(
        name,
        initial="idle",
        context=DebounceContext,
        states={
            "idle": State(on={"input": To("debouncing", do=hold)}),
            "debouncing": State(
                on={"input": To("debouncing", do=hold, reenter=True)},
                after={duration("debounce", "wait", wait): To("idle", do=commit)},
            ),
        },
    )


def hold(step: Step) -> None:
    step.context.pending = step.payload


def commit(step: Step) -> None:
    step.context = DebounceContext(value=step.context.pending)
    step.emit("commit", step.context.value)
