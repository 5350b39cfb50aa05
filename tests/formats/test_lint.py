import pytest

from django_statekit import (
    At,
    ChartError,
    Event,
    Final,
    History,
    Invoke,
    Machine,
    Parallel,
    State,
    To,
)

from .drawn import microwave, order


def findings(**states):
    machine = Machine("m", initial="a", states={**states, "end": Final()})
    return [(finding.code, finding.state) for finding in machine.lint()]


def box(x, **options):
    return State(initial="x", states={"x": x}, **options)


def test_a_sound_chart_has_no_findings():
    assert microwave.lint() == []


def test_a_declined_card_that_restarts_the_deadline_is_an_orders_only_finding():
    [finding] = order.lint()
    assert (finding.code, finding.state) == ("timer_restarted", "awaiting_payment")
    assert '"charge_card" in state "charging" leads back' in finding.message


def test_only_the_outermost_unreachable_states_are_named():
    found = findings(a=State(on={"go": "end"}), b=box(State(), on={"go": "c"}), c=Final())
    assert found == [("unreachable", "b"), ("unreachable", "c")]


def test_a_history_default_is_reached_and_a_bypassed_initial_state_is_not():
    inner = {"x": State(), "y": State(), "h": History(default="y")}
    b = State(initial="x", on={"go": "end"}, states=inner)
    assert findings(a=State(on={"go": "b.h"}), b=b) == [("unreachable", "b.x")]


@pytest.mark.parametrize("b", [State(), State(on={"go": "b"}), State(on={"go": To()})])
def test_a_state_with_no_way_out_is_a_dead_end(b):
    assert findings(a=State(on={"go": "b", "stop": "end"}), b=b) == [("dead_end", "b")]


def test_on_done_is_no_way_out_of_an_unfinished_state():
    inner = {"x": State(on={"good": "z", "bad": "y"}), "y": State(), "z": Final()}
    assert findings(a=State(initial="x", on_done="end", states=inner)) == [("dead_end", "a.y")]


def test_another_region_can_be_the_way_out():
    regions = {"one": box(State()), "two": box(State(on={"go": "#end"}))}
    assert findings(a=Parallel(states=regions)) == []


@pytest.mark.parametrize(
    ("state", "restarts"),
    [
        (State(on={"ping": "a"}, after={60: "end"}), True),
        (State(after={1: "a", 60: "end"}), True),
        (State(on={"go": "end"}, after={1: "a"}), False),
        (State(on={"ping": To()}, after={60: "end"}), False),
        (State(on={"ping": To("a", reenter=True)}, after={60: "end"}), False),
        (State(on={"ping": "a"}, after={At("due"): "end"}), False),
    ],
)
def test_a_timer_that_keeps_being_restarted(state, restarts):
    assert findings(a=state) == [("timer_restarted", "a")] * restarts


def charging(on_error, **options):
    return State(invoke=Invoke(print, on_done="#end", on_error=on_error), **options)


DUE = State(on={"pay": "b"}, after={60: "#end"})


@pytest.mark.parametrize(
    ("states", "restarts"),
    [
        ({"a": DUE, "b": charging("a")}, True),
        ({"a": DUE, "b": charging("c"), "c": State(on={"retry": "a"})}, True),
        ({"a": charging("b", after={60: "end"}), "b": State(after={1: "a"})}, True),
        ({"a": DUE, "b": charging(To("a", reenter=True))}, False),
        ({"a": DUE, "b": charging("end", on={"back": "a"})}, False),
        ({"a": State(on={"pay": "b"}, after={At("due"): "end"}), "b": charging("a")}, False),
        ({"a": State(on={"now": "b"}, after={1: "b"}), "b": charging("a")}, False),
        ({"a": box(charging("x"), after={60: "end"})}, False),
    ],
)
def test_a_deadline_that_a_failure_leads_back_to(states, restarts):
    assert findings(**states) == [("timer_restarted", "a")] * restarts


@pytest.mark.parametrize(
    ("wildcard", "options", "found"),
    [
        ("*", {"after": {60: "end"}}, [("timer_swallowed", "a.x")]),
        ("*", {"invoke": Invoke(print, on_done="end")}, [("result_swallowed", "a.x")]),
        ("mouse.*", {"after": {60: "end"}}, []),
    ],
)
def test_a_wildcard_that_hides_an_ancestors_work(wildcard, options, found):
    assert findings(a=box(State(on={wildcard: To()}), **options)) == found


def test_what_is_an_error_in_python_is_a_finding_in_an_import():
    with pytest.raises(ChartError, match="never be taken"):
        findings(a=State(on={"go": ["end", "a"]}))
    states = {"a": {"on": {"go": ["b", "A"]}}, "A": {"type": "final"}, "b": {"type": "final"}}
    found = Machine.from_xstate({"id": "m", "initial": "a", "states": states}).lint()
    assert [f.code for f in found] == ["name_collision", "shadowed_branch", "unreachable"]
    assert found[2].message.startswith('Machine "m": state "A" can never be reached.')


def misspellings(name, declared, **others):
    events = {declared: Event(permission="shop.ship_order"), **others}
    states = {"a": State(on={declared: "b"}), "b": State(on={name: "a"})}
    return Machine("m", initial="a", events=events, states=states).lint()


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("shpi", "ship"),
        ("shp", "ship"),
        ("shipp", "ship"),
        ("shup", "ship"),
        ("SHIP", "ship"),
        ("pya", "pay"),
        ("ship ", "ship"),
        ("markPaid", "mark_paid"),
        ("aprove2", "approve2"),
    ],
)
def test_an_event_that_is_nearly_a_declared_one(name, declared):
    [finding] = misspellings(name, declared)
    assert (finding.code, finding.state) == ("misspelt_event", "b")
    assert f'"{name}", which is nearly the declared event "{declared}"' in finding.message
    assert misspellings(name, declared, **{name: Event()}) == []


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("unlock", "lock"),
        ("reopen", "open"),
        ("shipped", "ship"),
        ("paid", "pay"),
        ("deactivate", "activate"),
        ("approve_2", "approve_1"),
        ("no", "go"),
        ("ship.*", "ship"),
        ("ship", "ship"),
    ],
)
def test_names_that_differ_on_purpose(name, declared):
    assert misspellings(name, declared) == []
