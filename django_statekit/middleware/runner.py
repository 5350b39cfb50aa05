"""The one attempt runner, for every driver."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

from asgiref.sync import async_to_sync

from django_statekit import metrics
from django_statekit.retry import DeadlineExceeded, Permanent, RetryAfter
from django_statekit.retry.policy import record_failure, record_success

from .call import Call, Middleware, Notes
from .compose import Chain, flatten
from .enqueue import EnqueueMiddleware
from .errors import CircuitOpen, StateLeft, original
from .outcomes import Failed, Outcome, Postponed, Retrying, Succeeded

Wait = Callable[[Coroutine[Any, Any, Any]], Any]  # runs a coroutine, for a caller that cannot await


class Canceller:
    """Lets another thread cancel an attempt's async function."""

    task: asyncio.Task[Any] | None = None  # while the function runs
    is_cancelled = False

    def cancel(self) -> None:
        if (task := self.task) and not self.is_cancelled:
            self.is_cancelled = True
            task.get_loop().call_soon_threadsafe(task.cancel)


def wait_on_new_loop(coroutine: Coroutine[Any, Any, Any]) -> Any:
    async def finish() -> Any:
        return await coroutine

    def run() -> Any:
        # Wrapped on the thread that calls it: older asgiref binds to the loop that it is made in.
        return async_to_sync(finish)()

    if not is_on_event_loop():
        return run()
    # This thread's loop is blocked by our caller, and async_to_sync refuses to run beside it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, run).result()


def is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def run_attempt(
    fn: Callable[[Call], Any],
    call: Call,
    middleware: Sequence[Middleware],
    wait: Wait = wait_on_new_loop,
    canceller: Canceller | None = None,
) -> Outcome:
    """Call `fn` once through `middleware`, and say what should happen next.

    Only what ends a process, such as KeyboardInterrupt and SystemExit, is raised.
    """

    def invoke(call: Call) -> Any:
        with _noted(call._notes):
            value = fn(call)
            if inspect.isawaitable(value):
                return wait(_within_deadline(value, call, canceller or Canceller()))
            return value

    call = replace(call, _notes=Notes())
    if _is_too_late(call):
        return _out_of_time(call)
    try:
        value = Chain(tuple(middleware))(call, invoke)
    except Exception as error:
        outcome = _raised(error, call)
    else:
        outcome = _returned(value, call)
    for observer in call._notes.observers:
        observer(outcome)
    return outcome


def needs_no_thread(fn: Callable[[Call], Any], middleware: Sequence[Middleware]) -> bool:
    """Whether `arun_attempt` will do. Middleware that wraps an attempt blocks while it runs."""
    passes_through = EnqueueMiddleware.__call__
    return any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__))) and all(
        type(layer).__call__ is passes_through for layer in flatten(middleware)
    )


async def arun_attempt(fn: Callable[[Call], Any], call: Call, canceller: Canceller) -> Outcome:
    call = replace(call, _notes=Notes())
    if _is_too_late(call):
        return _out_of_time(call)
    try:
        with _noted(call._notes):
            value = await _within_deadline(fn(call), call, canceller)
    except Exception as error:
        return _raised(error, call)
    return _returned(value, call)


def _is_too_late(call: Call) -> bool:
    return call.attempt > 1 and call.retry.is_overdue(call.clock() - call.started_at)


def _returned(value: Any, call: Call) -> Outcome:
    record_success(call.retry, call.machine, call.name)
    return Succeeded(value)


def _raised(error: Exception, call: Call) -> Outcome:
    if isinstance(error, CircuitOpen):
        metrics.attempts(call.machine, call.name, "throttles")
        uncertain = _is_uncertain(call._notes)
        if call.retry.is_overdue(call.clock() - call.started_at + error.delay):
            return _out_of_time(call, uncertain)
        return Postponed(error.delay, uncertain)
    if isinstance(error, StateLeft):
        # The service has not failed, so the policy, its throttle and its metrics hear nothing.
        return Retrying(error, timedelta(0), uncertain=True)
    outcome = _judge(error, call)
    gave_up = outcome.gave_up if isinstance(outcome, Failed) else None
    record_failure(gave_up, call.machine, call.name)
    return outcome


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


@contextmanager
def _noted(notes: Notes) -> Iterator[None]:
    """Around each call of the function itself."""
    notes.calls += 1
    try:
        yield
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


async def _within_deadline(awaitable: Awaitable[Any], call: Call, canceller: Canceller) -> Any:
    seconds = (call.deadline - call.clock()).total_seconds()
    if seconds < 0 and inspect.iscoroutine(awaitable):
        # It has waited behind a blocked loop, and a later attempt may have run by now.
        awaitable.close()
        raise TimeoutError("The call could not start before its deadline.")
    timeout = asyncio.timeout(seconds)
    canceller.task = asyncio.current_task()
    try:
        async with timeout:
            return await awaitable
    except asyncio.CancelledError as error:
        # Not an Exception, so it would take the worker's whole batch with it.
        call._notes.cut_off = True
        if canceller.is_cancelled:
            raise StateLeft("The call was cancelled, since its state has been left.") from error
        raise RuntimeError(
            "The call was cancelled by something other than its deadline."
        ) from error
    finally:
        canceller.task = None
        call._notes.cut_off |= timeout.expired()
