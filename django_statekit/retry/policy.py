"""The retry policy, its decision, and the loop that retries in this process."""

from __future__ import annotations

import asyncio
import functools
import inspect
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any, ParamSpec, Self, TypeVar, cast

from django_statekit import metrics

from .backoff import LONGEST_DELAY, Backoff, Exponential, as_timedelta
from .errors import (
    Cancelled,
    DeadlineExceeded,
    Errors,
    GaveUp,
    Permanent,
    RetriesExhausted,
    RetryAfter,
    Throttled,
    check_errors,
    matches,
)
from .throttle import Throttle

P = ParamSpec("P")
T = TypeVar("T")

# With jitter, calls that failed together do not all come back together.
_DEFAULT_BACKOFF = Exponential(1, cap=60, jitter=0.25)


@dataclass(frozen=True)
class Retry:
    """When to try again. `attempts` counts every attempt, the first too."""

    attempts: int = 3
    backoff: Backoff = _DEFAULT_BACKOFF
    _: KW_ONLY
    deadline: timedelta | float | None = None
    on: Errors = Exception
    throttle: Throttle | None = None
    cancel: threading.Event | None = None
    name: str = "retry"

    def __post_init__(self) -> None:
        if type(self.attempts) is not int or self.attempts < 1:
            raise ValueError(
                f"Retry(attempts={self.attempts!r}) counts the first attempt too. "
                "Give a whole number from 1 up."
            )
        if isinstance(self.backoff, type) or not callable(self.backoff):
            raise TypeError(
                f"Retry(backoff={self.backoff!r}) is not a backoff. "
                "Give Constant(seconds), Linear(seconds), Exponential(seconds) or a function."
            )
        check_errors(self.on, "Retry(on=...)")
        if self.deadline is not None:
            object.__setattr__(self, "deadline", as_timedelta(self.deadline))

    def decide(
        self, error: Exception, attempt: int, elapsed: timedelta
    ) -> timedelta | GaveUp | None:
        """Judge a failed attempt, `elapsed` after the first one began.

        Returns the wait before the next attempt; or why there is none, chained to `error`; or None
        for an error that is never retried. Ask once per failure: a wait spends a throttle token.
        """
        if isinstance(error, Permanent):
            return None
        if not (isinstance(error, RetryAfter) or matches(self.on, error)):
            return None
        asked = error.delay if isinstance(error, RetryAfter) else self.backoff(attempt)
        delay = min(as_timedelta(asked), LONGEST_DELAY)
        kind: type[GaveUp]
        if attempt >= self.attempts:
            kind, why = RetriesExhausted, "no attempts are left"
        elif self.cancel is not None and self.cancel.is_set():
            kind, why = Cancelled, "the call was cancelled"
        elif self.is_overdue(elapsed + delay):
            kind, why = DeadlineExceeded, "the next would start after the deadline"
        elif self.throttle is not None and not self.throttle.spend():
            kind, why = Throttled, "too many calls are failing to allow a retry"
        else:
            return delay
        # The type alone: an error's text may hold private data.
        gave_up = kind(f"Attempt {attempt} raised {type(error).__name__}, and {why}.")
        gave_up.__cause__ = error
        return gave_up

    def is_overdue(self, elapsed: timedelta) -> bool:
        return self.deadline is not None and elapsed > as_timedelta(self.deadline)

    def __iter__(self) -> Iterator[Attempt]:
        attempt = Attempt(self)
        yield attempt
        while (wait := attempt._next_wait()) is not None:
            if self.cancel is None:
                time.sleep(wait)
            else:
                self.cancel.wait(wait)
            attempt = Attempt(self, attempt)
            yield attempt

    def __aiter__(self) -> AsyncIterator[Attempt]:
        return _AsyncAttempts(self)

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `fn` until it succeeds, and return its value."""
        for attempt in self:
            with attempt:
                value = fn(*args, **kwargs)
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError(f"{fn!r} is async, so call() cannot retry it. Await acall() instead.")
        return value

    async def acall(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await `fn` until it succeeds, and return its value."""
        async for attempt in self:
            with attempt:
                value = fn(*args, **kwargs)
                if not inspect.isawaitable(value):
                    break
                return await value
        raise TypeError(f"{fn!r} is not async, so acall() cannot await it. Use call() instead.")

    def __call__(self, fn: Callable[P, T]) -> Callable[P, T]:
        """Decorate a sync or async function."""
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(
                f"{fn!r} is a generator, which fails only after it has returned. "
                "Use `for attempt in policy:` inside it."
            )
        if inspect.iscoroutinefunction(fn):

            @functools.wraps(fn)
            async def retried_async(*args: P.args, **kwargs: P.kwargs) -> Any:
                return await self.acall(fn, *args, **kwargs)

            return cast("Callable[P, T]", retried_async)

        @functools.wraps(fn)
        def retried(*args: P.args, **kwargs: P.kwargs) -> T:
            return self.call(fn, *args, **kwargs)

        return retried


def record_success(policy: Retry, machine: str, name: str) -> None:
    if policy.throttle is not None:
        policy.throttle.earn()
    metrics.attempts(machine, name, "attempts", "successes")


def record_failure(gave_up: GaveUp | None, machine: str, name: str) -> None:
    metrics.attempts(machine, name, "attempts", "failures")
    if isinstance(gave_up, Throttled):
        metrics.attempts(machine, name, "throttles")
    elif isinstance(gave_up, RetriesExhausted | DeadlineExceeded):
        metrics.attempts(machine, name, "exhaustions")


class Attempt:
    """One turn of `for attempt in policy:`. Put the work inside `with attempt:`."""

    def __init__(self, policy: Retry, previous: Attempt | None = None) -> None:
        if policy.cancel is not None and policy.cancel.is_set():
            cause = previous._error if previous else None
            raise Cancelled("The call was cancelled before its next attempt.") from cause
        self.number: int = previous.number + 1 if previous else 1
        self._first_started: float = previous._first_started if previous else time.monotonic()
        self._policy = policy
        self._ended = False
        self._error: Exception | None = None
        self._wait: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        # Decided here, since a `return` in the block never resumes the loop.
        self._ended, policy = True, self._policy
        if error is None:
            record_success(policy, "", policy.name)
        if not isinstance(error, Exception):
            return False
        elapsed = timedelta(seconds=time.monotonic() - self._first_started)
        decision = policy.decide(error, self.number, elapsed)
        record_failure(decision if isinstance(decision, GaveUp) else None, "", policy.name)
        if isinstance(decision, GaveUp):
            raise decision
        if decision is None:
            return False
        self._error, self._wait = error, decision.total_seconds()
        return True

    def _next_wait(self) -> float | None:
        """The seconds until the next attempt, or None if this one was the last."""
        if not self._ended:
            raise RuntimeError(
                "A retry loop cannot tell how its attempt ended. Put the work in `with attempt:`."
            )
        return self._wait


class _AsyncAttempts(AsyncIterator[Attempt]):
    # A class, because an async generator that is left by `return` needs closing.
    def __init__(self, policy: Retry) -> None:
        self._policy = policy
        self._attempt: Attempt | None = None

    async def __anext__(self) -> Attempt:
        if self._attempt:
            if (wait := self._attempt._next_wait()) is None:
                raise StopAsyncIteration
            await asyncio.sleep(wait)
        self._attempt = Attempt(self._policy, self._attempt)
        return self._attempt
