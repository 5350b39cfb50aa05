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
from django_statekit.retry import DeadlineExceeded, Permanent, RetryAfter
from django_statekit.retry.policy import record_failure, record_success

from .call import Call, Middleware, Notes
from .compose import Chain
from .errors import CircuitOpen, original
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
        uncertain = _is_uncertain(call._notes)
        if call.retry.is_overdue(call.clock() - call.started_at + circuit.delay):
            return _out_of_time(call, uncertain)
        return Postponed(circuit.delay, uncertain)
    except Exception as error:
        outcome = _judge(error, call)
        gave_up = outcome.gave_up if isinstance(outcome, Failed) else None
        record_failure(gave_up, call.machine, call.name)
        return outcome
    record_success(call.retry, call.machine, call.name)
    return Succeeded(value)


def _out_of_time(call: Call, uncertain: bool = False) -> Failed:
    metrics.attempts(call.machine, call.name, "exhaustions")
    error = DeadlineExceeded(f"Attempt {call.attempt} could not start before the retry deadline.")
    return Failed(error, uncertain, gave_up=error)


def _judge(error: Exception, call: Call) -> Retrying | Failed:
    uncertain = _is_uncertain(call._notes, original(error))
    if original(error) is call._notes.permanent:
        return Failed(error, uncertain)
    try:
        decision = call.retry.decide(original(error), call.attempt, call.clock() - call.started_at)
    except Exception as fault:  # in the project's own backoff or `on` function
        return Failed(fault, uncertain)
    if isinstance(decision, timedelta):
        return Retrying(error, decision, uncertain)
    return Failed(error, uncertain, decision)


def _is_uncertain(notes: Notes, final: Exception | None = None) -> bool:
    """Whether the function may have taken effect. Only proof counts as "nothing happened"."""

    def is_proof(error: Exception | None) -> bool:
        return isinstance(error, Permanent | RetryAfter) or error is notes.permanent

    has_returned_or_still_runs = notes.calls > len(notes.errors)
    if notes.cut_off or has_returned_or_still_runs:
        return True
    # A middleware may turn the function's last error into one that is proof.
    errors = notes.errors[:-1] if final is not None and is_proof(final) else notes.errors
    return not all(is_proof(error) or isinstance(error, CircuitOpen) for error in errors)


def _invoke(fn: Callable[[Call], Any], call: Call) -> Any:
    notes = call._notes
    notes.calls += 1
    try:
        value = fn(call)
        return _finish(value, call) if inspect.isawaitable(value) else value
    except Exception as error:
        notes.errors.append(error)
        notes.cut_off |= _timed_out(error)
        raise


def _timed_out(error: BaseException | None) -> bool:
    """A timeout is never proof, whatever error an HTTP client or the project wraps it in."""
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
        notes.cut_off = True
        raise RuntimeError(
            "The call was cancelled by something other than its deadline."
        ) from error
    finally:
        notes.cut_off |= timeout.expired()
