"""What the library measures, and the collector that it reports to."""

from .collectors import Collector, Labels, MemoryCollector
from .report import (
    attempts,
    is_collecting,
    oldest_due,
    refusal,
    set_collector,
    timer_lateness,
    transition,
)

__all__ = [
    "Collector",
    "Labels",
    "MemoryCollector",
    "attempts",
    "is_collecting",
    "oldest_due",
    "refusal",
    "set_collector",
    "timer_lateness",
    "transition",
]
