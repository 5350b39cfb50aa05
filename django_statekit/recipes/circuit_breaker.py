"""Stops requests to something that keeps failing, and lets them back in on probation."""

from dataclasses import dataclass
from datetime import timedelta

from django_statekit.charts.definition import State, To
from django_statekit.charts.step import Step
from django_statekit.machine import Machine

from ._options import count, duration


@dataclass
class CircuitContext:
    failures: int = 0
    successes: int = 0


def circuit_breaker(
    *,
    failures: int = 5,
    successes: int = 3,
    recovery: timedelta | float = 30,
    name: str = "circuit_breaker",
) -> Machine:
    """Send `request` before a call, which is refused while open, then `success` or `failure`."""
    count("circuit_breaker", "failures", failures)
    count("circuit_breaker", "successes", successes)

    # A guard runs before the action that counts this event.
    def is_last_failure(step: Step) -> bool:
        return bool(step.context.failures + 1 >= failures)

    def is_last_success(step: Step) -> bool:
        return bool(step.context.successes + 1 >= successes)

    return Machine(
        name,
        initial="closed",
        context=CircuitContext,
        states={
            "closed": State(
                on={
                    "request": To(),
                    "success": To(do=reset),
                    "failure": [To("open", is_last_failure, count_failure), To(do=count_failure)],
                }
            ),
            "open": State(
                # Calls that were in flight when it opened still report back.
                on={"success": To(), "failure": To()},
                after={
                    duration("circuit_breaker", "recovery", recovery): To("half_open", do=reset)
                },
            ),
            "half_open": State(
                on={
                    "request": To(),
                    "success": [To("closed", is_last_success, reset), To(do=count_success)],
                    "failure": To("open", do=count_failure),
                }
            ),
        },
    )


def count_failure(step: Step) -> None:
    step.context.failures += 1


def count_success(step: Step) -> None:
    step.context.successes += 1


def reset(step: Step) -> None:
    step.context = CircuitContext()
