import logging
from dataclasses import replace
from datetime import timedelta
from unittest.mock import Mock

import pytest

from django_statekit.middleware import (
    Crashed,
    Failed,
    FailOn,
    Logging,
    MemoryCircuitStore,
    Placement,
    Postponed,
    Recover,
    Retrying,
    Route,
    Skip,
    Succeeded,
    ThrottleErrors,
    Timeout,
    Unique,
    chain,
    check_middleware,
    placement,
    run_attempt,
)
from django_statekit.retry import DeadlineExceeded, Permanent, Retry, RetryAfter, Throttle

from .calls import START, make_call, raises, succeeds

fails = raises(OSError("secret"))


def test_the_first_listed_is_outermost():
    def tag(name):
        return lambda call, proceed: f"{name}({proceed(call)})"

    middleware = [tag("a"), chain(tag("b"), Route("q"), chain(tag("c"))), tag("d")]
    assert run_attempt(succeeds, make_call(), middleware) == Succeeded("a(b(c(d(ok))))")


@pytest.mark.parametrize(("limit", "seconds"), [(5, 5), (10**12, 300)])
def test_timeout_only_shortens_the_deadline(limit, seconds):
    outcome = run_attempt(lambda call: call.deadline, make_call(), [Timeout(limit)])
    assert outcome.value == START + timedelta(seconds=seconds)


def test_skip():
    skip = Skip(lambda call: call.payload == "free", result=0)
    assert run_attempt(fails, make_call(payload="free"), [skip]) == Succeeded(0)
    assert run_attempt(succeeds, make_call(), [skip]) == Succeeded("ok")
    assert run_attempt(fails, make_call(), [Skip()]) == Succeeded(None)


def test_fail_on_keeps_the_error():
    error = KeyError()
    assert run_attempt(raises(error), make_call(), [FailOn(LookupError)]) == Failed(error)
    assert isinstance(run_attempt(fails, make_call(), [FailOn(LookupError)]), Retrying)


def test_recover_types_and_records_a_crash(caplog):
    outcome = run_attempt(fails, make_call(), [Recover()])
    assert (type(outcome.error), type(outcome.error.__cause__)) == (Crashed, OSError)
    assert caplog.messages == ["order charge crashed with OSError."]


@pytest.mark.parametrize("error", [KeyError(), Permanent(), RetryAfter(1), TimeoutError()])
def test_recover_leaves_expected_errors_alone(error):
    assert run_attempt(raises(error), make_call(), [Recover(KeyError)]).error is error


def test_recover_never_changes_what_is_retried():
    assert isinstance(run_attempt(fails, make_call(retry=Retry(on=OSError)), [Recover()]), Retrying)
    assert isinstance(run_attempt(fails, make_call(), [Recover(), FailOn(OSError)]), Failed)
    assert isinstance(run_attempt(fails, make_call(), [FailOn(OSError), Recover()]), Failed)


@pytest.mark.parametrize(
    ("fn", "attempt", "outer", "level", "ending"),
    [
        (succeeds, 1, [], "INFO", "succeeded"),
        (fails, 2, [], "WARNING", "raised OSError, retrying in 2s"),
        (fails, 3, [], "ERROR", "raised OSError, giving up: RetriesExhausted"),
        (fails, 1, [FailOn(OSError)], "ERROR", "raised OSError, giving up: permanent"),
    ],
)
def test_logging_reports_the_real_outcome(caplog, fn, attempt, outer, level, ending):
    def slow(call, proceed):
        call.clock.advance(1.5)
        return proceed(call)

    caplog.set_level(logging.INFO)
    run_attempt(fn, make_call(attempt=attempt), [*outer, Logging(), slow])
    (record,) = caplog.records
    assert record.levelname == level
    assert record.message == f"order charge: attempt {attempt} of 3 {ending} (1.500s)"
    assert (record.attempt, record.duration, record.permanent) == (attempt, 1.5, bool(outer))
    assert "secret" not in repr(vars(record))


def test_a_logger_may_be_given_by_name(caplog):
    run_attempt(fails, make_call(), [Logging("shop")])
    assert [record.name for record in caplog.records] == ["shop"]


def test_tracebacks_are_opt_in(caplog):
    run_attempt(fails, make_call(), [Logging(tracebacks=True)])
    assert "OSError: secret" in caplog.text


def test_logging_spends_no_throttle_token():
    call = make_call(retry=Retry(throttle=Throttle()))
    run_attempt(fails, call, [Logging()])
    assert call.retry.throttle.tokens == 9


def test_a_circuit_opens_cools_down_and_closes():
    call, circuit, called = make_call(), [Recover(OSError), ThrottleErrors(2, 30)], []
    for fn in (fails, succeeds, fails, fails):
        assert not isinstance(run_attempt(fn, call, circuit), Postponed)
    call.clock.advance(10)
    assert run_attempt(called.append, call, circuit) == Postponed(timedelta(seconds=20))
    assert called == []
    assert run_attempt(succeeds, replace(call, name="other"), circuit) == Succeeded("ok")

    call.clock.advance(20)
    assert isinstance(run_attempt(fails, call, circuit), Retrying)
    assert run_attempt(succeeds, call, circuit) == Postponed(timedelta(seconds=30))

    call.clock.advance(30)
    for fn in (succeeds, fails, succeeds):
        assert not isinstance(run_attempt(fn, call, circuit), Postponed)


def test_a_circuit_takes_its_own_key_and_store():
    store = MemoryCircuitStore()
    circuit = [ThrottleErrors(1, key=lambda call: call.payload, store=store)]
    run_attempt(fails, make_call(payload="visa"), circuit)
    assert isinstance(run_attempt(succeeds, make_call(payload="visa"), circuit), Postponed)
    assert run_attempt(succeeds, make_call(payload="amex"), circuit) == Succeeded("ok")


def test_a_straggling_success_does_not_end_a_cool_down():
    call, circuit = make_call(), [ThrottleErrors(1)]
    run_attempt(lambda _: run_attempt(fails, call, circuit), call, circuit)
    assert isinstance(run_attempt(succeeds, call, circuit), Postponed)


@pytest.mark.parametrize("error", [Permanent(), KeyError(), ValueError()])
def test_permanent_and_unlisted_errors_open_no_circuit(error):
    call = make_call()
    circuit = [ThrottleErrors(1, on=(Permanent, KeyError)), FailOn(KeyError)]
    run_attempt(raises(error), call, circuit)
    assert run_attempt(succeeds, call, circuit) == Succeeded("ok")


def test_a_circuit_cannot_postpone_past_the_overall_deadline():
    call, circuit = make_call(retry=Retry(deadline=10)), [ThrottleErrors(1, 30)]
    run_attempt(fails, call, circuit)
    assert isinstance(run_attempt(succeeds, call, circuit).error, DeadlineExceeded)


def test_a_broken_store_changes_no_outcome(caplog):
    down = Mock(side_effect=RuntimeError)
    call = make_call(circuits=Mock(open_until=down, record_failure=down, record_success=down))
    assert run_attempt(succeeds, call, [ThrottleErrors()]) == Succeeded("ok")
    assert isinstance(run_attempt(fails, call, [ThrottleErrors()]).error, OSError)
    assert "circuit store raised RuntimeError" in caplog.text


def test_placement():
    call = make_call(payload=0)
    nested = chain(Route(lambda call: call.name), Unique(lambda call: call.payload))
    assert placement([Logging()], call) == Placement(None, None)
    assert placement([Route("outer"), nested], call) == Placement("charge", "0")
    silent = [Route(lambda call: None), Unique(lambda call: None)]
    assert placement([Route("outer"), *silent], call) == Placement("outer", None)


async def async_middleware(call, proceed):
    return proceed(call)


@pytest.mark.parametrize(
    ("middleware", "message"),
    [
        ([Unique(str), chain(chain(Unique(str)))], "more than one Unique"),
        (["shop.log"], "'shop.log' is not callable"),
        ([Logging], r"Logging\(...\)"),
        ([async_middleware], "is async"),
        ([lambda proceed: proceed], "wrong arguments"),
        (Logging(), "given as a list"),
    ],
)
def test_lists_that_cannot_run_are_refused(middleware, message):
    with pytest.raises(ValueError, match=message):
        check_middleware(middleware)


def test_chain_refuses_two_uniques():
    with pytest.raises(ValueError, match="more than one Unique"):
        chain(Unique(str), Unique(str))
