import json

import pytest

from django_statekit import (
    ChartError,
    EventRefused,
    Executor,
    Final,
    Machine,
    NeverSettles,
    Parallel,
    State,
    To,
    VirtualClock,
)

from .helpers import after, chart, explode, failures


def waiting(snapshot):
    return [each.event for each in snapshot.deferred]


@pytest.fixture(params=["pure", "executor", "stored"])
def play(request):
    def play(machine, *events):
        if request.param == "pure":
            return after(machine, *events)
        executor = Executor(machine, clock=VirtualClock())
        for event in events:
            if request.param == "stored":
                stored = json.loads(json.dumps(machine.dump(executor.snapshot)))
                executor = Executor(machine, machine.load(stored), VirtualClock())
            executor.send(event)
        return executor.snapshot

    return play


def test_deferral_hides_an_event_from_ancestors(play):
    inner = {"busy": State(defer="stop", on={"next": "idle"}), "idle": State()}
    machine = chart({"on": State(initial="busy", states=inner, on={"stop": "off"}), "off": Final()})
    assert play(machine, "stop").value == "on.busy"
    assert play(machine, "stop", "next").value == "off"


def test_a_descendant_takes_what_its_parent_defers(play):
    inner = {"a": State(on={"next": "b"}), "b": State(on={"go": "c"}), "c": State()}
    machine = chart({"on": State(initial="a", states=inner, defer=["go"])})
    snapshot = play(machine, "go", "go", "next")
    assert (snapshot.value, waiting(snapshot)) == ("on.c", ["go"])


def test_another_region_takes_it(play):
    other = State(initial="a", states={"a": State(on={"go": "b"}), "b": State()})
    machine = chart({"both": Parallel(states={"held": State(defer="go"), "other": other})})
    assert waiting(play(machine, "go")) == []
    assert waiting(play(machine, "go", "go")) == ["go"]


def test_an_event_waits_until_its_states_own_guard_passes(play):
    on = {
        "go": To("b", guard=lambda step: step.context["open"]),
        "open": To(do=lambda step: step.context.update(open=True)),
        "poke": To(),
    }
    machine = chart({"a": State(defer="go", on=on), "b": State()}, context={"open": False})
    assert waiting(play(machine, "go", "poke")) == ["go"]
    assert play(machine, "go", "poke", "open").value == "b"


def test_an_older_event_gets_its_turn_after_a_newer_one_frees_it(play):
    states = {
        "a": State(defer="*", on={"next": "b"}),
        "b": State(defer="refund.*", on={"pay": "c"}),
        "c": State(on={"refund.full": "d"}),
        "d": Final(),
    }
    assert play(chart(states), "refund.full", "pay", "next").value == "d"


def test_a_raised_event_is_deferred_too(play):
    states = {
        "a": State(defer="go", entry=lambda step: step.raise_event("go"), on={"next": "b"}),
        "b": State(on={"go": "c"}),
        "c": Final(),
    }
    assert play(chart(states), "next").value == "c"


def test_a_wildcard_defers_no_timer_and_no_unknown_event():
    inner = State(initial="a", states={"a": State(defer="*")}, after={5: "late"})
    executor = Executor(chart({"on": inner, "late": Final()}), clock=(clock := VirtualClock()))
    with pytest.raises(EventRefused, match="has no event"):
        executor.send("typo")
    clock.advance(5)
    assert executor.snapshot.value == "late"


def test_the_pure_step_reports_the_work_of_what_it_releases():
    states = {
        "a": State(defer="go", on={"next": "b"}, after={1: "b"}),
        "b": State(on={"go": To("c", do=lambda step: step.emit("went"))}, after={2: "c"}),
        "c": State(after={3: "a"}),
    }
    machine = chart(states)
    result = machine.transition(after(machine, "go"), "next")
    assert (result.stopped, [name for name, _ in result.timers]) == (["a|after 1s"], ["c|after 3s"])
    assert [output.name for output in result.outputs] == ["went"]


def test_an_executor_tells_of_each_step_and_keeps_a_failed_event():
    actions, updates = [explode], []
    states = {
        "a": State(defer=["go", "late"], on={"next": "b"}),
        "b": State(on={"go": To("c", do=lambda step: actions[-1](step.actor))}),
        "c": State(on={"late": "a"}),
    }
    executor = Executor(chart(states), on_update=lambda event, *_: updates.append(event))
    executor.send("go", actor="ada")
    executor.send("late")
    assert executor.send("next").value == "b"
    assert failures(executor) == [("deferred event", ZeroDivisionError)]
    actions.append(updates.append)
    executor.retry_failed()
    assert updates == ["next", "statekit.drop", "ada", "go"]


def test_events_that_keep_deferring_each_other_are_stopped(play):
    bounce = State(defer="x", on={"y": "a"}, entry=lambda step: step.raise_event("y"))
    states = {"a": State(on={"x": To("b", do=lambda step: step.raise_event("x"))}), "b": bounce}
    with pytest.raises(NeverSettles):
        play(chart(states), "x")


def test_waiting_payloads_are_bounded():
    executor = Executor(chart({"a": State(defer="go")}))
    for _ in range(16):
        executor.send("go", "x" * 250_000)
    with pytest.raises(EventRefused, match="limit of 4 MiB"):
        executor.send("go", "x" * 250_000)


@pytest.mark.parametrize("defer", [[""], [1], "statekit.after.*"])
def test_bad_names_are_refused(defer):
    with pytest.raises(ChartError, match="defer"):
        chart({"a": State(defer=defer)})


def test_it_is_drawn_linted_and_exported():
    states = {"a": State(defer=["piad", "refund.*"], on={"paid": "b", "refund.all": "b"})}
    machine = chart(states | {"b": Final()})
    again = Machine.from_xstate(json.dumps(machine.to_xstate()), **machine.xstate_options())
    assert "defer piad, refund.*" in again.to_dot()
    [finding] = again.lint()
    assert finding.message.endswith('which no state handles. Did you mean "paid"?')
