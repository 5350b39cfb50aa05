"""How an attempt ended. Values and errors stay out of reprs, which end up in logs."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from django_statekit.retry import GaveUp


@dataclass(frozen=True)
class Succeeded:
    value: Any = field(repr=False)


@dataclass(frozen=True)
class Retrying:
    """`uncertain` means that the effect may have happened in spite of the error."""

    error: Exception = field(repr=False)
    delay: timedelta
    uncertain: bool = False


@dataclass(frozen=True)
class Failed:
    """`error` is the last failure. `gave_up` says what ran out; it is None if that is permanent."""

    error: Exception = field(repr=False)
    uncertain: bool = False
    gave_up: GaveUp | None = None


@dataclass(frozen=True)
class Postponed:
    """A circuit is open: nothing was called, and no attempt is spent."""

    delay: timedelta
    uncertain: bool = False  # only if a middleware went on to a circuit after a call had raised


Outcome = Succeeded | Retrying | Failed | Postponed
