"""Retrying in this process: tenacity runs the loop, and the policy decides."""

import time
from collections.abc import Iterator
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Self

import tenacity

from django_statekit import metrics

from .errors import Cancelled, DeadlineExceeded, GaveUp, RetriesExhausted, Throttled

if TYPE_CHECKING:
    from .policy import Retry


def record_success(policy: "Retry", machine: str, name: str) -> None:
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

    def __init__(self, run: "_Run", manager: tenacity.AttemptManager) -> None:
        self.number = manager.retry_state.attempt_number
        self._run = run
        self._manager = manager

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        # Judged here, not when the loop resumes: a `return` in the block never resumes it.
        self._run.awaiting_outcome = False
        if error is None:
            record_success(self._run.policy, "", self._run.policy.name)
        elif not (isinstance(error, Exception) and self._run.will_retry(error, self.number)):
            return False
        return bool(self._manager.__exit__(kind, error, traceback))


class _Run:
    """What one pass through a policy remembers between attempts."""

    def __init__(self, policy: "Retry") -> None:
        self.policy = policy
        self.awaiting_outcome = False
        self._started = time.monotonic()
        self._delay = timedelta(0)
        self._last_error: Exception | None = None

    def begin(self, manager: tenacity.AttemptManager) -> Attempt:
        if self.awaiting_outcome:
            raise RuntimeError(
                "A retry loop cannot tell how its attempt ended. Put the work in `with attempt:`."
            )
        if self.policy.cancel is not None and self.policy.cancel.is_set():
            raise Cancelled("The call was cancelled before its next attempt.") from self._last_error
        self.awaiting_outcome = True
        return Attempt(self, manager)

    def will_retry(self, error: Exception, attempt: int) -> bool:
        elapsed = timedelta(seconds=time.monotonic() - self._started)
        decision = self.policy.decide(error, attempt, elapsed)
        record_failure(decision if isinstance(decision, GaveUp) else None, "", self.policy.name)
        if isinstance(decision, GaveUp):
            raise decision
        if decision is None:
            return False
        self._delay, self._last_error = decision, error
        return True

    def wait(self, state: tenacity.RetryCallState) -> float:
        return self._delay.total_seconds()


class Loop(_Run):
    def __iter__(self) -> Iterator[Attempt]:
        return map(self.begin, tenacity.Retrying(wait=self.wait, sleep=self._sleep))

    def _sleep(self, seconds: float) -> None:
        if self.policy.cancel is None:
            time.sleep(seconds)
        else:
            self.policy.cancel.wait(seconds)


class AsyncLoop(_Run):
    # A class, because an async generator that is left by `return` needs closing.
    def __init__(self, policy: "Retry") -> None:
        super().__init__(policy)
        self._managers = aiter(tenacity.AsyncRetrying(wait=self.wait))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Attempt:
        return self.begin(await anext(self._managers))
