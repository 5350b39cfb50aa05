from datetime import timedelta
from decimal import Decimal

import pytest

from django_statekit import ChartError, Executor, Invoke, NeverSettles, State, To, VirtualClock
from django_statekit.middleware import Skip, ThrottleErrors, Unique, chain
from django_statekit.retry import Constant, Permanent, Retry
from tests.charts.helpers import chart, count, explode, failures

ONCE = Retry(attempts=1)
THRICE = Retry(attempts=3, backoff=Constant(10))


def keep(step):
    step.context["got"] = step.payload


class Shop:
    """An executor that is about to charge."""

    def __init__(self, charge, clock=None, **options):
        self.refunds = []
        defaults = {
            "retry": THRICE,
            "timeout": 30,
            "on_done": To("paid", do=keep),
            "on_error": To("failed", do=keep),
            "compensate": self.refunds.append,
        }
        invoke = Invoke(charge, name="charge", **(defaults | options))
        on = {"cancel": "cart", "count": To(do=count)}
        states = {
            "cart": State(on={"pay": "charging"}),
            "charging": State(invoke=invoke, on=on, entry=count, after={3600: "cart"}),
            "paid": State(),
            "failed": State(),
        }
        self.clock = clock or VirtualClock()
        self.executor = Executor(chart(states, context={"n": 0}), clock=self.clock)
        self.executor.send("pay", Decimal("1.50"))

    def after(self, seconds):
        self.clock.advance(seconds)
        return self.executor.snapshot.value

    @property
    def got(self):
        return self.executor.snapshot.context["got"]

    @property
    def refunded(self):
        return [call.result for call in self.refunds]


async def echo(call):
    return call.payload


@pytest.mark.parametrize("charge", [lambda call: call.payload, echo])
def test_a_result_takes_on_done_when_the_clock_runs(charge):
    shop = Shop(charge)
    assert shop.executor.snapshot.value == "charging"
    assert (shop.after(0), shop.got, shop.refunds) == ("paid", Decimal("1.50"), [])


def test_every_attempt_gets_the_same_key_and_fresh_values():
    seen = []

    def charge(call):
        waited = (call.clock() - call.started_at).seconds
        seen.append((call.attempt, waited, call.context.pop("n"), call.input.pop(), call.key))
        raise OSError("down")

    shop = Shop(charge, input=["x"])
    shop.executor.send("count")
    assert (shop.after(19), shop.after(1)) == ("charging", "failed")
    assert seen == [(n + 1, n * 10, 1, "x", seen[0][-1]) for n in range(3)]
    assert shop.got == {"type": "OSError", "message": "down", "uncertain": True}
    assert shop.refunded == [None]


def test_a_failure_that_nothing_handles_is_visible():
    shop = Shop(explode, on_error=())
    assert shop.after(600) == "charging"
    assert failures(shop.executor) == [("invocation", ZeroDivisionError)]


def test_leaving_cancels_what_has_not_started():
    calls = []
    shop = Shop(calls.append)
    shop.executor.send("cancel")
    assert (shop.after(600), calls, shop.refunds) == ("cart", [], [])


def test_a_late_result_is_compensated_with_the_same_key_and_its_own_retries():
    seen = []

    def charge(call):
        shop.executor.send("cancel")
        seen.append((call.key, call.cancelled()))
        return Decimal(7)

    def refund(call):
        seen.append((call.key, call.cancelled(), call.attempt, call.result))
        explode()

    shop = Shop(charge, compensate=refund)
    assert shop.after(600) == "cart"
    key = seen[0][0]
    assert seen == [(key, True), *((key, False, n, Decimal(7)) for n in (1, 2, 3))]
    assert failures(shop.executor) == [("compensation", ZeroDivisionError)]


def test_a_result_does_not_reach_a_later_visit():
    def charge(call):
        if call.payload:
            shop.executor.send("cancel")
            shop.executor.send("pay")
        return "first" if call.payload else "second"

    shop = Shop(charge)
    assert (shop.after(0), shop.got, shop.refunded) == ("paid", "second", ["first"])


def test_a_raising_on_done_never_repeats_the_call_and_leaving_compensates():
    calls = []
    shop = Shop(lambda call: calls.append(call) or "receipt", on_done=To("paid", do=explode))
    assert (shop.after(600), shop.refunds) == ("charging", [])
    assert failures(shop.executor) == [("invocation", ZeroDivisionError)]
    assert (shop.after(3600), len(calls), shop.refunded) == ("cart", 1, ["receipt"])


def test_a_raising_on_done_is_tried_again_without_another_call():
    calls, divisors = [], [0, 0, 1]
    shop = Shop(calls.append, on_done=To("paid", do=lambda step: 1 / divisors.pop(0)))
    assert (shop.after(2), shop.after(1), len(calls)) == ("charging", "paid", 1)


def test_discarding_a_failed_invocation_compensates_it_and_a_resumed_executor_leaves_it():
    shop = Shop(explode, on_error=())
    shop.after(600)
    shop.executor.discard_failed()
    assert (shop.after(0), shop.refunded) == ("charging", [None])
    assert not shop.executor.snapshot.invocations


def test_retrying_a_job_whose_unique_key_has_been_taken_fails_again():
    unique = [Unique(lambda call: "one")]
    first = Shop(explode, retry=ONCE, middleware=unique, on_error=())
    first.after(0)
    Shop(explode, first.clock, middleware=unique)
    first.executor.retry_failed()
    first.after(0)
    assert [type(failure.error).__name__ for failure in first.executor.failures] == [
        "ZeroDivisionError",
        "DuplicateJob",
    ]


def test_the_late_twin_of_an_applied_success_compensates_nothing():
    def charge(call):
        if call.attempt == 1:
            shop.clock.advance(100)
        return call.attempt

    shop = Shop(charge)
    assert (shop.after(600), shop.got, shop.refunds) == ("paid", 2, [])


def test_a_failure_after_an_uncertain_attempt_compensates():
    def charge(call):
        if call.attempt > 1:
            raise Permanent
        raise ConnectionResetError

    shop = Shop(charge)
    assert (shop.after(600), shop.got["type"], shop.refunded) == ("failed", "Permanent", [None])


@pytest.mark.parametrize(("retry", "error"), [(ONCE, "LeaseExpired"), (THRICE, "Permanent")])
def test_a_success_after_the_timeout_reaches_the_compensation(retry, error):
    def charge(call):
        if call.attempt > 1:
            raise Permanent
        shop.clock.advance(31)
        return "late"

    shop = Shop(charge, retry=retry)
    assert (shop.after(600), shop.got["type"], shop.refunded) == ("failed", error, [None, "late"])


def test_a_result_that_cannot_be_stored_fails_and_compensates():
    shop = Shop(lambda call: object())
    assert (shop.after(0), shop.got["type"], shop.refunded) == ("failed", "Unstorable", [None])


def test_an_open_circuit_is_shared_and_spends_no_attempt():
    circuit = [ThrottleErrors(failures=1, cooldown=60)]
    first = Shop(explode, retry=ONCE, middleware=circuit)
    second = Shop(lambda call: call.attempt, first.clock, retry=ONCE, middleware=circuit)
    assert (second.after(59), second.after(1), second.got) == ("charging", "paid", 1)


def test_a_machine_takes_a_chain_and_checks_it_even_with_nothing_to_invoke():
    states = {"a": State(invoke=Invoke(explode, Retry(1), on_done="b")), "b": State()}
    executor = Executor(chart(states, middleware=chain(Skip())), clock=(clock := VirtualClock()))
    clock.advance(0)
    assert executor.snapshot.value == "b"
    with pytest.raises(ChartError, match="more than one Unique"):
        chart({"a": State()}, middleware=[Unique(id), Unique(id)])


def test_unique_refuses_a_second_live_job_until_the_first_ends():
    unique = [Unique(lambda call: call.payload)]
    first = Shop(explode, middleware=unique)
    second = Shop(echo, first.clock, middleware=unique)
    assert (second.after(0), second.got["type"]) == ("failed", "DuplicateJob")
    first.executor.send("cancel")
    assert Shop(echo, first.clock, middleware=unique).after(0) == "paid"


def test_a_resumed_executor_runs_the_pending_invocation():
    shop = Shop(echo)
    shop.executor.stop()
    resumed = Executor(shop.executor.machine, shop.executor.snapshot, shop.clock)
    assert (shop.after(0), resumed.snapshot.context["got"]) == ("charging", Decimal("1.50"))


def test_an_invocation_loop_without_delay_is_an_error():
    with pytest.raises(NeverSettles):
        Shop(lambda call: None, on_done="charging").after(0)


def speaker():
    return chart({"a": State(on={"say": To(do=lambda step: step.emit("said", step.payload))})})


def test_outputs_are_retried_in_order_and_delay_no_other_listener():
    machine, clock, slow, quick = speaker(), VirtualClock(), [], []
    machine.on_output("said", name="quick")(lambda call: quick.append(call.payload) or object())

    @machine.on_output("said", retry=THRICE)
    def flaky(call):
        slow.append(call.payload)
        if call.payload == 0:
            explode()

    executor = Executor(machine, clock=clock)
    for n in range(1500):
        executor.send("say", n)
    clock.advance(0)
    assert (slow, quick) == ([0], list(range(1500)))
    clock.advance(timedelta(seconds=20))
    assert slow == [0, 0, 0]
    executor.discard_failed()
    clock.advance(0)
    assert slow == [0, 0, *range(1500)]
    assert failures(executor) == [("output", ZeroDivisionError)]


@pytest.mark.parametrize("virtual", [True, False])
def test_stop_delivers_what_was_emitted_and_reports_what_it_cannot(virtual):
    machine, heard = speaker(), []
    machine.on_output("said")(lambda call: heard.append(1 / call.payload))
    with Executor(machine, clock=VirtualClock() if virtual else None) as executor:
        for n in (1, 0, 2):
            executor.send("say", n)
    assert heard == [1, 0.5]
    assert failures(executor) == [("output", ZeroDivisionError)]


def resumed(executor, clock):
    executor.stop()
    machine = executor.machine
    return Executor(machine, machine.load(machine.dump(executor.snapshot)), clock)


def test_a_resumed_call_keeps_its_key_and_a_new_visit_does_not():
    keys = []
    shop = Shop(lambda call: keys.append(call.key) or explode())
    shop.after(0)
    for _ in range(2):
        shop.executor = resumed(shop.executor, shop.clock)
        shop.after(0)
    assert keys == [keys[0]] * 3
    machine, snapshot = shop.executor.machine, shop.executor.snapshot
    shop.executor.stop()
    for event in ("cancel", "pay"):
        snapshot = machine.transition(snapshot, event).snapshot
    shop.executor = Executor(machine, snapshot, shop.clock)
    shop.after(0)
    assert keys[3] != keys[0]


def test_a_resumed_call_that_is_cancelled_is_compensated_under_its_key():
    keys = []
    shop = Shop(lambda call: keys.append(call.key) or explode())
    shop.after(0)
    shop.executor = resumed(shop.executor, shop.clock)
    shop.executor.send("cancel")
    shop.after(0)
    assert [call.key for call in shop.refunds] == keys
