import pytest
from django.core.management import call_command

from django_statekit import SYSTEM, EventRefused, Executor
from microwave.chart import microwave_machine
from microwave.models import Microwave


@pytest.fixture(params=["in memory", "on a row"])
def microwave(request, clock):
    if request.param == "in memory":
        return Executor(microwave_machine, clock=clock)
    return Microwave.objects.create(name="Kitchen")


def heard(caplog):
    return [message.removeprefix("Microwave: ") for message in caplog.messages]


def test_it_counts_down_and_dings(microwave, clock, caplog):
    microwave.send("start", {"seconds": 25})
    clock.advance(24)
    assert heard(caplog) == ["25 seconds left", "20 seconds left", "10 seconds left"]
    clock.advance(1)
    assert heard(caplog)[3:] == ["ding!"]


def test_the_door_pauses_the_countdown(microwave, clock, caplog):
    microwave.send("start", {"seconds": 10})
    clock.advance(4)
    microwave.send("open_door")
    clock.advance(600)
    with pytest.raises(EventRefused, match="the door is open"):
        microwave.send("resume")
    microwave.send("close_door")
    microwave.send("resume")
    clock.advance(5)
    assert heard(caplog) == ["10 seconds left", "6 seconds left"]
    clock.advance(1)
    assert heard(caplog)[2:] == ["ding!"]


def test_stopping_does_not_ding(microwave, clock, caplog):
    microwave.send("start", {"seconds": 5})
    microwave.send("stop")
    clock.advance(60)
    assert heard(caplog) == ["5 seconds left"]


@pytest.mark.parametrize("then", [None, "stop", "open_door"])
def test_it_can_be_forced_to_heat(clock, then):
    microwave = Microwave.objects.create(name="Kitchen")
    microwave.send("start", {"seconds": 20})
    microwave.send("stop")
    for row in (microwave, Microwave.objects.create(name="New")):
        row.state_machine.force("cooking.heating", actor=SYSTEM, reason="Testing")
        if then and row == microwave:  # The new one has no time left, so it stops at once.
            row.send(then)
        clock.advance(60)
        row.refresh_from_db()
        assert "heating" not in row.state
        assert not row.state_machine.jobs()


def test_the_cook_command(capsys):
    call_command("cook")
    assert capsys.readouterr().out.splitlines()[-1] == " 90 s  cooking.idle|door.closed"
