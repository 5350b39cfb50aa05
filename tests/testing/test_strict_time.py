from datetime import timedelta

import pytest
from django.db import DatabaseError, connection

from django_statekit import Executor, Final, Invoke, Machine, State, To
from django_statekit.middleware import FailOn, Recover
from django_statekit.recipes import request, saga
from django_statekit.retry import Constant, Permanent, Retry, RetryAfter
from django_statekit.testing import virtual_time
from tests.app.models import Thing
from tests.helpers import fresh


def typo(given):
    return given.instance.totl


def charge(call):
    raise AssertionError("The real gateway was called.")


def refund(call):
    raise AssertionError("The real gateway was called.")


def raises(error):
    def function(call):
        raise error

    return function


def chart(**first):
    return Machine("m", initial="a", states={"a": State(**first), "b": State(), "c": Final()})


def invoking(fn, **options):
    return chart(invoke=Invoke(fn, on_done="b", on_error="c", name="work", **options))


def with_listener(fn):
    machine = chart(entry=lambda step: step.emit("hello"))
    machine.on_output("hello")(fn)
    return machine


FAULTY = {
    "call": lambda: invoking(typo),
    "recovered call": lambda: invoking(typo, middleware=[Recover()]),
    "call that is not retried": lambda: invoking(typo, retry=Retry(on=OSError)),
    "middleware": lambda: invoking(id, middleware=[lambda call, proceed: typo(call)]),
    "compensation": lambda: invoking(raises(ConnectionError()), compensate=typo),
    "listener": lambda: with_listener(typo),
    "timer's guard": lambda: chart(after={5: To("b", guard=typo)}),
    "timer's action": lambda: chart(after={5: To("b", do=typo)}),
    "result's action": lambda: chart(invoke=Invoke(id, on_done=To("b", do=typo))),
    "deferred event's action": lambda: Machine(
        "m",
        initial="a",
        states={
            "a": State(entry=lambda step: step.raise_event("go"), defer=["go"], after={5: "b"}),
            "b": State(on={"go": To(do=typo)}),
        },
    ),
    "message's action": lambda: chart(
        entry=lambda step: step.send_to(step.instance, "go"), on={"go": To("b", do=typo)}
    ),
}


@pytest.mark.parametrize("where", FAULTY)
def test_an_error_comes_out_of_advance_once(mount, where):
    mount(FAULTY[where]())
    with virtual_time(strict=True, expected=ConnectionError) as clock:
        start = clock.now()
        Thing.objects.create()
        with pytest.raises(AttributeError, match="totl") as caught:
            clock.advance(timedelta(days=1))
    assert clock.errors[-1] is caught.value
    assert "expected=[AttributeError]" in caught.value.__notes__[0]
    assert clock.now() - start <= timedelta(seconds=5)


@pytest.mark.parametrize("where", FAULTY)
def test_without_strict_it_is_only_listed(mount, where):
    mount(FAULTY[where]())
    with virtual_time() as clock:
        Thing.objects.create()
        clock.advance(timedelta(days=1))
    assert isinstance(clock.errors[-1], AttributeError)


@pytest.mark.parametrize(
    ("error", "middleware", "expected", "count"),
    [
        (Permanent(), [], (), 1),
        (RetryAfter(1), [], (), 3),
        (KeyError(), [FailOn(KeyError)], (), 1),
        (ConnectionError(), [], [OSError, KeyError], 3),
        (ConnectionError(), [Recover()], ConnectionError, 3),
    ],
)
def test_deliberate_and_expected_errors_take_their_course(
    mount, error, middleware, expected, count
):
    mount(invoking(raises(error), middleware=middleware))
    with virtual_time(strict=True, expected=expected) as clock:
        row = Thing.objects.create()
        clock.advance(60)
    assert (fresh(row).state, clock.errors) == ("c", [error] * count)


def test_the_clock_goes_on_after_an_error_and_the_job_is_retried(mount):
    mount(invoking(lambda call: 1 / (call.attempt - 1), retry=Retry(backoff=Constant(10))))
    with virtual_time(strict=True) as clock:
        row = Thing.objects.create()
        with pytest.raises(ZeroDivisionError):
            clock.advance(60)
        assert "ZeroDivisionError" in row.state_machine.jobs().get().last_error
        clock.advance(10)
    assert fresh(row).state == "b"


def test_a_result_that_cannot_be_stored_is_an_error(mount):
    mount(invoking(lambda call: object()))
    with virtual_time(strict=True) as clock:
        Thing.objects.create()
        with pytest.raises(ValueError, match="cannot be stored"):
            clock.advance(0)


def test_a_failed_query_is_not_hidden_by_the_transaction_that_it_broke(mount):
    mount(invoking(lambda call: connection.cursor().execute("SELECT * FROM nowhere")))
    with virtual_time(strict=True) as clock:
        Thing.objects.create()
        with pytest.raises(DatabaseError, match="nowhere"):
            clock.advance(0)


def test_an_error_in_a_timer_that_a_send_fired_comes_out_of_the_block(mount):
    mount(chart(after={0: To("b", do=typo)}, on={"go": "c"}))
    with pytest.raises(AttributeError, match="totl"), virtual_time(strict=True):
        Thing.objects.create().send("go")


@pytest.mark.parametrize("where", ["call", "timer's action", "deferred event's action"])
def test_an_executor_on_the_clock_is_strict_too(db, where):
    with virtual_time(strict=True) as clock:
        Executor(FAULTY[where](), clock=clock)
        with pytest.raises(AttributeError, match="totl"):
            clock.advance(5)


def test_calls_replaces_invocations_compensations_and_listeners(mount):
    seen = []
    machine = chart(
        entry=lambda step: step.emit("hello"),
        invoke=Invoke(charge, on_error="c", compensate=refund, retry=Retry(attempts=1)),
    )
    machine.on_output("hello")(typo)
    mount(machine)
    calls = {charge: raises(TimeoutError()), refund: seen.append, typo: seen.append}
    with virtual_time(strict=True, expected=TimeoutError, calls=calls) as clock:
        Thing.objects.create()
        clock.advance(0)
    assert sorted(call.name for call in seen) == ["charge", "typo"]


def test_a_fake_runs_inside_the_middleware_and_may_be_async(mount):
    async def fake(call):
        return "ch_1"

    mount(invoking(charge, middleware=[lambda call, proceed: proceed(call).upper()]))
    with virtual_time(strict=True, calls={charge: fake}) as clock:
        row = Thing.objects.create()
        clock.advance(0)
    assert fresh(row).state_machine.history().last().payload == "CH_1"


def test_a_fake_lasts_for_its_block_and_the_blocks_inside(mount):
    mount(invoking(charge))
    with virtual_time(calls={charge: id}), virtual_time(strict=True) as inner:
        row = Thing.objects.create()
        inner.advance(0)
    assert fresh(row).state == "b"
    with virtual_time(strict=True) as clock:
        Thing.objects.create()
        with pytest.raises(AssertionError, match="real gateway"):
            clock.advance(0)


def test_calls_reaches_the_functions_of_a_saga(mount):
    keys = []
    mount(saga([("pay", charge, refund), ("book", raises(Permanent()))]))
    fakes = dict.fromkeys([charge, refund], lambda call: keys.append(call.key))
    with virtual_time(strict=True, calls=fakes) as clock:
        (row := Thing.objects.create()).send("start")
        clock.advance(0)
    assert fresh(row).state == "failed"
    assert keys == [f"{row.state_machine.snapshot.context.id}-pay"] * 2


def test_calls_reaches_the_function_of_a_request(mount):
    mount(request(invoke=charge))
    with virtual_time(strict=True, calls={charge: lambda call: call.payload}) as clock:
        (row := Thing.objects.create()).send("fetch", 7)
        clock.advance(0)
    assert fresh(row).state_machine.snapshot.context.data == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calls": {refund: id}}, "cannot replace refund: no model's chart .*charge"),
        ({"calls": {"shop.charts.charge": id}}, "cannot replace 'shop.charts.charge'"),
        ({"calls": {charge: "ch_1"}}, "such as lambda call: 'ch_1'"),
        ({"expected": "KeyError"}, "Give an Exception class"),
        ({"expected": [KeyError()]}, "Give an Exception class"),
    ],
)
def test_bad_options_are_refused(mount, options, message):
    mount(invoking(charge))
    with pytest.raises((TypeError, ValueError), match=message), virtual_time(**options):
        pass
