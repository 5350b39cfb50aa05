import pytest

from django_statekit.recipes import optimistic_update
from tests.recipes.helpers import DAY, lasts, refused


@pytest.fixture
def machine(run):
    machine = run(optimistic_update(initial={"likes": 1}))
    assert (machine.send("update", {"likes": 2}), machine.context.value) == (
        "pending",
        {"likes": 2},
    )
    return machine


def test_a_failure_rolls_back_to_the_last_confirmed_value(machine):
    machine.send("server_success", "ok")
    assert (machine.wait(DAY), machine.context.value) == ("idle", {"likes": 2})
    machine.send("update", {"likes": 3})
    assert refused(machine, "update", {"likes": 4}).code == "wrong_state"
    assert machine.send("server_failure", "no") == "idle"
    assert (machine.context.value, machine.context.error) == ({"likes": 2}, "no")


def test_a_timeout_rolls_back_and_its_late_reply_is_refused(machine):
    assert lasts(machine, "pending", 10)
    assert (machine.context.value, machine.context.error) == ({"likes": 1}, "timeout")
    assert refused(machine, "server_success").code == "wrong_state"
    machine.send("update", {"likes": 5})
    for reply in ("server_success", "server_failure"):
        assert refused(machine, reply, {"reply_to": 1}).code == "guard_failed"
