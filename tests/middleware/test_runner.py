import asyncio
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import timedelta

import pytest
from asgiref.sync import sync_to_async

from django_statekit.middleware import (
    Failed,
    FailOn,
    Recover,
    Retrying,
    Succeeded,
    ThrottleErrors,
    Timeout,
    run_attempt,
)
from django_statekit.retry import (
    DeadlineExceeded,
    Permanent,
    RetriesExhausted,
    Retry,
    RetryAfter,
    Throttle,
    Throttled,
)

from .calls import START, make_call, raises, succeeds


async def hangs(call):
    await asyncio.Event().wait()


def test_outcomes_follow_the_policy():
    error, permanent, slow_down = OSError(), Permanent(), RetryAfter(9)
    assert run_attempt(succeeds, make_call(), []) == Succeeded("ok")
    assert run_attempt(raises(error), make_call(attempt=2), []) == Retrying(
        error, timedelta(0, 2), True
    )
    assert run_attempt(raises(slow_down), make_call(), []) == Retrying(slow_down, timedelta(0, 9))
    assert run_attempt(raises(permanent), make_call(), []) == Failed(permanent)
    last = run_attempt(raises(error), make_call(attempt=3), [])
    assert (last.error, type(last.gave_up), last.uncertain) == (error, RetriesExhausted, True)


def test_the_overall_deadline_is_on_the_drivers_clock():
    call = make_call(retry=Retry(deadline=10))
    call.clock.advance(9.5)
    assert isinstance(run_attempt(raises(OSError()), call, []).gave_up, DeadlineExceeded)


def test_a_retry_picked_up_after_the_overall_deadline_is_not_called():
    call, called = make_call(retry=Retry(deadline=10), attempt=2), []
    call.clock.advance(11)
    assert isinstance(run_attempt(called.append, call, []).error, DeadlineExceeded)
    assert called == []


def test_attempts_spend_and_earn_throttle_tokens():
    call = make_call(retry=Retry(throttle=Throttle(1, per_success=1)))
    assert isinstance(run_attempt(raises(OSError()), call, []), Retrying)
    assert isinstance(run_attempt(raises(OSError()), call, []).gave_up, Throttled)
    run_attempt(succeeds, call, [])
    assert isinstance(run_attempt(raises(OSError()), call, []), Retrying)


def test_a_broken_backoff_fails_the_attempt_instead_of_raising():
    outcome = run_attempt(raises(OSError()), make_call(retry=Retry(backoff=lambda n: -1)), [])
    assert isinstance(outcome, Failed)
    assert "not a usable duration" in str(outcome.error)


def test_shutdown_is_not_swallowed():
    with pytest.raises(SystemExit):
        run_attempt(raises(SystemExit()), make_call(), [])


def test_sync_work_inside_an_async_function_stays_on_the_callers_thread():
    async def fn(call):
        return await sync_to_async(threading.get_ident)()

    assert run_attempt(fn, make_call(), []) == Succeeded(threading.get_ident())


def test_an_async_function_runs_beside_a_running_loop():
    async def fn(call):
        return await sync_to_async(succeeds)(call)

    async def main():
        return run_attempt(fn, make_call(), []), run_attempt(hangs, make_call(), [Timeout(0.01)])

    done, cut_off = asyncio.run(main())
    assert done == Succeeded("ok")
    assert cut_off.uncertain


@pytest.mark.parametrize(("attempt", "kind"), [(1, Retrying), (3, Failed)])
def test_an_async_function_is_cancelled_at_its_deadline(attempt, kind):
    call = make_call(attempt=attempt, deadline=START + timedelta(seconds=0.01))
    outcome = run_attempt(hangs, call, [])
    assert (type(outcome), type(outcome.error), outcome.uncertain) == (kind, TimeoutError, True)


def test_a_cut_off_stays_uncertain_when_its_error_is_replaced():
    async def fn(call):
        try:
            await hangs(call)
        finally:
            raise Permanent

    assert run_attempt(fn, make_call(), [Timeout(0.01)]).uncertain


def test_a_stray_cancellation_is_a_failure():
    async def fn(call):
        raise asyncio.CancelledError

    assert isinstance(run_attempt(fn, make_call(), []), Retrying)


def test_a_late_sync_function_has_still_succeeded():
    def fn(call):
        call.clock.advance(999)
        return "late"

    assert run_attempt(fn, make_call(), [Timeout(1)]) == Succeeded("late")


def wrapped_timeout():
    error = Permanent()
    error.__cause__ = TimeoutError()
    return error


def fails_before(call, proceed):
    raise OSError


def fails_after(call, proceed):
    with suppress(Exception):
        proceed(call)
    raise OSError


def declines(call, proceed):
    with suppress(KeyError):
        proceed(call)
    raise Permanent


def calls_twice(call, proceed):
    with suppress(OSError):
        proceed(call)
    return proceed(call)


def raises_in_order(*errors):
    left = list(errors)
    return lambda call: raises(left.pop(0))(call)


@pytest.mark.parametrize(
    ("fn", "middleware", "uncertain"),
    [
        (raises(ConnectionResetError()), [], True),
        (raises(KeyError()), [FailOn(OSError)], True),
        (raises(KeyError()), [Recover()], True),
        (raises(wrapped_timeout()), [], True),
        (raises(TimeoutError()), [FailOn(TimeoutError)], True),
        (succeeds, [fails_after], True),
        (succeeds, [declines], True),
        (raises_in_order(OSError(), Permanent()), [calls_twice], True),
        (raises(OSError()), [calls_twice, ThrottleErrors(failures=1)], True),
        (raises(Permanent()), [], False),
        (raises(RetryAfter(1)), [], False),
        (raises(KeyError()), [FailOn(KeyError)], False),
        (raises(KeyError()), [FailOn(KeyError), Recover()], False),
        (raises(KeyError()), [Recover(), FailOn(KeyError)], False),
        (raises(KeyError()), [declines], False),
        (raises(Permanent()), [fails_after], False),
        (succeeds, [fails_before], False),
    ],
)
def test_only_proof_counts_as_nothing_happened(fn, middleware, uncertain):
    assert run_attempt(fn, make_call(), middleware).uncertain is uncertain


def test_cancelled_asks_the_driver():
    assert make_call(is_cancelled=lambda: True).cancelled()
    assert not make_call().cancelled()


def test_reprs_hold_no_data():
    call = make_call(attempt=3)
    failed = run_attempt(raises(OSError("secret")), call, [])
    assert "charge" in repr(call)
    assert "secret" not in repr([call, failed, Succeeded("secret")])


def test_neither_django_nor_an_extra_is_imported():
    code = "import sys, django_statekit.middleware; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"django", "celery", "httpx", "prometheus_client"} & set(modules)
