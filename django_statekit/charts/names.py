"""Names of states, events, timers and functions."""

from datetime import timedelta
from enum import Enum
from functools import partial
from typing import Any

from . import limits
from .values import UNSTORABLE_CHARACTER

_UNITS = {
    "d": timedelta(days=1),
    "h": timedelta(hours=1),
    "m": timedelta(minutes=1),
    "s": timedelta(seconds=1),
    "ms": timedelta(milliseconds=1),
    "us": timedelta(microseconds=1),
}


def plain(name: Any) -> Any:
    """The value of an enum member such as a `TextChoices` one; anything else as it is."""
    return name.value if isinstance(name, Enum) else name


def name_problem(name: Any, reserved: str = "") -> str | None:
    """The end of a sentence that says why `name` cannot be used, if it cannot."""
    if not isinstance(name, str) or not name:
        return f"is {name!r}. It must be text that is not empty."
    if len(name) > limits.NAME_LENGTH:
        return f"is longer than the limit of {limits.NAME_LENGTH} characters."
    if UNSTORABLE_CHARACTER.search(name):
        return f"is {name!r}, which a database cannot store."
    for character in reserved:
        if character in name:
            return f'is "{name}", but "{character}" separates states in a path. Rename it.'
    return None


def humanize(name: str) -> str:
    words = name.replace("_", " ")
    return words[:1].upper() + words[1:]


def function_name(function: Any) -> str:
    """Empty for a lambda."""
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return function_name(function.func)
    name: str = getattr(function, "__name__", type(function).__name__)
    return "" if name == "<lambda>" else name


def duration_name(duration: timedelta) -> str:
    """The duration in the largest unit that divides it, such as "30m"."""
    if not duration:
        return "0s"
    return next(f"{duration // size}{unit}" for unit, size in _UNITS.items() if not duration % size)
