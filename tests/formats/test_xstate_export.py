import json
import random
from datetime import UTC, datetime

import pytest

from django_statekit import ChartError, EventRefused, Invoke, Machine, Parallel, State, To

from .drawn import awkward, microwave, order
from .test_xstate import REVIEW, review

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def read_back(machine):
    config = machine.to_xstate()
    assert json.loads(json.dumps(config, allow_nan=False)) == config
    return Machine.from_xstate(json.dumps(config), **machine.xstate_options())


def walk(machine, events, seed):
    choose = random.Random(seed).choice
    result = machine.start(now=NOW)
    for _ in range(25):
        now = result.snapshot
        yield now.value, now.context, now.pending_timers(), [n.path for n in result.entered]
        timers = [name for _, name in now.pending_timers()]
        move = choose([*events, *timers, *now.invocations])
        if move in timers:
            result = machine.fire(now, move, now=NOW)
        elif move in now.invocations:
            result = machine.finish(now, move, None, failed=choose([True, False]), now=NOW)
        else:
            try:
                result = machine.transition(now, move, 100, now=NOW)
            except EventRefused:
                continue


@pytest.mark.parametrize("machine", [order, microwave, awkward, review()], ids=repr)
def test_an_export_behaves_the_same_when_read_back(machine):
    twin = read_back(machine)
    assert twin.to_xstate() == machine.to_xstate()
    assert twin.events == machine.events
    for seed in range(20):
        assert list(walk(twin, machine.events, seed)) == list(walk(machine, machine.events, seed))


def test_the_export_is_in_the_terms_of_xstate_5():
    states = order.to_xstate()["states"]
    assert states["cart"]["on"] == {
        "checkout": [{"target": "awaiting_payment", "guard": "has_items"}]
    }
    assert states["awaiting_payment"]["after"] == {"1800000": [{"target": "expired"}]}
    assert states["charging"]["invoke"][0]["src"] == "charge_card"


def test_a_self_transition_is_exported_as_reentering():
    machine = Machine("m", initial="a", states={"a": State(on={"go": "a"})})
    assert machine.to_xstate()["states"]["a"]["on"]["go"] == [{"target": "a", "reenter": True}]


def test_different_functions_get_different_names():
    seen = []

    def note(number):
        def action(step):
            seen.append(number)

        return action

    first = note(1)
    entry = [first, note(2), first, lambda step: seen.append(3), lambda step: seen.append(4)]
    machine = Machine("m", initial="a", states={"a": State(entry=entry)})
    assert machine.to_xstate()["states"]["a"]["entry"][:3] == ["action", "action_2", "action"]
    read_back(machine).start()
    assert seen == [1, 2, 1, 3, 4]


def test_invocations_in_two_regions_get_different_ids():
    region = State(invoke=Invoke(print, on_done=To()))
    machine = Machine("m", initial="p", states={"p": Parallel(states={"a": region, "b": region})})
    regions = machine.to_xstate()["states"]["p"]["states"].values()
    assert [state["invoke"][0]["id"] for state in regions] == ["print", "print_2"]


def test_a_chart_without_implementations_exports_the_same():
    assert Machine.from_xstate(REVIEW, strict=False).to_xstate() == review().to_xstate()


def test_a_start_that_xstate_cannot_express_is_refused():
    inner = State(initial="x", states={"x": State(), "y": State()})
    with pytest.raises(ChartError, match="only start in a child"):
        Machine("m", initial="a.y", states={"a": inner}).to_xstate()
