from django_statekit.recipes import throttle
from tests.recipes.helpers import DAY, heard, lasts


def test_input_during_the_cooldown_is_ignored_and_does_not_extend_it(run):
    chart = throttle()
    commits, machine = heard(chart, "commit"), run(chart)
    machine.send("input", 1)
    machine.wait(0.06)
    assert (machine.send("input", 2), machine.context.value) == ("cooldown", 1)
    assert lasts(machine, "cooldown", 0.04)
    machine.send("input", 3)
    assert (machine.wait(DAY), commits) == ("ready", [1, 3])
