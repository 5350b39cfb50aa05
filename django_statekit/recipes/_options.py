"""Checks of the options that recipes share."""

from datetime import timedelta
from typing import Any, TypeVar

from django_statekit.charts.errors import ChartError
from django_statekit.retry.backoff import LONGEST_DELAY, as_timedelta

T = TypeVar("T")


class BadOption(ChartError, ValueError):
    def __init__(self, recipe: str, option: str, value: Any, advice: str) -> None:
        super().__init__(f"{recipe}({option}={value!r}) cannot be used. {advice}")


def count(recipe: str, option: str, value: int) -> int:
    if type(value) is not int or value < 1:
        raise BadOption(recipe, option, value, "Give a whole number from 1 up.")
    return value


def duration(recipe: str, option: str, value: timedelta | float) -> timedelta:
    try:
        if timedelta(0) < (length := as_timedelta(value)) <= LONGEST_DELAY:
            return length
    except (TypeError, ValueError):
        pass
    advice = "Give a timedelta or a number of seconds, above zero and at most 365 days."
    raise BadOption(recipe, option, value, advice)


def function(recipe: str, option: str, value: T) -> T:
    if isinstance(value, type) or not callable(value):
        raise BadOption(recipe, option, value, "Give a function of one argument.")
    return value
