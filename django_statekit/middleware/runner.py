"""The one attempt runner, for every driver."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync

from django_statekit import metrics
from django_statekit.retry import DeadlineExceeded
from django_statekit.retry.policy import record_failure, record_success

from .call import Call, Middleware, Notes
from .errors import CircuitOpen, original
from .layers import Chain
from .outcomes import Failed, Outcome, Postponed, Retrying, Succeeded


def run_attempt(fn: Callable[[Call], Any], call: Call, middleware: Sequence[Middleware]) -> Outcome:
    """Call `fn` once through `middleware`, and say what should happen next.

    Only what ends a process, such as KeyboardInterrupt and SystemExit, is raised.
    """
    call = replace(call, _notes=Notes())
    outcome = _attempt(fn, call, middleware)
    for observer in call._notes.observers:
        observer(outcome)
    return outcome


def _attempt(fn: Callable[[Call], Any], call: Call, middleware: Sequence[Middleware]) -> Outcome:
    if call.attempt > 1 and call.retry.is_overdue(call.clock() - call.started_at):
        return _out_of_time(call)
    try:
        value = Chain(tuple(middleware))(call, partial(_invoke, fn))
    except CircuitOpen as circuit:
        metrics.attempts(call.machine, call.name, "throttles")
        if call.retry.is_overdue(call.clock() - call.started_at + circuit.delay):
            return _out_of_time(call)
        return Postponed(circuit.delay)
    except Exception as error:
        outcome = _judge(error, call)
        gave_up = outcome.gave_up if isinstance(outcome, Failed) else None
        record_failure(gave_up, call.machine, call.name)
        return outcome
    record_success(call.retry, call.machine, call.name)
    return Succeeded(value)


def _out_of_time(call: Call) -> Failed:
    metrics.attempts(call.machine, call.name, "exhaustions")
    error = DeadlineExceeded(f"Attempt {call.attempt} could not start before the retry deadline.")
    return Failed(error, gave_up=error)


def _judge(error: Exception, call: Call) -> Retrying | Failed:
    uncertain = call._notes.may_have_happened
    if original(error) is call._notes.permanent:
        return Failed(error, uncertain)
    try:
        decision = call.retry.decide(original(error), call.attempt, call.clock() - call.started_at)
    except Exception as fault:  # in the project's own backoff or `on` function
        return Failed(fault, uncertain)
    if isinstance(decision, timedelta):
        return Retrying(error, decision, uncertain)
    return Failed(error, uncertain, decision)


def _invoke(fn: Callable[[Call], Any], call: Call) -> Any:
    try:
        value = fn(call)
        if inspect.isawaitable(value):
            value = _finish(value, call)
    except Exception as error:
        call._notes.may_have_happened |= _timed_out(error)
        raise
    # If a middleware raises from here on, the effect still needs its compensation.
    call._notes.may_have_happened = True
    return value


def _timed_out(error: BaseException | None) -> bool:
    """Whoever stops waiting cannot know what the other side did. HTTP clients wrap the timeout."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, TimeoutError):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def _finish(awaitable: Awaitable[Any], call: Call) -> Any:
    seconds = (call.deadline - call.clock()).total_seconds()

    def run() -> Any:
        # Wrapped on the thread that calls it: older asgiref binds to the loop that it is made in.
        return async_to_sync(_within)(seconds, awaitable, call._notes)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # This thread's loop is blocked by our caller, and async_to_sync refuses to run beside it.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, run).result()
    return run()


async def _within(seconds: float, awaitable: Awaitable[Any], notes: Notes) -> Any:
    timeout = asyncio.timeout(seconds)
    try:
        async with timeout:
            return await awaitable
    except asyncio.CancelledError as error:
        # Not an Exception, so it would take the worker's whole batch with it.
        notes.may_have_happened = True
        raise RuntimeError(
            "The call was cancelled by something other than its deadline."
        ) from error
    finally:
        notes.may_have_happened |= timeout.expired()
