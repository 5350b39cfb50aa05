import sys
from decimal import Decimal
from fractions import Fraction
from typing import Any

import pytest

from django_statekit import (
    ChartError,
    Event,
    EventRefused,
    Executor,
    Final,
    Invoke,
    NeverSettles,
    Parallel,
    State,
    To,
    Unstorable,
    VirtualClock,
)
from django_statekit.charts import configuration, limits

from .helpers import after, chart, count


def nested(depth):
    state = State(on={"go": To()})
    for _ in range(depth - 1):
        state = State(initial="s", states={"s": state})
    return chart({"s": state})


def test_depth():
    assert after(nested(limits.CHART_DEPTH), "go").value.count("s") == limits.CHART_DEPTH
    with pytest.raises(ChartError, match="limit of 64"):
        nested(limits.CHART_DEPTH + 1)


def test_number_of_states(monkeypatch):
    monkeypatch.setattr(limits, "CHART_STATES", 50)
    assert after(chart({f"s{n}": State() for n in range(50)})).value == "s0"
    with pytest.raises(ChartError, match="limit of 50"):
        chart({f"s{n}": State() for n in range(51)})


def test_length_of_a_name():
    name = "s" * limits.NAME_LENGTH
    assert after(chart({name: State()})).value == name
    with pytest.raises(ChartError, match="limit of 200"):
        chart({name + "s": State()})


def test_size_and_depth_of_a_payload():
    machine = chart({"a": State(on={"go": To()})})
    machine.transition(after(machine), "go", "x" * (limits.PAYLOAD_SIZE - 2))
    circular, doubling = [], []
    circular.append(circular)
    for _ in range(23):
        doubling = [doubling, doubling]
    cases = [("x" * limits.PAYLOAD_SIZE, "256 KiB"), (circular, "of 24"), (doubling, "256 KiB")]
    for payload, words in cases:
        with pytest.raises(EventRefused, match=words):
            machine.transition(after(machine), "go", payload)


def test_size_of_a_context():
    fill = To(do=lambda step: step.context.update(text="x" * limits.CONTEXT_SIZE))
    machine = chart({"a": State(on={"go": fill})})
    with pytest.raises(Unstorable, match="1024 KiB"):
        machine.dump(after(machine, "go"))
    executor = Executor(machine)
    with pytest.raises(Unstorable, match="1024 KiB"):
        executor.send("go")
    assert executor.snapshot.context == {}


def test_steps_per_event():
    def counting_to(end):
        loop = To("a", guard=lambda step: step.context["n"] < end, do=count)
        return chart({"a": State(always=loop)}, context={"n": 0})

    assert after(counting_to(limits.STEPS_PER_EVENT)).context == {"n": limits.STEPS_PER_EVENT}
    with pytest.raises(NeverSettles):
        after(counting_to(limits.STEPS_PER_EVENT + 1))


def test_a_loop_is_named_without_the_way_into_it():
    states = {"way in": State(always="a"), "a": State(always="b"), "b": State(always="a")}
    with pytest.raises(NeverSettles, match=r'through "[ab]", "[ab]"\.'):
        after(chart(states))


@pytest.mark.parametrize("fan", [1, 2, 500])
def test_an_event_that_raises_itself(fan):
    again = To(do=[lambda step: step.raise_event("go")] * fan)
    with pytest.raises(NeverSettles, match='"a"'):
        after(chart({"a": State(on={"go": again})}), "go")


@pytest.mark.parametrize(
    "send",
    [lambda s: s.raise_event("x"), lambda s: s.emit("x"), lambda s: s.send_to(object, "x")],
)
def test_an_action_that_never_stops_sending(send):
    def endless(step):
        while True:
            send(step)

    with pytest.raises(NeverSettles, match="limit of 100,000"):
        after(chart({"a": State(entry=endless)}))


def regions(size, to):
    first = State(on={"go": to}, after={60: "z"})
    each = State(initial="a", states={"a": first, "z": Final()})
    every = Parallel(states={f"r{n}": each for n in range(size)}, on_done="over")
    return chart({"p": every, "over": State()})


def test_done_events_that_nothing_handles_are_not_steps():
    assert after(regions(2 * limits.STEPS_PER_EVENT, "z"), "go").value == "over"


@pytest.mark.parametrize("to", ["z", "#over", To("z", guard=bool)])
def test_ten_times_the_regions_take_about_ten_times_the_calls(to):
    def calls(size):
        made = []
        sys.setprofile(lambda *event: made.append(None))
        try:
            assert after(regions(size, to), "go").value == "over"
        finally:
            sys.setprofile(None)
        return len(made)

    assert calls(500) < 13 * calls(50)


def test_the_cache_of_configurations_is_bounded(monkeypatch):
    monkeypatch.setattr(configuration, "_CACHE_WEIGHT", 200)
    machine = chart({f"s{n}": State(on={"go": f"s{(n + 1) % 100}"}) for n in range(100)})
    assert after(machine, *["go"] * 250).value == "s50"
    assert len(machine.configurations._by_value) <= 10


@pytest.mark.parametrize("declared", [None, int, Any, float, Decimal, Fraction, dict[int, int]])
@pytest.mark.parametrize("wrap", [int, lambda n: {-n: 1}, Fraction], ids=["int", "key", "fraction"])
def test_digits_of_an_integer_in_a_payload(declared, wrap):
    machine = chart({"a": State(on={"go": "a"})}, events={"go": Event(payload=declared)})
    with pytest.raises(EventRefused) as refused:
        machine.transition(after(machine), "go", wrap(10**5000))
    assert refused.value.code == "invalid_payload"


@pytest.mark.parametrize(
    "keep", [lambda s: s.context.update(n=10**5000), lambda s: s.emit("x", [10**5000])]
)
def test_digits_of_an_integer_in_a_context_or_output(keep):
    with pytest.raises(Unstorable, match="4,300 digits"):
        Executor(chart({"a": State(on={"go": To(do=keep)})}, context={"n": 0})).send("go")


def test_digits_of_an_integer_in_a_result():
    keep = To(do=lambda step: step.context.update(step.payload))
    machine = chart({"a": State(invoke=Invoke(lambda call: 10**5000, on_error=keep))})
    clock = VirtualClock()
    executor = Executor(machine, clock=clock)
    clock.advance(1)
    assert "4,300 digits" in executor.snapshot.context["message"]
