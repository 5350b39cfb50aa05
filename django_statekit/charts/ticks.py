"""The arithmetic of `Every`: which tick comes next, and when."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from dateutil.relativedelta import relativedelta

from django_statekit.retry import as_timedelta

from .names import duration_name

NEVER = datetime.max.replace(tzinfo=UTC)

_UNITS = {
    "years": "y",
    "months": "mo",
    "days": "d",
    "hours": "h",
    "minutes": "m",
    "seconds": "s",
    "microseconds": "us",
}
_FIXED_PARTS = ("year", "month", "day", "weekday", "hour", "minute", "second", "microsecond")


def as_period(value: Any) -> timedelta | relativedelta:
    if not isinstance(value, relativedelta):
        if period := as_timedelta(value):
            return period
        raise ValueError("The period must be more than zero.")
    amounts = [getattr(value, unit) for unit in _UNITS]
    if min(amounts) < 0 or not any(amounts) or value.year:
        raise ValueError(
            f"{value!r} does not move time forward. Use a plural unit, such as months=1."
        )
    return value.normalized()


def as_zone(value: Any) -> tzinfo | None:
    """None stands for the process's zone, which Django sets to TIME_ZONE."""
    if value is None or isinstance(value, tzinfo):
        return value
    if not isinstance(value, str):
        raise ValueError(f"A {type(value).__name__} is no time zone. Use a name or a ZoneInfo.")
    try:
        return ZoneInfo(value) if value else None
    except (KeyError, OSError, ValueError):
        raise ValueError(
            f'There is no time zone {value!r:.60}. Use a name such as "Europe/Paris".'
        ) from None


def period_name(period: timedelta | relativedelta) -> str:
    """Such as "2d", or "1mo at day 31"."""
    if isinstance(period, timedelta):
        return duration_name(period)
    name = "".join(f"{n}{mark}" for unit, mark in _UNITS.items() if (n := getattr(period, unit)))
    fixed = [f"{part} {n}" for part in _FIXED_PARTS if (n := getattr(period, part)) is not None]
    return f"{name} at {' '.join(fixed)}" if fixed else name


def series_name(since: date, period: timedelta | relativedelta) -> str:
    """Tick numbers mean the same for as long as this does."""
    if isinstance(since, datetime):
        since = since.astimezone(UTC)
    return f"{since.isoformat()} {period_name(period)}"


@dataclass(frozen=True)
class Schedule:
    since: date
    period: timedelta | relativedelta
    zone: tzinfo | None

    @property
    def start(self) -> datetime:
        since = self.since
        if not isinstance(since, datetime):
            since = datetime.combine(since, time.min, self.zone)
        return since.astimezone(UTC)

    def tick(self, number: int) -> datetime:
        """Always counted from `since`, so that a short month or a late worker shifts nothing."""
        try:
            if isinstance(self.period, timedelta):
                return self.start + number * self.period
            wall_clock = self.start.astimezone(self.zone).replace(tzinfo=self.zone)
            return (wall_clock + self.period * number).astimezone(UTC)
        except (OverflowError, ValueError):
            return NEVER  # past the year 9999

    def continues(self, series: str) -> bool:
        """Whether these are the ticks of that series, moved by less than a period."""
        since, _, period = series.partition(" ")
        old = replace(self, since=(datetime if "T" in since else date).fromisoformat(since))
        is_near = self.start < old.tick(1) and old.start < self.tick(1)
        return is_near and period == period_name(self.period)

    def first_after(self, moment: datetime) -> int:
        beyond = 1
        while self.tick(beyond) <= moment:
            beyond *= 2
        return bisect_right(range(beyond), moment, lo=1, key=self.tick)
