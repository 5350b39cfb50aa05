from datetime import timedelta

import pytest

from django_statekit.retry import Constant, Exponential, Linear, Retry, as_timedelta


@pytest.mark.parametrize(
    ("backoff", "seconds"),
    [
        (Constant(2), [2, 2, 2, 2]),
        (Linear(timedelta(seconds=2)), [2, 4, 6, 8]),
        (Linear(2, cap=5), [2, 4, 5, 5]),
        (Exponential(1), [1, 2, 4, 8]),
        (Exponential(0.5, factor=3, cap=10), [0.5, 1.5, 4.5, 10]),
    ],
)
def test_waits(backoff, seconds):
    assert [backoff(n) for n in (1, 2, 3, 4)] == [timedelta(seconds=s) for s in seconds]


@pytest.mark.parametrize("attempt", [60, 1025, 10**400])
def test_growth_never_overflows(attempt):
    assert Exponential(1, cap=60)(attempt) == timedelta(seconds=60)
    assert Exponential(1)(attempt) == timedelta(days=365)
    assert Exponential(0)(attempt) == timedelta(0)
    assert Linear(1, cap=60)(attempt) == timedelta(seconds=60)


def test_jitter_spreads_capped_waits_below_the_cap():
    waits = {Exponential(1, cap=8, jitter=0.25)(20).total_seconds() for _ in range(200)}
    assert len(waits) > 100
    assert 6 <= min(waits) <= max(waits) <= 8


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), 10**400, timedelta(seconds=-1)])
def test_unusable_durations_are_refused(value):
    with pytest.raises(ValueError, match="not a usable duration"):
        as_timedelta(value)


@pytest.mark.parametrize("value", ["5", None, True])
def test_other_types_are_not_durations(value):
    with pytest.raises(TypeError, match="not a duration"):
        as_timedelta(value)


@pytest.mark.parametrize("option", ["jitter", "factor"])
def test_options_out_of_range_are_named(option):
    with pytest.raises(ValueError, match=option):
        Exponential(1, **{option: -1})


def test_the_default_policy_has_jitter():
    waits = {Retry().backoff(3).total_seconds() for _ in range(20)}
    assert len(waits) > 1
    assert all(3 <= wait <= 4 for wait in waits)
