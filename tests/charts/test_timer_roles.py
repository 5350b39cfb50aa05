"""A timer that has fired is known again after an edit to its state's timers."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from django_statekit import At, Machine, State, To
from django_statekit.charts.adopt_and_force import fit_snapshot

START, DAY = datetime(2030, 1, 1, tzinfo=UTC), timedelta(days=1)
ROW = SimpleNamespace(due=START, other=START + 5 * DAY)


def remind(step): ...
def escalate(step): ...


def chart(timers):
    after = {key * DAY if type(key) is int else key: To(do=do) for key, do in timers.items()}
    return Machine("m", initial="a", states={"a": State(after=after)})


def fitted(stored, machine):
    result = fit_snapshot(machine, machine.load(stored), {"a": START}, ROW, START)
    return machine.dump(result.snapshot)


def after_the_first_fired(machine):
    snapshot = machine.start(instance=ROW, now=START).snapshot
    return machine.dump(
        machine.fire(snapshot, snapshot.pending_timers()[0][1], instance=ROW).snapshot
    )


def pending(stored):
    return sorted(name.split()[1] for name, (_, fired) in stored["timers"].items() if not fired)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({7: escalate}, {8: escalate}, []),
        ({7: escalate}, {7: remind}, []),
        ({7: escalate}, {8: remind}, ["8d"]),
        ({7: escalate}, {3: remind, 8: escalate}, ["3d"]),
        ({7: escalate}, {7: remind, 8: escalate}, ["7d"]),
        ({7: remind}, {3: remind, 7: remind}, ["3d"]),
        ({7: remind}, {8: remind, 30: remind}, ["30d"]),
        ({1: remind, 2: escalate}, {2: remind, 3: escalate}, ["3d"]),
        ({1: remind, 2: escalate}, {2: remind, 1: escalate}, ["1d"]),
        ({1: remind, 2: remind}, {2: remind, 1: remind}, ["2d"]),
        ({At("due", DAY): remind}, {At("due", 2 * DAY): remind}, []),
        ({At("due"): remind}, {At("other"): remind}, ["other"]),
    ],
)
def test_which_timers_are_still_to_fire(old, new, expected):
    stored = fitted(after_the_first_fired(chart(old)), chart(new))
    assert pending(stored) == expected
    assert fitted(stored, chart(new)) == stored


def test_old_and_new_code_can_take_turns():
    old, new = chart({7: escalate}), chart({8: escalate})
    stored = after_the_first_fired(old)
    for machine in (new, old, new):
        assert pending(stored := fitted(stored, machine)) == []


def test_a_timer_that_fired_under_the_first_release_is_the_nearest_new_one():
    stored = after_the_first_fired(chart({7: escalate}))
    del stored["roles"]
    assert pending(fitted(stored, chart({2: remind, 8: escalate}))) == ["2d"]
