from datetime import UTC, datetime, timedelta

import pytest

from django_statekit import EventRefused
from django_statekit.recipes import rate_limiter
from tests.recipes.helpers import DAY, lasts, refused


def drain(machine):
    for allowed in range(100):
        try:
            machine.send("request")
        except EventRefused:
            return allowed
    raise AssertionError("The limiter never refused.")


def test_a_request_is_refused_until_the_next_token(run):
    machine = run(rate_limiter())
    assert [machine.send("request") for _ in range(10)] == [*["ready"] * 9, "limited"]
    machine.wait(0.25)
    assert refused(machine, "request").reason.endswith("Try again in 0.75 s.")
    assert lasts(machine, "limited", 0.75)
    assert drain(machine) == 1


def test_it_refills_while_idle_but_not_past_full(run):
    machine = run(rate_limiter())
    for _ in range(5):
        machine.send("request")
    machine.wait(3)
    assert drain(machine) == 8
    machine.wait(DAY)
    assert drain(machine) == 10


@pytest.mark.parametrize(
    ("refill", "period", "gap", "allowed"),
    [(1, 1, 0.7, 21), (0.1, 1, 1, 3), (1, 3, 0.1, 1), (7, 3, 0.5, 35)],
)
def test_no_fraction_is_lost(run, refill, period, gap, allowed):
    machine = run(rate_limiter(tokens=3, refill=refill, period=period))
    drain(machine)
    total = 0
    for _ in range(30):
        machine.wait(gap)
        total += drain(machine)
    assert total == allowed


def test_a_clock_that_steps_back_earns_nothing():
    chart, noon = rate_limiter(tokens=2), datetime(2030, 1, 1, 12, tzinfo=UTC)
    snapshot = chart.start().snapshot
    for now in (noon, noon - timedelta(seconds=5)):
        snapshot = chart.transition(snapshot, "request", now=now).snapshot
    assert chart.refusal(snapshot, "request", now=noon).code == "guard_failed"
