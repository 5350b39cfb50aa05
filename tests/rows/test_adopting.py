"""An adopted row leaves a state that no row is meant to rest in."""

from io import StringIO

import pytest
from django.core.management import call_command
from django.db.models import QuerySet

from django_statekit import SYSTEM, EventRefused, Final, Machine, State, To
from django_statekit.testing import place
from tests.app.models import Thing
from tests.helpers import events, fresh


@pytest.fixture
def ran(mount):
    ran = []

    def note(name):
        return lambda step: ran.append(name)

    states = {
        "new": State(),
        "routing": State(entry=note("routing"), always=To("open", do=note("always"))),
        "held": State(always=To("open", guard=lambda step: False)),
        "box": State(initial="x", states={"x": State(), "y": Final()}, on_done="open"),
        "open": State(entry=note("open"), on={"close": "closed"}, after={60: "closed"}),
        "closed": Final(exit=note("closed")),
    }
    mount(Machine("m", initial="new", states=states))
    return ran


def old_row(state):
    row = Thing.objects.create()
    QuerySet(Thing).filter(pk=row.pk).update(state=state, state_data=None)
    return fresh(row)


def test_always_is_taken_before_the_first_event(ran):
    row = old_row("routing")
    assert row.send("close").source == "open"
    assert (events(row), ran[:2]) == (["adopt", "settle", "close"], ["always", "open"])


def test_a_refused_event_does_not_put_the_row_back(ran):
    row = old_row("routing")
    with pytest.raises(EventRefused, match="has changed"):
        row.send("close", version=0)
    assert fresh(row).state == "open"


def test_the_doctor_moves_on_only_the_rows_that_can(ran, clock):
    rows = [old_row(state) for state in ("routing", "box.y", "held", "closed")]
    call_command("statekit", "doctor", "--fix", "--database=default", stdout=StringIO())
    assert [fresh(row).state for row in rows] == ["open", "open", "held", "closed"]
    assert [fresh(row).state_machine.version for row in rows] == [2, 2, 1, 1]
    assert ran == ["always", "open", "open"]
    clock.advance(60)
    assert fresh(rows[0]).state == "closed"


def test_a_row_that_is_created_or_updated_into_such_a_state(ran):
    assert Thing.objects.create(state="routing").state == "open"
    Thing.objects.update(state="box.y")
    assert Thing.objects.get().state == "open"


def test_force_and_place_run_nothing_of_the_old_state(ran):
    row = old_row("routing")
    row.state_machine.force("new", actor=SYSTEM, reason="Repair")
    assert (events(row), place(row, "routing").state, ran) == (["adopt", "force"], "routing", [])
