"""The one place where a bare number means seconds."""

from datetime import timedelta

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
