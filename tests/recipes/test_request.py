import pytest

from django_statekit.recipes import request as request_recipe
from tests.recipes.helpers import DAY, refused


def test_fetch_refresh_retry_and_reset(run):
    machine = run(request_recipe())
    machine.send("fetch", {"page": 2})
    assert machine.send("success", [1]) == "success"
    assert machine.send("refresh") == "loading"
    assert machine.send("error", "down") == "error"
    assert (machine.context.data, machine.context.error) == ([1], "down")
    assert (machine.send("retry"), machine.context.params) == ("loading", {"page": 2})
    machine.send("success", [2])
    assert (machine.context.data, machine.context.error) == ([2], None)
    assert (machine.send("reset"), machine.context.data) == ("idle", None)


@pytest.mark.parametrize("reply", ["success", "error"])
def test_a_reply_after_cancel_is_refused_even_in_the_next_request(run, reply):
    machine = run(request_recipe())
    machine.send("fetch")
    stale = {"reply_to": machine.context.request_id}
    assert machine.send("cancel") == "idle"
    assert refused(machine, reply).code == "wrong_state"
    machine.send("reset")
    machine.send("fetch")
    assert refused(machine, reply, stale).code == "guard_failed"
    assert machine.send(reply, {"reply_to": machine.context.request_id}) == reply


def test_it_drives_itself_and_repeats_the_same_request(run):
    asked = []

    def load(call):
        asked.append(call.payload)
        return 1 / (len(asked) - 1)

    machine = run(request_recipe(load))
    machine.send("fetch", "url")
    assert (machine.wait(DAY), machine.context.error["type"]) == ("error", "ZeroDivisionError")
    for event, data in [("retry", 1), ("refresh", 0.5)]:
        machine.send(event)
        assert (machine.wait(0), machine.context.data) == ("success", data)
    assert asked == ["url"] * 3


def test_the_result_of_a_cancelled_call_does_not_answer_the_next(run):
    def load(call):
        if call.payload == "old":
            machine.send("cancel")
            machine.send("fetch", "new")
        return call.payload

    machine = run(request_recipe(load))
    machine.send("fetch", "old")
    assert refused(machine, "success", "forged").code == "unknown_event"
    assert (machine.wait(DAY), machine.context.data) == ("success", "new")
