"""Middleware that changes how an attempt runs or ends."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

from django_statekit.error_reports import report, reportable
from django_statekit.retry import Permanent, RetryAfter, as_timedelta
from django_statekit.retry.errors import Errors, check_errors, matches

from .call import Call, Proceed
from .circuits import CircuitStore
from .errors import CircuitOpen, Crashed, StateLeft, original
from .logs import logger


class _ErrorFilter:
    def __init__(self, *errors: Errors) -> None:
        for each in errors:
            check_errors(each, type(self).__name__)
        self._errors = errors

    def _lists(self, error: Exception) -> bool:
        return any(matches(each, error) for each in self._errors)


class Recover(_ErrorFilter):
    """Turn any error but those listed into `Crashed`, and log that it happened."""

    _DELIBERATE = (Permanent, RetryAfter, CircuitOpen, Crashed, StateLeft, TimeoutError)

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        try:
            return proceed(call)
        except Exception as error:
            if isinstance(error, self._DELIBERATE) or self._lists(error):
                raise
            message = f"{call.machine} {call.name} crashed with {type(error).__name__}."
            with reportable(error) as shown:
                logger.error(message, exc_info=shown)
            raise Crashed(message) from error


class FailOn(_ErrorFilter):
    """Make the listed errors permanent. They keep their type."""

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        try:
            return proceed(call)
        except Exception as error:
            if self._lists(original(error)):
                call._notes.permanent = original(error)
            raise


class Timeout:
    """Bring `call.deadline` forward. An async call is cancelled there; a sync one must watch it."""

    def __init__(self, limit: timedelta | float) -> None:
        self._limit = as_timedelta(limit)

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        now = call.clock()
        return proceed(replace(call, deadline=now + min(self._limit, call.deadline - now)))


class Skip:
    """Succeed with `result`, calling nothing, when `when` is true or returns true for the call."""

    def __init__(self, when: bool | Callable[[Call], bool] = True, *, result: Any = None) -> None:
        self._when = when
        self._result = result

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        if call.compensating:
            return proceed(call)  # What was done must be undone, whatever would be skipped now.
        skip = self._when(call) if callable(self._when) else self._when
        return self._result if skip else proceed(call)


class ThrottleErrors:
    """After `failures` in a row, open a circuit: calls with its key wait out `cooldown`.

    After the cool-down, one success closes the circuit and one failure opens it again.
    """

    def __init__(
        self,
        failures: int = 5,
        cooldown: timedelta | float = 30,
        *,
        key: str | Callable[[Call], object] | None = None,
        on: Errors = Exception,
        store: CircuitStore | None = None,
    ) -> None:
        if type(failures) is not int or failures < 1:
            raise ValueError(f"ThrottleErrors({failures!r}) needs 1 or more failures to open on.")
        check_errors(on, "ThrottleErrors(on=...)")
        self._failures = failures
        self._cooldown = as_timedelta(cooldown)
        self._key = key
        self._on = on
        self._store = store

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        store = call.circuits if self._store is None else self._store
        chosen = self._key(call) if callable(self._key) else self._key
        key = f"{call.machine}:{call.name}" if chosen is None else str(chosen)
        now, until = call.clock(), None
        with _store_may_fail():
            until = store.open_until(key, now)
        if until is not None:
            raise CircuitOpen(until - now)
        try:
            value = proceed(call)
        except Exception as error:
            if self._counts(original(error), call):
                with _store_may_fail():
                    store.record_failure(key, call.clock(), self._failures, self._cooldown)
            raise
        with _store_may_fail():
            store.record_success(key, call.clock())
        return value

    def _counts(self, error: Exception, call: Call) -> bool:
        # A declined card says nothing about the health of the gateway.
        if isinstance(error, Permanent | CircuitOpen | StateLeft) or error is call._notes.permanent:
            return False
        return matches(self._on, error)


@contextmanager
def _store_may_fail() -> Iterator[None]:
    """A broken store must not turn a charge that succeeded into one that is retried."""
    try:
        yield
    except Exception as error:
        message = f"The circuit store raised {type(error).__name__}. Calls go on unchecked."
        report(logger, logging.ERROR, message, error)
