from django_statekit.recipes import debounce
from tests.recipes.helpers import DAY, heard, lasts


def test_each_input_restarts_the_wait_and_the_last_is_committed_once(run):
    chart = debounce()
    commits, machine = heard(chart, "commit"), run(chart)
    for text in ("a", "ab"):
        machine.send("input", text)
        assert machine.wait(0.2) == "debouncing"
    machine.send("input", "abc")
    assert machine.context.value is None
    assert lasts(machine, "debouncing", 0.3)
    assert (machine.wait(DAY), machine.context.value, commits) == ("idle", "abc", ["abc"])
    machine.send("input")
    assert (machine.wait(DAY), commits) == ("idle", ["abc", None])
