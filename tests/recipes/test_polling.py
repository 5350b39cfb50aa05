import pytest

from django_statekit.recipes import polling
from tests.recipes.helpers import DAY, lasts, refused


def test_the_interval_doubles_up_to_the_cap(run):
    machine = run(polling())
    machine.send("start")
    for wait in (1, 2, 4, 8, 16, 30, 30):
        machine.send("status")
        assert lasts(machine, "waiting", wait)


@pytest.mark.parametrize(
    ("status", "state"),
    [
        *((s, "complete") for s in ("complete", "DONE", {"status": "completed"}, {"done": True})),
        *((s, "waiting") for s in ("incomplete", {"status": "running"}, {"done": False}, [1], 1)),
    ],
)
def test_it_judges_the_status_just_received(run, status, state):
    machine = run(polling())
    machine.send("start")
    machine.send("status", "pending")
    machine.wait(1)
    assert (machine.send("status", status), machine.context.status) == (state, status)


@pytest.mark.parametrize(("last", "state"), [(99, "timeout"), (100, "complete")])
def test_the_last_poll_still_counts(run, last, state):
    machine = run(polling(max_polls=2, until=lambda percent: percent == 100))
    machine.send("start")
    assert (machine.send("status", 50), machine.wait(1)) == ("waiting", "polling")
    assert machine.send("status", last) == state


@pytest.mark.parametrize("status", ["done", "pending"])
def test_a_reply_to_an_earlier_poll_is_refused(run, status):
    machine = run(polling())
    machine.send("start")
    machine.send("status")
    machine.wait(1)
    assert refused(machine, "status", {"status": status, "reply_to": 1}).code == "guard_failed"


@pytest.mark.parametrize(("max_polls", "state"), [(2, "timeout"), (4, "complete")])
def test_it_drives_itself_and_an_error_is_one_poll(run, max_polls, state):
    polls = []

    def ask(call):
        polls.append((call.payload, machine.elapsed))
        return {1: "pending", 3: "pending", 4: "done"}[len(polls)]

    machine = run(polling(ask, max_polls=max_polls))
    machine.send("start", "job")
    assert refused(machine, "status", "done").code == "unknown_event"
    assert machine.wait(DAY) == state
    assert polls == [("job", at) for at in (0, 1, 3, 7)[:max_polls]]
