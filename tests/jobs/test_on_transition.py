import pytest
from django.contrib.auth.models import User
from django.db import transaction
from pydantic import BaseModel, SecretStr

from django_statekit import (
    SYSTEM,
    ChartError,
    Event,
    Executor,
    Invoke,
    Machine,
    State,
    To,
    VirtualClock,
)
from django_statekit.middleware import Logging
from django_statekit.models import Entry, Job, forget_actor
from django_statekit.retry import Retry
from tests.app.models import Thing


class Card(BaseModel):
    number: SecretStr


def flaky(heard):
    """Fails the first time that it hears each step."""

    def listener(call):
        if call.attempt == 1:
            raise OSError
        heard.append((call.entry.event, call.entry.source, call.entry.target))

    return listener


@pytest.fixture
def machine(mount):
    on = {"pay": "b", "shout": To(do=lambda step: step.emit("noise")), "go": "c"}
    on["vanish"] = To(do=lambda step: step.instance.delete())
    states = {
        "a": State(on=on),
        "b": State(invoke=Invoke(lambda call: 7, name="charge", on_done="c")),
        "c": State(after={60: "a"}),
    }
    machine = Machine("m", initial="a", events={"pay": Event(payload=Card)}, states=states)
    mount(machine)
    return machine


@pytest.fixture
def calls(machine):
    machine.on_transition((calls := []).append)
    return calls


STORY = [
    ("pay", "a", "b"),
    ("statekit.result.b.charge", "b", "c"),
    ("statekit.after.c.1m", "c", "a"),
]


def test_every_step_is_heard_in_order_although_the_listener_fails(machine, clock):
    machine.on_transition(retry=Retry(attempts=2))(flaky(heard := []))
    Thing.objects.create().send("pay", {"number": "4242"})
    clock.advance(600)
    assert heard == STORY
    assert not Job.objects.filter(kind="output").exists()


def test_an_executor_tells_the_same_story(machine):
    machine.on_transition(flaky(heard := []))
    Executor(machine, clock=(clock := VirtualClock())).send("pay", {"number": "4242"})
    clock.advance(600)
    assert heard == STORY


def test_the_call_has_the_stored_entry_and_the_typed_payload(calls, clock):
    thing, ann = Thing.objects.create(), User.objects.create(username="ann")
    entry = thing.send("pay", {"number": "4242"}, actor=ann, reason="Why not")
    assert calls == []
    clock.advance(0)
    call = calls[0]
    assert (call.entry, call.entry.actor.label, call.entry.reason) == (entry, "ann", "Why not")
    assert (call.event, call.instance) == ("pay", thing)
    assert call.payload.number.get_secret_value() == "4242"
    assert "4242" not in str(call.entry.payload)


def test_bulk_sends_force_and_deletion_are_heard_and_a_rollback_is_not(calls, clock):
    one, other = Thing.objects.create(), Thing.objects.create()
    with transaction.atomic():
        one.send("go")
        transaction.set_rollback(True)
    Thing.objects.all().send("shout")
    one.state_machine.force("c", actor=SYSTEM, reason="Stuck")
    other.send("vanish")
    clock.advance(0)
    assert sorted(call.entry.event for call in calls) == [
        "shout",
        "shout",
        "statekit.force",
        "vanish",
    ]


def test_a_listener_of_all_outputs_hears_no_steps(machine, calls, clock):
    machine.on_output("*")((outputs := []).append)
    Thing.objects.create().send("shout")
    clock.advance(0)
    assert ([c.event for c in outputs], [c.event for c in calls]) == (["noise"], ["shout"])


def test_a_step_is_still_heard_once_its_entry_is_pruned(calls, clock):
    Thing.objects.create().send("go")
    Entry.objects.all().delete()
    clock.advance(0)
    assert (calls[0].entry.version, calls[0].entry.target) == (2, "c")


@pytest.mark.django_db(databases=["default", "other"])
def test_a_forgotten_actor_is_not_heard(calls, clock):
    Thing.objects.create().send("go", actor="ann")
    forget_actor("ann")
    clock.advance(0)
    assert calls[0].entry.actor.label == ""


def test_it_takes_the_options_of_on_output(machine, clock):
    machine.on_transition(middleware=[Logging()], queue="audit")(lambda call: None)
    Thing.objects.create().send("shout")
    assert Job.objects.get().queue == "audit"


def test_it_takes_no_event(machine):
    with pytest.raises(ChartError, match="hears every step"):
        machine.on_transition("pay")


@pytest.mark.parametrize("driver", ["row", "executor"])
def test_a_deferred_event_is_heard_when_it_is_applied(mount, clock, driver):
    states = {
        "a": State(defer=["pay", "late"], on={"go": "b"}),
        "b": State(on={"pay": "c"}),
        "c": State(on={"back": "d"}),
        "d": State(on={"late": "a"}),
    }
    machine = Machine("m", initial="a", states=states)
    machine.on_transition((calls := []).append)
    running = mount(machine).objects.create() if driver == "row" else Executor(machine, clock=clock)
    for event in ("pay", "late", "go"):
        running.send(event, {"n": event}, actor="ann")
    clock.advance(0)
    heard = [(call.entry.event, call.payload, str(call.entry.actor)) for call in calls]
    assert heard == [("go", {"n": "go"}, "ann"), ("pay", {"n": "pay"}, "ann")]
