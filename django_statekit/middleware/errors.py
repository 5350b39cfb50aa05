"""Errors that middleware raises."""

from datetime import timedelta

from django_statekit.retry import Permanent


class Crashed(Exception):
    """`Recover` caught an error that the function was not expected to raise: its `__cause__`."""


class CircuitOpen(Exception):
    """Raised in place of calling `proceed`, to put the call off without spending an attempt."""

    def __init__(self, delay: timedelta) -> None:
        super().__init__(delay)
        self.delay = delay


class StateLeft(Exception):
    """A worker cancelled an async function, since nothing waits for its result any more."""


class DuplicateJob(Permanent):
    """Another live job holds this invocation's `Unique` key."""


def original(error: Exception) -> Exception:
    """See through `Recover`, so that its place in a chain never changes what is retried."""
    cause = error.__cause__
    return cause if isinstance(error, Crashed) and isinstance(cause, Exception) else error
