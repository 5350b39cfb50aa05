"""The collector interface, and a collector that keeps everything in memory."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

Labels = Mapping[str, str]
_Series = tuple[str, frozenset[tuple[str, str]]]


@runtime_checkable
class Collector(Protocol):
    """Receives measurements from any thread. A name always comes with the same label names."""

    def count(self, name: str, labels: Labels) -> None:
        """Add one to a counter."""

    def observe(self, name: str, value: float, labels: Labels) -> None:
        """Add a value to a distribution."""

    def gauge(self, name: str, value: float, labels: Labels) -> None:
        """Replace a current value."""


class MemoryCollector:
    """For tests and scripts: it sees one process, and keeps every observation."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: dict[_Series, float] = defaultdict(float)
        self._observed: dict[_Series, list[float]] = defaultdict(list)

    def count(self, name: str, labels: Labels) -> None:
        with self._lock:
            self._totals[name, frozenset(labels.items())] += 1

    def observe(self, name: str, value: float, labels: Labels) -> None:
        with self._lock:
            self._observed[name, frozenset(labels.items())].append(value)

    def gauge(self, name: str, value: float, labels: Labels) -> None:
        with self._lock:
            self._totals[name, frozenset(labels.items())] = value

    def value(self, name: str, /, **labels: str) -> float:
        """A counter or gauge, summed over the series that have these labels."""
        with self._lock:
            return sum(v for series, v in self._totals.items() if _matches(series, name, labels))

    def observations(self, name: str, /, **labels: str) -> list[float]:
        """The values of a distribution, from the series that have these labels."""
        with self._lock:
            return [
                value
                for series, values in self._observed.items()
                if _matches(series, name, labels)
                for value in values
            ]


def _matches(series: _Series, name: str, labels: Labels) -> bool:
    return series[0] == name and series[1].issuperset(labels.items())
