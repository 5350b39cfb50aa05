"""Errors that steer a retry policy, and errors that say why it gave up."""

from collections.abc import Callable
from datetime import timedelta

from .backoff import as_timedelta

Errors = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]
"""Picks out errors: a class, a tuple of classes, or a function of the error."""


class Permanent(Exception):
    """Raise this, or a subclass, when trying again cannot help."""


class RetryAfter(Exception):
    """Raise this to choose the next wait in place of the backoff. It spends an attempt."""

    def __init__(self, delay: timedelta | float) -> None:
        super().__init__(delay)
        self.delay = as_timedelta(delay)


class GaveUp(Exception):
    """A policy stopped retrying. `__cause__` is the last failure."""


class RetriesExhausted(GaveUp):
    """Every attempt failed."""


class Throttled(GaveUp):
    """The policy's throttle has no token for a retry."""


class DeadlineExceeded(GaveUp):
    """The next attempt would start after the policy's deadline."""


class Cancelled(GaveUp):
    """The policy's `cancel` event was set."""


def matches(errors: Errors, error: Exception) -> bool:
    return isinstance(error, errors) if isinstance(errors, type | tuple) else errors(error)


def check_errors(errors: object, option: str) -> None:
    """Refuse a bad `Errors` now; otherwise it would only show when something fails."""
    if callable(errors) and not isinstance(errors, type):
        return
    classes = errors if isinstance(errors, tuple) else (errors,)
    if not all(isinstance(each, type) and issubclass(each, Exception) for each in classes):
        raise TypeError(
            f"{option} cannot match errors with {errors!r}. "
            "Give an Exception class, a tuple of them, or a function of the error."
        )
