"""Durations, and how long to wait after a failed attempt."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta

Backoff = Callable[[int], timedelta | float]
"""Takes the number of the attempt that just failed, from 1."""

# Keeps `now + delay` a date that Python, the databases and sleep() can all hold.
LONGEST_DELAY = timedelta(days=365)


def as_timedelta(value: timedelta | float) -> timedelta:
    """Read a timedelta or a number of seconds, which must be finite and not negative."""
    if isinstance(value, bool) or not isinstance(value, timedelta | int | float):
        raise TypeError(f"{value!r} is not a duration. Give a timedelta or a number of seconds.")
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not 0 <= seconds < timedelta.max.total_seconds():
        raise ValueError(
            f"{value!r} is not a usable duration. Give a finite time of zero seconds or more."
        )
    return value if isinstance(value, timedelta) else timedelta(seconds=value)


@dataclass(frozen=True)
class _Curve(ABC):
    delay: timedelta | float
    _: KW_ONLY
    cap: timedelta | float = LONGEST_DELAY
    jitter: float = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "delay", as_timedelta(self.delay))
        object.__setattr__(self, "cap", as_timedelta(self.cap))
        if not 0 <= self.jitter <= 1:
            raise ValueError(
                f"jitter={self.jitter!r} is out of range. "
                "Give the share of each wait that may be cut at random, from 0 to 1."
            )

    def __call__(self, attempt: int) -> timedelta:
        first, cap = as_timedelta(self.delay), as_timedelta(self.cap)
        try:
            wait = min(first * self._growth(attempt), cap)
        except OverflowError:
            wait = cap if first else first
        # Jitter only shortens, so the cap holds and capped waits still spread out.
        return wait * (1 - self.jitter * random.random())

    @abstractmethod
    def _growth(self, attempt: int) -> float: ...


@dataclass(frozen=True)
class Constant(_Curve):
    """`Constant(2)` waits 2, 2, 2 seconds."""

    def _growth(self, attempt: int) -> float:
        return 1


@dataclass(frozen=True)
class Linear(_Curve):
    """`Linear(2)` waits 2, 4, 6 seconds."""

    def _growth(self, attempt: int) -> float:
        return attempt


@dataclass(frozen=True)
class Exponential(_Curve):
    """`Exponential(1)` waits 1, 2, 4 seconds."""

    delay: timedelta | float = 1
    _: KW_ONLY
    factor: float = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.factor < float("inf"):
            raise ValueError(f"factor={self.factor!r} cannot grow a wait. Give a number from 1 up.")

    def _growth(self, attempt: int) -> float:
        return pow(float(self.factor), attempt - 1)
