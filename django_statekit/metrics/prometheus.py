"""A collector for prometheus-client, in one process or in its multiprocess mode."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

from .collectors import Labels
from .report import DESCRIPTIONS

_histogram = partial(Histogram, buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 15, 60, 300, 3600))
# Any process may take a reading. The maximum or sum would keep reporting a backlog that one
# process saw and another has since cleared.
_gauge = partial(Gauge, multiprocess_mode="mostrecent")

# A registry refuses a name twice, so collectors on the same registry share their metrics.
_metrics: dict[tuple[CollectorRegistry, str], Any] = {}
_registering = threading.Lock()


class PrometheusCollector:
    """Publishes each measurement as `statekit_<name>`."""

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        self.registry = registry

    def count(self, name: str, labels: Labels) -> None:
        self._series(Counter, name, labels).inc()

    def observe(self, name: str, value: float, labels: Labels) -> None:
        self._series(_histogram, name, labels).observe(value)

    def gauge(self, name: str, value: float, labels: Labels) -> None:
        self._series(_gauge, name, labels).set(value)

    def _series(self, kind: Callable[..., Any], name: str, labels: Labels) -> Any:
        key = (self.registry, name)
        if key not in _metrics:
            with _registering:
                if key not in _metrics:
                    _metrics[key] = kind(
                        f"statekit_{name}", DESCRIPTIONS[name], list(labels), registry=self.registry
                    )
        return _metrics[key].labels(**labels)
