from dataclasses import dataclass, field
from datetime import timedelta
from enum import Enum
from fractions import Fraction
from functools import reduce
from types import SimpleNamespace
from typing import Annotated

import pytest
from pydantic import AfterValidator, SecretStr, model_validator

from django_statekit import (
    At,
    ChartError,
    EventRefused,
    Executor,
    NeverSettles,
    State,
    To,
    Unstorable,
    VirtualClock,
)
from tests.charts.helpers import chart, count, explode, failures, note


@pytest.fixture
def clock():
    return VirtualClock()


def deadline(**options):
    waiting = State(on={"pay": "paid"}, after={60: To("late", **options)})
    return chart({"waiting": waiting, "paid": State(), "late": State(after={60: "waiting"})})


def test_send_returns_the_snapshot_and_tells_the_listeners():
    log = []
    go = To("b", do=lambda step: step.emit("went", [step.payload, step.actor, step.instance]))
    executor = Executor(
        chart({"a": State(on={"go": go}), "b": State()}),
        on_update=lambda event, old, new: log.append((event, old.value, new.value)),
        on_output=lambda *output: log.append(output),
        instance="row",
    )
    assert executor.send("go", 1, actor="ann") is executor.snapshot
    with pytest.raises(EventRefused, match='cannot "go" in state "b"'):
        executor.send("go")
    assert log == [("go", "a", "b"), ("went", [1, "ann", "row"])]


def test_a_raising_action_changes_and_sends_nothing():
    log = []
    do = [count, lambda step: step.emit("x"), lambda step: executor.send("other"), explode]
    on = {"go": To("b", do=do), "other": "b", "stay": To()}
    machine = chart({"a": State(on=on), "b": State()}, context={"n": 0})
    executor = Executor(machine, on_output=lambda *output: log.append(output))
    with pytest.raises(ZeroDivisionError):
        executor.send("go")
    snapshot = executor.send("stay")
    assert (snapshot.value, snapshot.context, log) == ("a", {"n": 0}, [])


@dataclass
class Tally:
    n: int = 0


@dataclass
class Balance:
    n: float = 0.0

    @model_validator(mode="after")
    def is_covered(self):
        assert self.n >= 0
        return self


def covers_n(limit, info):
    assert info.data["n"] <= limit
    return limit


@dataclass
class Capped:
    n: int = 0
    limit: Annotated[int, AfterValidator(covers_n)] = 3


@pytest.mark.parametrize(
    ("value", "declared"),
    [
        (object(), {"n": 0}),
        (float("nan"), {"n": 0.0}),
        (float("inf"), {"n": 0.0}),
        ([Fraction(1)], {"n": [1]}),
        ({Enum("Size", {"small": (1, 1)}).small: 1}, {"n": {}}),
        ("many", Tally),
        (0.5, Tally),
        (-1.0, Balance),
        (4, Capped),
        ([SecretStr("\0")], {"n": [SecretStr("a")]}),
        ([bytearray(b"a")], {"n": [b"a"]}),
        (reduce(lambda inner, _: [inner], range(5000), []), {"n": []}),
    ],
)
def test_a_context_that_a_row_would_refuse_is_refused(value, declared):
    def spoil(step):
        getattr(step.context, "__dict__", step.context)["n"] = value

    with pytest.raises(Unstorable):
        Executor(chart({"a": State(on={"go": To(do=spoil)})}, context=declared)).send("go")


def test_a_send_from_an_action_waits_for_its_step_to_complete():
    log = []
    go = To("b", do=lambda step: log.append(executor.send("next")))
    states = {"a": State(on={"go": go}), "b": State(on={"next": "c"}), "c": State()}
    executor = Executor(chart(states), on_update=lambda event, old, new: log.append(new.value))
    assert executor.send("go").value == "c"
    assert log == [None, "b", "c"]


def test_a_queued_event_that_is_refused_is_a_failure():
    executor = Executor(deadline(), clock=VirtualClock(), on_update=lambda *_: executor.send("pay"))
    assert executor.send("pay").value == "paid"
    assert failures(executor) == [("queued event", EventRefused)]


@pytest.mark.parametrize("fan", [1, 2])
def test_a_listener_that_sends_for_ever_is_stopped(fan):
    def again(event, old, new):
        for _ in range(fan * (event == "go")):
            executor.send("go")

    machine = chart({"a": State(on={"go": To(), "end": "b"}), "b": State()})
    executor = Executor(machine, on_update=again)
    with pytest.raises(NeverSettles, match='queued event "go"'):
        executor.send("go")
    assert executor.send("end").value == "b"


def test_a_raising_listener_harms_nothing_and_its_text_is_not_logged(caplog):
    heard = []
    machine = chart({"a": State(on={"go": To("b", do=lambda s: s.emit("x"))}), "b": State()})
    executor = Executor(machine, on_update=explode, on_output=lambda name, _: heard.append(name))
    assert (executor.send("go").value, heard) == ("b", ["x"])
    assert failures(executor) == [("listener", ZeroDivisionError)]
    assert "ZeroDivisionError" in caplog.text
    assert "private text" not in caplog.text


def test_timers_fire_on_time_and_not_before(clock):
    start, log = clock.now(), []
    Executor(deadline(), None, clock, lambda *_: log.append((clock.now() - start).total_seconds()))
    clock.advance(59.999)
    assert log == []
    clock.advance(130)
    assert log == [60, 120, 180]


def test_equal_deadlines_fire_in_the_order_of_their_names_unless_cancelled(clock):
    log = []
    regions = {name: State(after={1: To(do=note(log, name))}) for name in "ca"}
    regions["b"] = State(after={1: To("#", do=note(log, "b"))})
    Executor(chart(regions, parallel=True), clock=clock)
    clock.advance(1)
    assert log == ["a", "b"]


def test_a_false_guard_uses_up_a_timer(clock):
    asked = []
    executor = Executor(deadline(guard=note(asked, "asked")), None, clock, on_update=explode)
    clock.advance(600)
    assert (executor.snapshot.value, asked, executor.failures) == ("waiting", ["asked"], [])


def test_it_resumes_with_the_remaining_time(clock):
    with Executor(deadline(), clock=clock) as first:
        clock.advance(40)
    second = Executor(deadline(), first.snapshot, clock)
    clock.advance(19)
    assert second.snapshot.value == "waiting"
    clock.advance(1)
    assert (first.snapshot.value, second.snapshot.value) == ("waiting", "late")
    with pytest.raises(EventRefused, match="has stopped"):
        first.send("pay")


def test_an_overdue_timer_comes_before_an_event_and_the_next_counts_from_then(clock):
    machine = deadline()
    old = machine.start(now=clock.now() - timedelta(days=1)).snapshot
    executor = Executor(machine, old, clock)
    with pytest.raises(EventRefused, match='in state "late"'):
        executor.send("pay")
    assert executor.snapshot.pending_timers()[0][0] == clock.now() + timedelta(seconds=60)


def test_a_raising_timer_is_set_aside(clock):
    executor = Executor(deadline(do=explode), clock=clock)
    clock.advance(600)
    assert executor.send("pay").value == "paid"
    assert failures(executor) == [("timer", ZeroDivisionError)]


def test_a_timer_loop_without_delay_is_an_error(clock):
    states = {"a": State(after={0: "b"}), "b": State(after={0: "a"}), "c": State()}
    executor = Executor(chart(states, on={"out": ".c"}), clock=clock)
    with pytest.raises(NeverSettles, match="Give it a delay"):
        clock.advance(0)
    assert executor.send("out").value == "c"


def test_a_long_run_of_timers_is_not_a_loop(clock):
    machine = chart({"a": State(after={1: To("a", do=count)})}, context={"n": 0})
    executor = Executor(machine, clock=clock)
    clock.advance(3000)
    assert executor.snapshot.context == {"n": 3000}


def test_at_is_postponed_if_its_field_moved(clock):
    row = SimpleNamespace(due=clock.now() + timedelta(seconds=5))
    machine = chart({"a": State(after={At("due"): "b"}), "b": State()})
    executor = Executor(machine, clock=clock, instance=row)
    row.due += timedelta(seconds=5)
    clock.advance(9)
    assert executor.snapshot.value == "a"
    clock.advance(1)
    assert executor.snapshot.value == "b"


def test_the_clock_cannot_advance_inside_a_step(clock):
    on = {"go": To(do=lambda step: clock.advance(1))}
    executor = Executor(chart({"a": State(on=on, after={1: "a"})}), clock=clock)
    with pytest.raises(RuntimeError, match="cannot advance"):
        executor.send("go")


def test_many_children_report_to_the_parent_that_made_them():
    child = chart({"a": State(on={"go": To(do=lambda s: s.send_to(s.instance, "done"))})})

    def spawn(step):
        for _ in range(2000):
            step.send_to(Executor(child, instance=parent), "go")

    on = {"spawn": To(do=spawn), "done": To(do=count)}
    parent = Executor(chart({"a": State(on=on)}, context={"n": 0}))
    parent.send("spawn")
    assert parent.snapshot.context == {"n": 2000}


def test_executors_that_answer_each_other_for_ever_are_stopped():
    machine = chart({"a": State(on={"go": To(do=lambda s: s.send_to(s.instance, "go"))})})
    one = Executor(machine)
    one.instance = Executor(machine, instance=one)
    with pytest.raises(NeverSettles):
        one.send("go")


def test_send_to_needs_an_executor():
    go = To("b", do=lambda step: step.send_to("row", "x"))
    executor = Executor(chart({"a": State(on={"go": go}), "b": State()}))
    with pytest.raises(ChartError, match="only another Executor"):
        executor.send("go")
    assert executor.snapshot.value == "a"


def test_an_edit_deep_in_the_context_leaves_the_last_snapshot_alone():
    def edit(step):
        step.context["lines"][0]["tags"].append("new")

    lines = [{"tags": ["old"]}]
    executor = Executor(chart({"a": State(on={"go": To(do=edit)})}, context={"lines": lines}))
    before = executor.snapshot
    assert executor.send("go").context == {"lines": [{"tags": ["old", "new"]}]}
    assert before.context == {"lines": [{"tags": ["old"]}]}


@dataclass
class Tallies:
    each: list[Tally] = field(default_factory=lambda: [Tally()])

    def __post_init__(self):
        self.by_place = dict(enumerate(self.each))


@dataclass
class ValidatedTallies:
    each: list[Tally] = field(default_factory=lambda: [Tally()])
    by_place: dict[int, Tally] = field(default_factory=dict, init=False)

    @model_validator(mode="after")
    def index(self):
        self.by_place = dict(enumerate(self.each))
        return self


@pytest.mark.parametrize("declared", [Tallies, ValidatedTallies])
def test_an_edit_through_a_derived_attribute_reaches_the_field(declared):
    def edit(step):
        step.context.by_place[0].n += 1

    executor = Executor(chart({"a": State(on={"go": To(do=edit)})}, context=declared))
    assert executor.send("go").context.each == [Tally(1)]
