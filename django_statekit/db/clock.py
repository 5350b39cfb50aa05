"""Deadlines and leases go by the database's clock, the only one that all workers share."""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.db import connections
from django.utils import timezone

# SQLite is absent: it runs in this process, on this process's clock.
NOW_SQL = {"postgresql": "CLOCK_TIMESTAMP() AT TIME ZONE 'UTC'", "mysql": "UTC_TIMESTAMP(6)"}

virtual: Callable[[], datetime] | None = None
# Moves virtual time on by a duration, or until a condition holds.
advance_virtual: Callable[[timedelta, Callable[[], bool]], None] | None = None
_offsets: dict[str, timedelta] = {}


def read(db: str) -> datetime:
    """Ask the database."""
    sql = NOW_SQL.get(connections[db].vendor)
    if virtual or not sql:
        return estimate(db)
    with connections[db].cursor() as cursor:
        cursor.execute(f"SELECT {sql}")
        return observe(db, cursor.fetchone()[0])


def observe(db: str, reading: datetime) -> datetime:
    """Take a reading that came with another query."""
    if virtual:
        return virtual()
    now = reading.replace(tzinfo=UTC)
    _offsets[db] = now - datetime.now(UTC)
    return now


def running_from(reading: datetime) -> Callable[[], datetime]:
    """The database's time without asking it again. It lags a little, and is never ahead."""
    start = time.monotonic()
    return virtual or (lambda: reading + timedelta(seconds=time.monotonic() - start))


def estimate(db: str) -> datetime:
    """The database's time, going by its last reading. Never used to decide that a job is due."""
    return virtual() if virtual else datetime.now(UTC) + _offsets.get(db, timedelta(0))


def history_time(moment: datetime) -> datetime:
    if settings.USE_TZ:
        return moment
    return timezone.make_naive(moment, timezone.get_default_timezone())
