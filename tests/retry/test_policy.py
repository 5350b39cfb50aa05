import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from django_statekit.retry import (
    Cancelled,
    Constant,
    DeadlineExceeded,
    Permanent,
    RetriesExhausted,
    Retry,
    RetryAfter,
    Throttle,
    Throttled,
)


class Flaky:
    def __init__(self, *errors):
        self.errors = list(errors)
        self.calls = 0

    def __call__(self):
        self.calls += 1
        if self.errors:
            raise self.errors.pop(0)
        return "done"


def by_call(policy, fn):
    return policy.call(fn)


def by_decorator(policy, fn):
    return policy(fn)()


def by_loop(policy, fn):
    for attempt in policy:
        with attempt:
            return fn()
    return None


def by_async_decorator(policy, fn):
    @policy
    async def work():
        return fn()

    return asyncio.run(work())


def by_async_loop(policy, fn):
    async def work():
        async for attempt in policy:
            with attempt:
                value = fn()
        return value

    return asyncio.run(work())


@pytest.fixture(params=[by_call, by_decorator, by_loop, by_async_decorator, by_async_loop])
def run(request, waits):
    return request.param


def test_returns_the_value_after_growing_waits(run, waits):
    assert run(Retry(), Flaky(OSError(), OSError())) == "done"
    assert waits == [1, 2]


def test_exhaustion_is_chained_to_the_last_failure_and_hides_its_text(run, waits):
    last = KeyError("secret")
    with pytest.raises(RetriesExhausted, match="Attempt 3 raised KeyError") as caught:
        run(Retry(), Flaky(OSError(), OSError(), last))
    assert caught.value.__cause__ is last
    assert "secret" not in str(caught.value)
    assert waits == [1, 2]


@pytest.mark.parametrize(
    ("on", "error"),
    [
        (Exception, Permanent()),
        (OSError, KeyError()),
        ((OSError, TypeError), KeyError()),
        (lambda error: error.errno == 1, OSError(2, "gone")),
        (Exception, SystemExit()),
    ],
)
def test_errors_that_are_not_retried_come_out_unchanged(run, waits, on, error):
    with pytest.raises(type(error)) as caught:
        run(Retry(on=on), Flaky(error))
    assert caught.value is error
    assert waits == []


def test_an_error_can_choose_its_wait(run, waits):
    run(Retry(on=OSError), Flaky(RetryAfter(17), OSError()))
    assert waits == [17, 2]


def test_no_wait_runs_past_the_deadline(run, waits):
    errors = [OSError() for _ in range(9)]
    with pytest.raises(DeadlineExceeded) as caught:
        run(Retry(attempts=9, backoff=lambda attempt: 4, deadline=10), Flaky(*errors))
    assert waits == [4, 4]
    assert caught.value.__cause__ is errors[2]


def test_throttle_stops_retries_until_ten_successes_earn_a_token(run):
    policy = Retry(attempts=99, throttle=Throttle())
    failing = Flaky(*[OSError()] * 99)
    with pytest.raises(Throttled) as caught:
        run(policy, failing)
    assert failing.calls == 11
    assert isinstance(caught.value.__cause__, OSError)
    for _ in range(9):
        run(policy, Flaky())
    with pytest.raises(Throttled):
        run(policy, Flaky(OSError()))
    run(policy, Flaky())
    assert run(policy, Flaky(OSError())) == "done"


def test_throttle_holds_no_more_than_its_size():
    throttle = Throttle(2, per_success=1)
    throttle.earn()
    assert [throttle.spend() for _ in range(3)] == [True, True, False]


def test_threads_never_overspend_a_throttle():
    throttle = Throttle(1000)
    with ThreadPoolExecutor(8) as pool:
        spent = pool.map(lambda _: sum(throttle.spend() for _ in range(500)), range(8))
    assert sum(spent) == 1000


def test_a_last_attempt_spends_no_token():
    policy = Retry(attempts=1, throttle=Throttle())
    assert isinstance(policy.decide(OSError(), 1, timedelta(0)), RetriesExhausted)
    assert policy.throttle.tokens == 10


def test_an_absurd_wait_is_cut_to_a_year():
    assert Retry().decide(RetryAfter(1e13), 1, timedelta(0)) == timedelta(days=365)


def test_a_cancelled_policy_calls_nothing(run):
    cancel, fn = threading.Event(), Flaky()
    cancel.set()
    with pytest.raises(Cancelled):
        run(Retry(cancel=cancel), fn)
    assert fn.calls == 0


def test_cancelling_ends_a_wait():
    cancel, error = threading.Event(), OSError()
    threading.Timer(0.02, cancel.set).start()
    with pytest.raises(Cancelled) as caught:
        Retry(backoff=Constant(3600), cancel=cancel).call(Flaky(error))
    assert caught.value.__cause__ is error


def test_cancelling_a_task_is_not_retried():
    started = []

    async def hang():
        started.append(1)
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(Retry(backoff=Constant(0)).acall(hang), 0.02))
    assert started == [1]


def test_arguments_reach_the_function():
    assert Retry().call(dict, [("a", 1)], fn=2) == {"a": 1, "fn": 2}


def test_attempts_are_numbered_from_one(waits):
    fn, numbers = Flaky(OSError()), []
    for attempt in Retry():
        with attempt:
            numbers.append(attempt.number)
            fn()
    assert numbers == [1, 2]


def test_misuse_that_would_never_retry_is_refused():
    def generator():
        yield

    with pytest.raises(TypeError, match="acall"):
        Retry().call(asyncio.sleep, 0)
    with pytest.raises(TypeError, match="not async"):
        asyncio.run(Retry().acall(Flaky()))
    with pytest.raises(TypeError, match="generator"):
        Retry()(generator)
    with pytest.raises(RuntimeError, match="with attempt"):
        list(Retry())


@pytest.mark.parametrize(
    "options",
    [{"attempts": 0}, {"attempts": 2.5}, {"backoff": 5}, {"backoff": Constant}, {"on": [OSError]}],
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Retry(**options)
