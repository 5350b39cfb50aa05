from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, Field

from django_statekit import (
    At,
    ChartError,
    Event,
    EventRefused,
    Final,
    History,
    Invoke,
    Parallel,
    Refuse,
    State,
    Stranded,
    To,
    Unstorable,
)
from django_statekit.charts import adopt_and_force

from .helpers import after, chart, count, explode, note

NOW = datetime(2030, 1, 1, tzinfo=UTC)
MINUTE = timedelta(minutes=1)


def logged(log, name, kind=State, **options):
    return kind(entry=note(log, f"+{name}"), exit=note(log, f"-{name}"), **options)


def region(**first):
    return State(initial="a", states={"a": State(**first), "b": State()})


@pytest.mark.parametrize(
    ("to", "expected"),
    [
        ("p", ["-a", "-p", "+p", "+a"]),
        (To("p", reenter=False), ["-a", "+a"]),
        (".b", ["-a", "+b"]),
        (To(".b", reenter=True), ["-a", "-p", "+p", "+b"]),
        (To(), []),
    ],
)
def test_what_a_transition_leaves_and_enters(to, expected):
    log = []
    children = {"a": logged(log, "a"), "b": logged(log, "b")}
    machine = chart({"p": logged(log, "p", initial="a", states=children, on={"go": to})})
    snapshot = after(machine)
    log.clear()
    machine.transition(snapshot, "go")
    assert log == expected


def test_simultaneous_always_transitions_run_in_document_order():
    log = []
    regions = {name: region(always=To("b", do=note(log, name))) for name in "zam"}
    assert after(chart(regions, parallel=True)).value == "a.b|m.b|z.b"
    assert log == ["z", "a", "m"]


def test_of_conflicting_always_transitions_the_first_wins():
    regions = {"z": region(always="#first"), "a": region(always="#second")}
    machine = chart({"p": Parallel(states=regions), "first": State(), "second": State()})
    assert after(machine).value == "first"


@pytest.mark.parametrize(
    ("events", "value", "expected"),
    [([], "p.a", ["-a", "+a"]), (["next", "out", "in"], "p.b", ["-a", "+b"])],
)
def test_history_targeted_from_inside_its_parent(events, value, expected):
    log = []
    children = {
        "a": logged(log, "a", on={"next": "b", "back": To("h", reenter=True)}),
        "b": logged(log, "b"),
        "h": History(),
    }
    parent = logged(log, "p", initial="a", states=children, on={"out": "q"})
    machine = chart({"p": parent, "q": State(on={"in": "p"})})
    snapshot = after(machine, *events)
    log.clear()
    assert machine.transition(snapshot, "back").snapshot.value == value
    assert log == expected


def test_a_descendant_that_targets_the_root_restarts_its_children():
    log = []
    states = {"a": State(on={"go": "b"}), "b": State(on={"reset": "#"})}
    machine = chart(states, entry=note(log, "+root"), exit=note(log, "-root"))
    assert after(machine, "go", "reset").value == "a"
    assert log == ["+root"]


def test_a_final_state_directly_under_a_parallel_one_is_a_finished_region():
    working = State(initial="a", states={"a": State(on={"go": "z"}), "z": Final()})
    both = Parallel(states={"f": Final(), "w": working}, on_done="over")
    machine = chart({"p": both, "over": State()})
    assert after(machine).value == "p.f|p.w.a"
    assert after(machine, "go").value == "over"


def test_regions_that_finish_together_complete_their_parent_once():
    regions = {name: State(initial="z", states={"z": Final()}) for name in "abc"}
    machine = chart({"p": Parallel(states=regions, on_done=To(do=count))}, context={"n": 0})
    assert after(machine).context == {"n": 1}


def test_an_ancestors_transition_leaves_a_final_state():
    inner = State(initial="z", states={"z": Final()}, on={"go": "next"})
    assert after(chart({"p": inner, "next": State()}), "go").value == "next"


def test_a_guard_that_regions_share_is_asked_once():
    log = []
    on = {"go": [To(guard=note(log, "asked")), To(do=note(log, "done"))]}
    after(chart({"x": region(), "y": region()}, parallel=True, on=on), "go")
    assert log == ["asked", "done"]


@pytest.mark.parametrize(
    ("events", "code", "words"),
    [
        (["pai"], "unknown_event", 'Did you mean "pay"'),
        ([None], "unknown_event", "None"),
        (["ship"], "wrong_state", "From here it accepts: pay, drop."),
        (["pay"], "guard_failed", "the cart is empty"),
        (["drop", "pay"], "wrong_state", "has finished"),
    ],
)
def test_refusals(events, code, words):
    pay = To("paid", guard=lambda step: Refuse("the cart is empty"))
    states = {
        "cart": State(on={"pay": pay, "drop": "end", "hidden": "end"}),
        "paid": State(on={"ship": "end"}),
        "end": Final(),
    }
    with pytest.raises(EventRefused, match=words) as caught:
        after(chart(states, events={"hidden": Event(public=False)}), *events)
    assert caught.value.code == code


def test_refusal_runs_no_action_and_lets_a_guard_that_needs_the_payload_pass():
    go = To(guard=lambda step: step.payload > 1, do=explode)
    machine = chart({"a": State(on={"go": go})})
    assert machine.refusal(after(machine), "go") is None
    assert machine.refusal(after(machine), "go", 1).code == "guard_failed"


def test_a_raised_event_brings_its_own_payload_and_an_unhandled_one_is_dropped():
    seen = []

    def relay(step):
        step.raise_event("nobody")
        step.raise_event("inner", step.payload + 1)

    inner = To(do=lambda step: seen.append((step.event, step.payload)))
    machine = chart({"a": State(on={"go": To(do=relay), "inner": inner})})
    machine.transition(after(machine), "go", 1)
    assert seen == [("inner", 2)]


class Price(BaseModel):
    amount: Decimal = Field(gt=0)


@dataclass
class Basket:
    n: int = 0
    prices: list[Decimal] = field(default_factory=list)


class BasketModel(BaseModel):
    n: int = 0
    prices: list[Decimal] = []


@pytest.mark.parametrize("declared", [Basket, BasketModel])
def test_typed_context_and_payload(declared):
    add = To(do=lambda step: step.context.prices.append(step.payload.amount))
    machine = chart(
        {"a": State(on={"add": add})}, context=declared, events={"add": Event(payload=Price)}
    )
    old = after(machine)
    new = machine.transition(old, "add", {"amount": "1.50"}).snapshot
    assert old.context == declared()
    assert machine.load(machine.dump(new)).context == declared(prices=[Decimal("1.50")])
    with pytest.raises(EventRefused) as caught:
        machine.transition(old, "add", {"amount": "-271828"})
    assert (caught.value.code, list(caught.value.errors)) == ("invalid_payload", ["amount"])
    assert "271828" not in str(caught.value)


@pytest.mark.parametrize("payload", [object(), {1, 2}, float("nan"), "a\0b", "\ud800", {(1,): 2}])
def test_a_payload_that_cannot_be_stored_is_refused(payload):
    machine = chart({"a": State(on={"go": To()})})
    with pytest.raises(EventRefused) as caught:
        machine.transition(after(machine), "go", payload)
    assert caught.value.code == "invalid_payload"


@pytest.mark.parametrize("declared", [None, dict[str, object]])
def test_an_action_cannot_change_the_callers_payload(declared):
    go = To(do=lambda step: step.payload["items"].clear())
    machine = chart({"a": State(on={"go": go})}, events={"go": Event(payload=declared)})
    payload = {"items": [1]}
    machine.transition(after(machine), "go", payload)
    assert payload == {"items": [1]}


def test_a_context_that_would_not_load_again_is_not_stored():
    spoil = To(do=lambda step: setattr(step.context, "n", "many"))
    machine = chart({"a": State(on={"go": spoil})}, context=Basket)
    with pytest.raises(Unstorable, match="n: Input should be a valid integer"):
        machine.dump(after(machine, "go"))


def test_a_stored_snapshot_follows_a_chart_that_grew_but_not_one_that_lost_its_state():
    grown = chart({"p": Parallel(states={"x": region(), "y": region()})}, context={"n": 0, "k": 5})
    loaded = grown.load({"value": "p.x.b", "context": {"n": 2}})
    assert (loaded.value, loaded.context) == ("p.x.b|p.y.a", {"n": 2, "k": 5})
    for value in ("gone", "p.x.a|p.x.b"):
        with pytest.raises(Stranded, match="no longer exists"):
            grown.load({"value": value})


def test_a_new_visit_stops_the_old_work_and_starts_its_own():
    waiting = State(on={"again": "a"}, after={MINUTE: "b"}, invoke=Invoke(explode, input=7))
    machine = chart({"a": waiting, "b": State()})
    result = machine.transition(machine.start(now=NOW).snapshot, "again", 1, now=NOW + MINUTE)
    assert result.stopped == ["a|after 1m", "a|explode"]
    assert result.timers == [("a|after 1m", NOW + 2 * MINUTE)]
    assert result.invocations == [("a|explode", ("again", 1, 7, ""))]


def test_a_state_that_is_only_passed_through_starts_nothing():
    passing = State(always="b", after={MINUTE: "b"}, invoke=Invoke(explode))
    result = chart({"a": passing, "b": State()}).start()
    assert (list(result.timers), list(result.invocations)) == ([], [])
    assert [node.path for node in result.entered] == ["", "a", "b"]


@pytest.mark.parametrize(
    ("delay", "due"),
    [(MINUTE, NOW + MINUTE), (60, NOW + MINUTE), (NOW - MINUTE, NOW - MINUTE), (None, None)],
)
def test_a_computed_delay(delay, due):
    machine = chart({"a": State(after={lambda step: delay: "b"}), "b": State()})
    assert [when for _, when in machine.start(now=NOW).timers] == ([due] if due else [])


def test_a_delay_of_the_wrong_type_is_named():
    with pytest.raises(ChartError, match="returned a str"):
        chart({"a": State(after={lambda step: "soon": "b"}), "b": State()}).start()


def test_at_follows_its_field():
    machine = chart({"a": State(after={At("due", offset=-60): "b"}), "b": State()})
    row = SimpleNamespace(due=None)
    started = machine.start(instance=row)
    assert not started.timers
    row.due = NOW
    result = adopt_and_force.fit_snapshot(machine, started.snapshot, {}, row, NOW)
    assert [due for _, due in result.timers] == [NOW - MINUTE]


def test_force_runs_no_action_and_keeps_other_regions():
    forced = State(entry=explode, after={MINUTE: "a"})
    x = State(initial="a", states={"a": State(exit=explode), "b": forced})
    machine = chart({"x": x, "y": region(on={"go": "b"})}, parallel=True)
    result = adopt_and_force.force(machine, after(machine, "go"), "x.b", settle=True, now=NOW)
    assert result.snapshot.value == "x.b|y.b"
    assert result.timers == [("x.b|after 1m", NOW + MINUTE)]


def test_matches_takes_an_ancestor_and_refuses_a_misspelling():
    snapshot = after(chart({"parent": region()}))
    assert [snapshot.matches(p) for p in ("parent", "parent.a", "parent.b")] == [True, True, False]
    with pytest.raises(ValueError, match='Did you mean "parent"'):
        snapshot.matches("parnt")


@pytest.mark.parametrize("parallel", [False, True])
def test_a_guard_that_fails_leaves_the_context_as_it_was(parallel):
    def spend(step):
        step.context["credit"] -= 10
        return step.context["credit"] >= 0

    def earn(step):
        step.context["credit"] += 1

    states = {
        "a": State(on={"buy": [To("bought", guard=spend), To("b", do=earn)]}),
        "b": State(always=[To("bought", guard=spend), To("c", do=earn)]),
        "c": State(),
        "bought": State(),
    }
    regions = {"shop": State(initial="a", states=states), "log": State(on={"buy": To()})}
    for credit, left in [(5, 7), (9, 0), (12, 2)]:
        machine = chart(regions, context={"credit": credit}, parallel=parallel)
        assert after(machine, "buy").context == {"credit": left}
