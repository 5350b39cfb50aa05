"""Where `django_statekit.testing` replaces functions and hears of errors. Unused in production."""

from collections.abc import Callable
from typing import Any, Protocol

from django_statekit.charts.names import function_name
from django_statekit.middleware import Call, Middleware, Outcome


class Hooks(Protocol):
    def run(self, function: Any, call: Call) -> Outcome:
        """Make the `JobFunction`'s attempt."""

    def step_raised(self, where: str, error: Exception) -> None: ...


active: Hooks | None = None


def step_raised(where: str, error: Exception) -> None:
    """Call for an error that is kept on a job, which no caller will see."""
    if active:
        active.step_raised(where, error)


class Adapted:
    """A recipe's wrapper around the project's function, which a test can still replace."""

    def __init__(self, fn: Callable[[Call], Any], wrapper: Middleware) -> None:
        self.fn = fn
        self.wrapper = wrapper
        self.__name__ = function_name(fn)

    def __call__(self, call: Call) -> Any:
        return self.wrapper(call, self.fn)
