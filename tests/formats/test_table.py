from enum import Enum

import pytest

from django_statekit import ChartError, Event, EventRefused, Machine, To

TASK = [
    ("Ready", ["Initializing", "Error"], "Running"),
    ("NotReady", "Running", "Error"),
    ("Stop", ("Initializing", "Running", "Error"), "Stopped"),
    ("Delete", ["Stopped"], "Deleted"),
]


def test_rows_become_transitions():
    machine = Machine.from_table("task", "Initializing", iter(TASK))
    snapshot, visited = machine.start().snapshot, []
    with pytest.raises(EventRefused, match="accepts: Ready, Stop"):
        machine.transition(snapshot, "Delete")
    for event in ["Ready", "NotReady", "Ready", "Stop", "Delete"]:
        snapshot = machine.transition(snapshot, event).snapshot
        visited.append(snapshot.value)
    assert visited == ["Running", "Error", "Running", "Stopped", "Deleted"]
    assert snapshot.done
    assert machine.lint() == []


def test_rows_take_enum_members_guards_and_machine_options():
    Door = Enum("Door", {"SHUT": "shut", "OPEN": "open"})
    rows = [
        ("push", Door.SHUT, To(Door.OPEN, guard=lambda step: step.payload > 5)),
        ("push", "shut", "shut"),
    ]
    machine = Machine.from_table("door", Door.SHUT, rows, events={"push": Event(payload=int)})
    shut = machine.start().snapshot
    assert [machine.transition(shut, "push", n).snapshot.value for n in "19"] == ["shut", "open"]


@pytest.mark.parametrize(
    ("initial", "rows", "message"),
    [
        ("Initialising", TASK, 'Did you mean "Initializing"'),
        ("a", [("go", "a")], "row 1"),
        ("a", [("go", [], "a")], "no source"),
        ("a", [("go", "a", None)], "row 1"),
        ("a", [("go", "a", "b"), ("go", "a", "c")], "never be taken"),
    ],
)
def test_a_faulty_table_is_refused(initial, rows, message):
    with pytest.raises(ChartError, match=message):
        Machine.from_table("m", initial, rows)
