"""Statecharts on Django models. This module holds the names that need no Django."""

from .charts.definition import (
    SYSTEM,
    At,
    Children,
    Event,
    Every,
    Final,
    History,
    Invoke,
    Parallel,
    State,
    To,
)
from .charts.errors import ChartError, EventRefused, NeverSettles, Stranded, Unstorable
from .charts.snapshot import Result, Snapshot
from .charts.step import Refuse, Step
from .executor.executor import Executor
from .executor.virtual_clock import VirtualClock
from .machine import Machine
from .middleware import Call

__all__ = [
    "SYSTEM",
    "At",
    "Call",
    "ChartError",
    "Children",
    "Event",
    "EventRefused",
    "Every",
    "Executor",
    "Final",
    "History",
    "Invoke",
    "Machine",
    "NeverSettles",
    "Parallel",
    "Refuse",
    "Result",
    "Snapshot",
    "State",
    "Step",
    "Stranded",
    "To",
    "Unstorable",
    "VirtualClock",
]
