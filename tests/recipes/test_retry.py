import pytest

from django_statekit.recipes import retry
from django_statekit.retry import Linear, Permanent
from tests.recipes.helpers import DAY, Killed, lasts, refused


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({}, [1, 2]),
        ({"attempts": 1}, []),
        ({"attempts": 4}, [1, 2, 4]),
        ({"backoff": Linear(5)}, [5, 10]),
        ({"backoff": 0.5}, [0.5, 0.5]),
    ],
)
def test_waits_grow_until_the_attempts_run_out(run, options, waits):
    machine = run(retry(**options))
    machine.send("start")
    for wait in waits:
        machine.send("failure")
        assert lasts(machine, "waiting", wait)
    assert machine.send("failure", "last") == "failed"
    assert (machine.context.error, machine.context.attempts) == ("last", len(waits) + 1)


def test_it_keeps_the_last_error_and_the_result(run):
    machine = run(retry())
    machine.send("start")
    machine.send("failure", {"error": "down"})
    machine.wait(1)
    assert machine.send("success", 42) == "success"
    assert (machine.context.error, machine.context.result) == ({"error": "down"}, 42)


@pytest.mark.parametrize("event", ["success", "failure"])
def test_a_reply_to_an_earlier_attempt_is_refused(run, event):
    machine = run(retry())
    machine.send("start")
    machine.send("failure", {"reply_to": 1})
    assert refused(machine, event).code == "wrong_state"
    machine.wait(1)
    assert refused(machine, event, {"reply_to": 1}).code == "guard_failed"


def test_it_drives_itself_with_one_key(run):
    calls = []

    def flaky(call):
        calls.append((call.attempt, machine.elapsed, call.payload, call.key))
        if call.attempt < 4:
            raise OSError(f"down {call.attempt}")
        return {"reply_to": "the function's own data"}

    machine = run(retry(flaky, attempts=4))
    machine.send("start", "url")
    assert refused(machine, "success", "forged").code == "unknown_event"
    assert machine.wait(DAY) == "success"
    assert calls == [(n, at, "url", calls[0][3]) for n, at in enumerate([0, 1, 3, 7], 1)]
    assert machine.context.error["message"] == "down 3"
    assert machine.context.result == {"reply_to": "the function's own data"}


class Declined(Permanent):
    pass


@pytest.mark.parametrize(("error", "attempts"), [(OSError, 3), (Declined, 1)])
def test_the_function_is_called_no_more_than_it_should_be(run, error, attempts):
    calls = []

    async def broken(call):
        calls.append(call)
        raise error("no")

    machine = run(retry(invoke=broken))
    machine.send("start")
    assert (machine.wait(DAY), len(calls)) == ("failed", attempts)
    assert machine.context.error["message"] == "no"


def test_a_killed_worker_costs_one_attempt(run):
    def fragile(call):
        if call.attempt == 1:
            raise Killed
        return call.attempt

    machine = run(retry(fragile))
    machine.send("start")
    with pytest.raises(Killed):
        machine.wait(0)
    assert (machine.wait(DAY), machine.context.result) == ("success", 2)
