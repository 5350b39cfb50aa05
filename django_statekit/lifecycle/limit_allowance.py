"""The arithmetic of a `Limit`, for one of its keys. Times are in seconds since the epoch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

_GROUPS = 100  # Starts are counted in about this many groups, however high the rate.


@dataclass
class Allowance:
    concurrency: int | None
    rate: Sequence[float] | None  # calls and seconds
    leases: list[float]  # when the lease of each running attempt ends
    starts: list[list[float]]  # for each group of recent attempts: first start, last start, count

    def room(self, now: float) -> float:
        """How many more attempts may start now."""
        return max(min(self._free_slots(now), self._free_starts(now)), 0)

    def start(self, now: float, lease_end: float) -> None:
        self.leases.append(lease_end)
        if self.rate is None:
            return
        groups = self.starts = self.recent_starts(now)
        if groups and now < groups[-1][0] + self.rate[1] / _GROUPS:
            first, last, count = groups.pop()
            groups.append([first, max(last, now), count + 1])
        else:
            groups.append([now, now, 1])

    def recent_starts(self, now: float) -> list[list[float]]:
        """A group counts until its last start is a whole period old, so the rate always holds."""
        return [group for group in self.starts if self.rate and group[1] + self.rate[1] > now]

    def rate_allows_at(self, now: float) -> datetime | None:
        """None if the rate is not what is in the way."""
        if self.rate is None or self._free_starts(now) > 0:
            return None
        seconds = self.recent_starts(now)[0][1] + self.rate[1]
        moment = datetime.fromtimestamp(seconds, UTC)
        # A time that has been rounded down would come too soon.
        return moment + timedelta(microseconds=moment.timestamp() < seconds)

    def next_lease_end(self, now: float) -> float | None:
        return min((end for end in self.leases if end > now), default=None)

    def _free_slots(self, now: float) -> float:
        running = sum(end > now for end in self.leases)
        return math.inf if self.concurrency is None else self.concurrency - running

    def _free_starts(self, now: float) -> float:
        started = sum(count for _, _, count in self.recent_starts(now))
        return math.inf if self.rate is None else self.rate[0] - started
