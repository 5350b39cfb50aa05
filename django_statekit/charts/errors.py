"""What goes wrong with a chart or an event."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, Literal
from unicodedata import normalize

Code = Literal[
    "unknown_event",
    "wrong_state",
    "guard_failed",
    "not_permitted",
    "invalid_payload",
    "version_conflict",
    "key_reused",
    "too_many_deferred",
]


class ChartError(Exception):
    """The chart cannot run as written."""


class NeverSettles(ChartError):
    """One event kept causing more steps until it reached the limit."""


class Unstorable(ValueError):
    """A payload, context or result cannot be stored and read back as it is."""


class EventRefused(Exception):
    """The event did nothing. `code` is for programs and the message is for people.

    `reason` is the text of a guard's `Refuse`, and `errors` maps payload fields to messages.
    """

    def __init__(
        self,
        message: str,
        code: Code,
        reason: str = "",
        errors: dict[str, list[str]] | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason
        self.errors = errors or {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.code, self.reason, self.errors)


class Stranded(EventRefused):
    """The stored state or context does not fit today's chart."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with its leading space, or nothing."""
    close = get_close_matches(name, list(known), n=1)
    if close and close[0] != name and normalize("NFKC", close[0]) == normalize("NFKC", name):
        return f" {name!a} and {close[0]!a} look alike, but their Unicode characters differ."
    return f' Did you mean "{close[0]}"?' if close else ""
