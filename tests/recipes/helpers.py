import pytest

from django_statekit import EventRefused

DAY = 86_400
TICK = 0.000_001


class Killed(BaseException):
    """Leaves an attempt as a dead worker would: claimed, and never reported."""


def refused(machine, event, payload=None):
    """Sends an event that must change nothing, and returns its refusal."""
    before = machine.state, machine.context
    with pytest.raises(EventRefused) as caught:
        machine.send(event, payload)
    assert (machine.state, machine.context) == before
    return caught.value


def lasts(machine, state, seconds):
    """Whether the machine stays in `state` for exactly this long."""
    return machine.wait(seconds - TICK) == state and machine.wait(TICK) != state


def heard(chart, output):
    payloads = []
    chart.on_output(output)(lambda call: payloads.append(call.payload))
    return payloads
