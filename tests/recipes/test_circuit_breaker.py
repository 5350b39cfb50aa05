import pytest

from django_statekit.recipes import circuit_breaker
from tests.recipes.helpers import lasts, refused


def send_all(machine, *events):
    return [machine.send(event) for event in events]


@pytest.fixture
def opened(run):
    machine = run(circuit_breaker())
    send_all(machine, *["failure"] * 5)
    return machine


def test_it_opens_on_exactly_the_fifth_failure_in_a_row(run):
    machine = run(circuit_breaker())
    send_all(machine, *["failure"] * 4, "success")
    assert send_all(machine, *["request", "failure"] * 5) == [*["closed"] * 9, "open"]


def test_nothing_sent_while_open_moves_the_recovery(opened):
    opened.wait(20)
    assert refused(opened, "request").code == "wrong_state"
    assert send_all(opened, "failure", "success") == ["open", "open"]
    assert lasts(opened, "open", 10)


def test_it_closes_on_exactly_the_third_success_and_counts_afresh(opened):
    opened.wait(30)
    assert send_all(opened, *["request", "success"] * 3) == [*["half_open"] * 5, "closed"]
    assert send_all(opened, *["failure"] * 5) == [*["closed"] * 4, "open"]


def test_one_failure_while_half_open_reopens_it_and_forgets_the_successes(opened):
    opened.wait(30)
    assert send_all(opened, "success", "success", "failure")[-1] == "open"
    assert lasts(opened, "open", 30)
    assert send_all(opened, *["success"] * 3) == ["half_open", "half_open", "closed"]
