"""`Limit`s for the executors of one process, or of one virtual clock."""

import threading
from collections.abc import Mapping
from datetime import datetime, timedelta

from django_statekit.lifecycle.limit_allowance import Allowance
from django_statekit.middleware import Limit

_RECHECK = timedelta(seconds=0.02)  # for a slot, since one executor cannot wake another

Limits = Mapping[tuple[str, str], Limit]  # by name and key


class MemoryLimits:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._allowances: dict[tuple[str, str], Allowance] = {}
        self._prune_at = 0

    def start(self, limits: Limits, now: datetime, lease_end: datetime) -> datetime | None:
        """Count an attempt if every limit has room. Otherwise, say when to ask again."""
        moment = now.timestamp()
        with self._lock:
            self._prune(moment)
            allowances = [self._allowance(key, limit) for key, limit in limits.items()]
            for allowance in allowances:
                if not allowance.room(moment):
                    return allowance.rate_allows_at(moment) or now + _RECHECK
            for allowance in allowances:
                allowance.start(moment, lease_end.timestamp())
        return None

    def end(self, limits: Limits, lease_end: datetime) -> None:
        with self._lock:
            for key in limits.keys() & self._allowances.keys():
                if (end := lease_end.timestamp()) in self._allowances[key].leases:
                    self._allowances[key].leases.remove(end)

    def _allowance(self, key: tuple[str, str], limit: Limit) -> Allowance:
        found = self._allowances.setdefault(key, Allowance(None, None, [], []))
        found.concurrency, found.rate = limit.concurrency, limit.window
        return found

    def _prune(self, now: float) -> None:
        if len(self._allowances) > self._prune_at:
            self._allowances = {
                key: each
                for key, each in self._allowances.items()
                if each.next_lease_end(now) or each.recent_starts(now)
            }
            self._prune_at = 2 * len(self._allowances)
