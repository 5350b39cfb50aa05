"""Final states' outputs, and `always` transitions that go nowhere."""

import json
from types import SimpleNamespace

import pytest

from django_statekit import ChartError, Final, Machine, State, To
from tests.charts.helpers import after, chart, count


def job(final, **root):
    work = {"initial": "busy", "states": {"busy": {"on": {"end": "ended"}}, "ended": final}}
    work["onDone"] = {"target": "over", "actions": "keep"}
    over = {"type": "final", "output": "over"}
    return {"id": "m", "initial": "work", "states": {"work": work, "over": over}, **root}


ACTIONS = {
    "keep": lambda step: step.context.update(got=step.payload),
    "total": lambda step: {"event": step.event},
}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"output": {"total": 3}}, {"total": 3}),
        ({"output": 0}, 0),
        ({"data": {"total": 3}}, {"total": 3}),
        ({"x-output": "total"}, {"event": "end"}),
    ],
)
def test_on_done_gets_the_output_also_after_export(written, expected):
    machine = Machine.from_xstate(job({"type": "final", **written}), ACTIONS)
    again = Machine.from_xstate(json.dumps(machine.to_xstate()), **machine.xstate_options())
    for each in (machine, again):
        assert after(each, "end").context == {"got": expected}


@pytest.mark.parametrize(("root", "expected"), [({}, "over"), ({"output": [1]}, [1])])
def test_a_finished_machine_has_an_output(root, expected):
    machine = Machine.from_xstate(job({"type": "final"}, **root), ACTIONS)
    assert (after(machine).output, after(machine, "end").output) == (None, expected)


def test_an_output_that_cannot_work_is_refused():
    config = job({"type": "final", "output": "{{({ context }) => context}}"})
    with pytest.raises(ChartError, match="is JavaScript"):
        Machine.from_xstate(config, ACTIONS)
    assert [f.code for f in Machine.from_xstate(config, strict=False).lint()] == ["no_output"]
    with pytest.raises(ChartError, match="no step follows"):
        chart({"end": Final(output=print)})


def test_an_always_that_changes_nothing_runs_once_for_each_event():
    seen = []
    look = To(do=lambda step: seen.append(step.context["n"]))
    on = {"poke": To(do=lambda step: step.raise_event("add")), "add": To(do=count)}
    after(chart({"a": State(always=look, on=on)}, context={"n": 0}), "poke")
    assert seen == [0, 0, 1]


def test_an_always_that_edits_the_row_repeats():
    def add(step):
        step.instance.items.append(1)

    row = SimpleNamespace(items=[])
    chart({"a": State(always=To(guard=lambda step: len(row.items) < 3, do=add))}).start(
        instance=row
    )
    assert row.items == [1, 1, 1]


def test_a_stringified_machine_is_told_from_its_config():
    stringified = {"id": "m", "key": "m", "type": "compound", "initial": {"target": ["#m.a"]}}
    stringified |= {"history": False, "states": {}, "on": {}, "transitions": [], "order": -1}
    with pytest.raises(ChartError, match=r"JSON.stringify\(machine.config\)"):
        Machine.from_xstate(json.dumps(stringified))
