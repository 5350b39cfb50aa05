"""Wrappers around a call's attempts and its enqueueing, and the runner of one attempt."""

from .call import Call, Middleware, Proceed
from .circuits import CircuitStore, MemoryCircuitStore
from .compose import chain, check_middleware, placement
from .enqueue import EnqueueMiddleware, Placement, Route, Unique
from .errors import CircuitOpen, Crashed, DuplicateJob
from .limit import Limit
from .logs import Logging
from .outcomes import Failed, Outcome, Postponed, Retrying, Succeeded
from .runner import run_attempt
from .wrappers import FailOn, Recover, Skip, ThrottleErrors, Timeout

__all__ = [
    "Call",
    "CircuitOpen",
    "CircuitStore",
    "Crashed",
    "DuplicateJob",
    "EnqueueMiddleware",
    "FailOn",
    "Failed",
    "Limit",
    "Logging",
    "MemoryCircuitStore",
    "Middleware",
    "Outcome",
    "Placement",
    "Postponed",
    "Proceed",
    "Recover",
    "Retrying",
    "Route",
    "Skip",
    "Succeeded",
    "ThrottleErrors",
    "Timeout",
    "Unique",
    "chain",
    "check_middleware",
    "placement",
    "run_attempt",
]
