"""The real clock. Waits are generous upper bounds, never measurements."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import pytest

from django_statekit import Executor, Invoke, NeverSettles, State, To
from django_statekit.retry import Constant, Retry
from tests.charts.helpers import chart, count, failures

PATIENCE = 20


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "statekit-executor"]


@pytest.fixture(autouse=True)
def eager_switching_and_no_thread_left():
    interval, before = sys.getswitchinterval(), set(threads())
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
    assert set(threads()) <= before


def watched(machine):
    values = Queue()
    executor = Executor(machine, on_update=lambda event, old, new: values.put(new.value))
    return executor, lambda: values.get(timeout=PATIENCE)


def test_no_thread_exists_until_a_timer_needs_one():
    states = {"a": State(on={"go": "b"}), "b": State(after={3600: "a"})}
    before = set(threads())
    with Executor(chart(states)) as executor:
        assert not set(threads()) - before
        executor.send("go")
        assert len(set(threads()) - before) == 1


def test_threads_that_cross_two_executors_lose_nothing_and_keep_the_order():
    heard = {0: [], 1: []}

    def relay(step):
        step.send_to(pair[1 - step.instance], "hear", step.context["n"])

    hear = To(do=lambda step: heard[step.instance].append(step.payload))
    machine = chart({"a": State(on={"go": To(do=[count, relay]), "hear": hear})}, context={"n": 0})
    pair = [Executor(machine, instance=n) for n in (0, 1)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: [pair[n % 2].send("go") for _ in range(250)], range(8)))
    assert heard[0] == heard[1] == list(range(1, 1001))


def test_a_slow_call_delays_no_send_or_timer_and_is_compensated():
    started, release, refunds = threading.Event(), threading.Event(), []

    def charge(call):
        started.set()
        release.wait(PATIENCE)
        return call.cancelled()

    invoke = Invoke(charge, compensate=lambda call: refunds.append(call.result))
    states = {
        "a": State(invoke=invoke, on={"go": "b"}),
        "b": State(after={0.01: "c"}),
        "c": State(),
    }
    executor, next_value = watched(chart(states))
    with executor:
        assert started.wait(PATIENCE)
        executor.send("go")
        assert (next_value(), next_value(), refunds) == ("b", "c", [])
        release.set()
    assert refunds == [True]


def test_a_call_past_its_timeout_is_retried_beside_it():
    release = threading.Event()

    def charge(call):
        return call.attempt > 1 or release.wait(PATIENCE)

    retry = Retry(attempts=100, backoff=Constant(0))
    invoke = Invoke(charge, retry=retry, timeout=0.05, on_done="b")
    executor, next_value = watched(chart({"a": State(invoke=invoke), "b": State()}))
    with executor:
        assert next_value() == "b"
        release.set()


def test_a_listener_may_stop_its_executor():
    stopped = threading.Event()
    states = {"a": State(on={"go": "b"}), "b": State(after={0.01: "c"}), "c": State(after={9: "a"})}

    def on_update(event, old, new):
        if new.value == "c":
            executor.stop()
            stopped.set()

    with Executor(chart(states), on_update=on_update) as executor:
        executor.send("go")
        assert stopped.wait(PATIENCE)
    assert executor.snapshot.value == "c"


def test_a_timer_loop_without_delay_ends():
    looping = threading.Event()
    with Executor(chart({"a": State(after={0: "a"})}), on_update=lambda *_: looping.set()) as ex:
        assert looping.wait(PATIENCE)
    assert failures(ex) == [("timer", NeverSettles)]
