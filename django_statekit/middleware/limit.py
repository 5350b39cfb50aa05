"""Middleware that bounds how many calls run at once, and how often they start."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta

from .call import Call
from .enqueue import EnqueueMiddleware, Placement

NAME_LENGTH = 100


@dataclass(frozen=True)
class Limit(EnqueueMiddleware):
    """Holds across all workers, for each key. Calls that wait for it spend no attempt.

    `rate=(100, 1)` lets 100 attempts start in any one second.
    """

    name: str
    _: KW_ONLY
    concurrency: int | None = None
    rate: tuple[int, timedelta | float] | None = None
    key: Callable[[Call], object] | None = None

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= NAME_LENGTH):
            raise ValueError(f"Limit({name!r}) needs a name of 1 to {NAME_LENGTH} characters.")
        if self.concurrency is not None and not _is_count(self.concurrency):
            raise ValueError(
                f'Limit "{name}" has concurrency={self.concurrency!r}. Give a whole number from '
                "1 up. To stop its calls, run `manage.py statekit pause`."
            )
        if self.rate is not None and not _is_rate(self.rate):
            raise ValueError(
                f'Limit "{name}" has rate={self.rate!r}. Give a number of calls and a period of '
                "up to a year, such as (100, 1) for 100 a second."
            )
        if self.key is not None and not callable(self.key):
            raise TypeError(f'Limit "{name}" needs a function of the call as its key.')

    @property
    def window(self) -> tuple[int, float] | None:
        """The rate, with its period in seconds."""
        return None if self.rate is None else (self.rate[0], _seconds(self.rate[1]))

    def on_enqueue(self, call: Call, job: Placement) -> None:
        job.limits[self.name] = "" if self.key is None else str(self.key(call))


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31


def _seconds(period: timedelta | float) -> float:
    return period.total_seconds() if isinstance(period, timedelta) else period


def _is_rate(rate: object) -> bool:
    match rate:
        case (calls, timedelta() | int() | float() as period):
            return _is_count(calls) and 0 < _seconds(period) <= 366 * 86400
    return False
