"""Old and new code take turns on one row, as they do during a deploy."""

from dataclasses import dataclass

import pytest

from django_statekit import SYSTEM, EventRefused, Invoke, Machine, State, To, Unstorable
from django_statekit.tables import Job
from django_statekit.testing import virtual_time


@dataclass
class Old:
    failures: int = 0


@dataclass
class New(Old):
    coupon: str = ""


def deploy(context, action, call=print, **options):
    a = State(on={"go": To(do=action), "call": "calling"}, **options)
    states = {"a": a, "b": State(), "calling": State(invoke=Invoke(call, name="call"))}
    return Machine("m", initial="a", context=context, states=states)


def set_coupon(step):
    step.context.coupon = "SAVE"


def start_again(step):
    step.context = Old(failures=1)


def test_old_code_keeps_what_new_code_stored(mount):
    model = mount(deploy(New, set_coupon))
    row = model.objects.create()
    row.send("go")
    model.objects.update(state_data=row.state_data | {"newer": [1]})
    mount(deploy(Old, start_again))
    row.send("go")
    row.state_machine.force("b", actor=SYSTEM, reason="test")
    model.objects.update(state="a")
    row.send("call")
    data = model.objects.get().state_data
    assert (data["context"], data["newer"]) == ({"failures": 1, "coupon": "SAVE"}, [1])
    assert Job.objects.get().data["context"] == data["context"]
    assert "run" not in row.state_machine.machine.dump(row.state_machine.snapshot)


def test_old_code_does_not_make_a_new_timer_fire_twice(mount):
    fired = []
    new = deploy(None, print, after={60: To(do=fired.append)})
    with virtual_time() as clock:
        row = mount(new).objects.create()
        clock.advance(60)
        for machine in (deploy(None, print), new):
            mount(machine)
            row.send("go")
            clock.advance(60)
    assert len(fired) == 1


def test_a_misspelt_field_undoes_the_step(mount):
    model = mount(deploy(Old, lambda step: setattr(step.context, "failurs", 5)))
    row = model.objects.create()
    before = model.objects.get().state_data
    with pytest.raises(Unstorable, match='Did you mean "failures"'):
        row.send("go")
    assert model.objects.get().state_data == before


@pytest.mark.parametrize("key", [None, "once"])
def test_a_huge_integer_is_refused(mount, key):
    row = mount(deploy(None, print)).objects.create()
    with pytest.raises(EventRefused, match="4,300 digits"):
        row.send("go", 10**5000, key=key)
    assert row.send("go", 10**4300 - 1, key=key).payload == 10**4300 - 1
