"""One retry policy, for durable invocations and for calls in this process."""

from .backoff import Backoff, Constant, Exponential, Linear, as_timedelta
from .errors import (
    Cancelled,
    DeadlineExceeded,
    GaveUp,
    Permanent,
    RetriesExhausted,
    RetryAfter,
    Throttled,
)
from .policy import Attempt, Retry
from .throttle import Throttle

__all__ = [
    "Attempt",
    "Backoff",
    "Cancelled",
    "Constant",
    "DeadlineExceeded",
    "Exponential",
    "GaveUp",
    "Linear",
    "Permanent",
    "RetriesExhausted",
    "Retry",
    "RetryAfter",
    "Throttle",
    "Throttled",
    "as_timedelta",
]
