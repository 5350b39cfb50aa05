"""A step neither drops stored keys that it does not know, nor accepts attributes it would lose."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

import pytest
from pydantic import BaseModel, model_validator

from django_statekit import Executor, State, Stranded, To, Unstorable, VirtualClock

from .helpers import chart


@dataclass
class Line:
    sku: str = ""
    count: int = 1


@dataclass
class Basket:
    failures: int = 0
    best: Line = field(default_factory=Line)
    lines: list[Line] = field(default_factory=list)
    saved: dict[str, Line] = field(default_factory=dict)


def model(extra):
    class Item(BaseModel, extra=extra):
        sku: str = ""
        count: int = 1

    class Cart(BaseModel, extra=extra):
        failures: int = 0
        best: Item = Item()
        lines: list[Item] = []
        saved: dict[str, Item] = {}

    return Cart


def line(sku, count=1, **more):
    return {"sku": sku, "count": count, **more}


STORED = {
    "failures": 0,
    "coupon": {"$decimal": "1.50"},
    "best": line("x", colour="red"),
    "lines": [line("a", gift=True), line("b"), line("c", gift=False)],
    "saved": {"later": line("d", note="hi")},
}
A, B, C = STORED["lines"]
typed = pytest.mark.parametrize("kind", [Basket, model("ignore"), model("forbid"), model("allow")])


def doing(action, context):
    return chart({"a": State(on={"go": To(do=action)})}, context=context)


def stepped(context, action, stored=STORED):
    """The stored context after one step in an executor."""
    machine = doing(action, context)
    loaded = machine.load({"value": "a", "context": stored})
    before = machine.dump(loaded)
    snapshot = Executor(machine, loaded).send("go")
    assert machine.dump(loaded) == before
    return machine.dump(deepcopy(snapshot)).get("context")


def assign(make):
    def action(step):
        step.context = make(step.context)

    return action


@typed
def test_unknown_keys_survive_at_every_depth(kind):
    assert stepped(kind, lambda step: None) == STORED
    changed = stepped(kind, lambda step: setattr(step.context, "failures", 5))
    assert changed == STORED | {"failures": 5}


@typed
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda lines: lines.pop(0), [B, C]),
        (lambda lines: lines.reverse(), [C, B, A]),
        (lambda lines: setattr(lines[0], "sku", "z"), [line("z", gift=True), B, C]),
        (lambda lines: lines.insert(0, type(lines[0])(sku="a")), [line("a"), A, B, C]),
        (lambda lines: lines.__setitem__(0, type(lines[0])(sku="z")), [line("z"), B, C]),
    ],
)
def test_unknown_keys_follow_their_record_in_a_list(kind, edit, expected):
    assert stepped(kind, lambda step: edit(step.context.lines))["lines"] == expected


def test_rebuilt_records_are_matched_by_name():
    double = assign(lambda c: replace(c, lines=[replace(each, count=2) for each in c.lines[1:]]))
    assert stepped(Basket, double) == STORED | {"lines": [line("b", 2), line("c", 2, gift=False)]}


def test_a_record_does_not_inherit_from_a_removed_one_of_the_same_name():
    stored = {"lines": [line("a", gift=True), line("a", 2)]}
    assert stepped(Basket, lambda step: step.context.lines.pop(0), stored)["lines"] == [
        line("a", 2)
    ]


@typed
def test_unknown_keys_survive_a_new_context(kind):
    fresh = stepped(kind, assign(lambda context: kind(failures=3)))
    assert (fresh["failures"], fresh["coupon"], fresh["lines"]) == (3, STORED["coupon"], [])


def test_a_dict_keeps_undeclared_keys_until_they_are_deleted():
    stored = {"n": 1, "coupon": "X"}
    assert stepped({"n": 0}, assign(lambda context: {"n": 2}), stored) == {"n": 2, "coupon": "X"}
    assert stepped({"n": 0}, lambda step: step.context.pop("coupon"), stored) == {"n": 1}
    assert stepped(None, assign(lambda context: {"n": 2}), stored) == {"n": 2}


def test_an_old_name_that_a_validator_reads_is_not_put_back():
    class Renamed(BaseModel):
        new: int = 0

        @model_validator(mode="before")
        @classmethod
        def rename(cls, data):
            return {**data, "new": data["old"]} if "old" in data else data

    stored = {"old": 1, "other": 2}
    changed = stepped(Renamed, lambda step: setattr(step.context, "new", 5), stored)
    assert changed == {"new": 5, "other": 2}


def test_a_wrong_value_still_strands_beside_an_unknown_key():
    with pytest.raises(Stranded, match="failures"):
        stepped(model("forbid"), lambda step: None, {"failures": "many", "coupon": 1})


def test_the_rest_of_a_snapshot_survives():
    clock = VirtualClock(datetime(2030, 1, 1, tzinfo=UTC))
    stored = {
        "value": "a",
        "format": 1,
        "newer": [1],
        "history": {"b.last": ["b.x"]},
        "timers": {
            "a|after 1s": [(clock.now() - timedelta(days=9)).isoformat(), True],
            "a|after 1d": [(clock.now() + timedelta(days=1)).isoformat(), False],
            "a|after due": [None, False],
        },
        "invocations": {"a|charge": ["go", None, None]},
    }
    machine = doing(lambda step: None, None)
    assert machine.dump(Executor(machine, machine.load(stored), clock).send("go")) == stored


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda c: setattr(c, "failurs", 5), '"failurs".* Basket. Did you mean "failures"'),
        (lambda c: setattr(c.best, "cont", 5), '"cont".* Line. Did you mean "count"'),
        (lambda c: setattr(c.lines[1], "zzz", 5), '"zzz".* Declare it'),
        (lambda c: setattr(c.saved["later"], "zzz", 5), '"zzz".* Declare it'),
    ],
)
def test_an_attribute_that_is_no_field_is_refused(action, message):
    machine = doing(lambda step: action(step.context), Basket)
    executor = Executor(machine, machine.load({"value": "a", "context": STORED}))
    before = executor.snapshot
    with pytest.raises(Unstorable, match=message):
        executor.send("go")
    assert executor.snapshot is before


def test_a_pydantic_copy_with_a_misspelt_field_is_refused():
    with pytest.raises(Unstorable, match='Did you mean "failures"'):
        stepped(model("ignore"), assign(lambda c: c.model_copy(update={"failurs": 5})))


def test_derived_attributes_are_allowed():
    @dataclass
    class Derived:
        n: int = 1

        def __post_init__(self):
            self.double = self.n * 2
            if self.n == 1:
                self.is_first = True

        @cached_property
        def triple(self):
            return self.n * 3

    def add(step):
        step.context._memo = 1
        step.context.n = step.context.double + step.context.triple

    assert stepped(Derived, add, {"n": 1}) == {"n": 5}


@pytest.mark.parametrize("new", [Basket, model("ignore")])
@pytest.mark.parametrize("base", [dataclass(type("Base", (), {})), BaseModel])
def test_an_executor_keeps_the_fields_of_another_machines_snapshot(new, base):
    old = doing(lambda step: None, type("Old", (base,), {}))
    snapshot = doing(print, new).load({"value": "a", "context": STORED})
    assert old.dump(Executor(old, snapshot).send("go"))["context"] == STORED
