"""One function per measurement. Label values come from code, never from rows or requests."""

import logging
from typing import Literal

from django_statekit.error_reports import report

from .collectors import Collector

logger = logging.getLogger("django_statekit.metrics")

AttemptCounter = Literal["attempts", "successes", "failures", "throttles", "exhaustions"]

DESCRIPTIONS = {
    "attempts": "Attempts that ran to an outcome.",
    "successes": "Attempts that succeeded.",
    "failures": "Attempts that failed.",
    "throttles": "Calls held back by an empty throttle or an open circuit.",
    "exhaustions": "Calls given up for lack of attempts or time.",
    "transitions": "Events applied.",
    "refusals": "Events refused.",
    "timer_lateness_seconds": "How long after its due time a timer fired.",
    "oldest_due_seconds": "How long the oldest due job has waited.",
}

_collector: Collector | None = None
_warned = False


def set_collector(collector: Collector | None) -> None:
    """Send this process's measurements to `collector`, or nowhere."""
    global _collector, _warned
    if collector is not None and (
        isinstance(collector, type) or not isinstance(collector, Collector)
    ):
        raise TypeError(
            f"{collector!r} is not a metrics collector. "
            "Pass an instance with count(), observe() and gauge() methods."
        )
    _collector, _warned = collector, False


def is_collecting() -> bool:
    return _collector is not None


def transition(machine: str, event: str) -> None:
    _report("count", "transitions", {"machine": machine, "event": event})


def refusal(machine: str, code: str) -> None:
    _report("count", "refusals", {"machine": machine, "code": code})


def timer_lateness(machine: str, seconds: float) -> None:
    _report("observe", "timer_lateness_seconds", seconds, {"machine": machine})


def oldest_due(database: str, seconds: float) -> None:
    _report("gauge", "oldest_due_seconds", seconds, {"database": database})


def attempts(machine: str, name: str, *counters: AttemptCounter) -> None:
    """Add one to each of `counters` for an invocation or an in-process retry policy."""
    for counter in counters:
        _report("count", counter, {"machine": machine, "name": name})


def _report(method: str, *args: object) -> None:
    global _warned
    if _collector is None:
        return
    try:
        getattr(_collector, method)(*args)
    except Exception as error:
        # Once only: a broken collector would otherwise add a log line to every event.
        if not _warned:
            _warned = True
            what = f"The metrics collector raised {type(error).__name__} for {args[0]}."
            report(logger, logging.ERROR, f"{what} Measurements are being lost.", error)
