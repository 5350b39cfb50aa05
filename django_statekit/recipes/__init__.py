"""Ready-made machines, for a `StateField` or an `Executor`."""

from .auth_session import auth_session
from .circuit_breaker import circuit_breaker
from .debounce import debounce
from .optimistic_update import optimistic_update
from .polling import polling
from .rate_limiter import rate_limiter
from .request import request
from .retry import retry
from .saga import SagaStep, saga
from .throttle import throttle
from .wizard import wizard

__all__ = [
    "SagaStep",
    "auth_session",
    "circuit_breaker",
    "debounce",
    "optimistic_update",
    "polling",
    "rate_limiter",
    "request",
    "retry",
    "saga",
    "throttle",
    "wizard",
]
