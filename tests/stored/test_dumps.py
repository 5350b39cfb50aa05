"""What any released version stored must carry on in this one."""

from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from django.core.management import call_command

from django_statekit import Stranded
from django_statekit.charts.storage import FORMAT
from django_statekit.models import Job
from django_statekit.testing import virtual_time

from .dump import START
from .models import Purchase, calls

AMOUNT = Decimal("12.50")


@pytest.fixture(params=range(1, FORMAT + 1))
def clock(request, db):
    calls.clear()
    call_command("loaddata", Path(__file__).with_name(f"format_{request.param}.json"), verbosity=0)
    with virtual_time(START) as clock:
        yield clock


def row(name):
    return Purchase.objects.get(name=name)


def made(kind):
    return [call for found, call in calls if found == kind]


def test_timers_fire_at_their_stored_times(clock):
    clock.advance(timedelta(minutes=59))
    assert (row("deadline").state, row("timer").state) == ("waiting", "waiting")
    clock.advance(timedelta(minutes=1))
    assert (row("deadline").state, row("timer").state) == ("expired", "waiting")
    clock.advance(timedelta(hours=23))
    assert row("timer").state == "expired"
    assert not Job.objects.exclude(status__in=Job.FINISHED).exclude(object_id="rented").exists()


def test_calls_go_on_from_where_they_were(clock):
    keys = {job.object_id: job.id.hex for job in Job.objects.exclude(kind="timer")}
    clock.advance(timedelta(hours=1))
    attempts = {"not called": 1, "backing off": 2, "worker died": 2}
    assert {c.instance.name: (c.attempt, c.key) for c in made("charge")} == {
        name: (attempt, keys[name]) for name, attempt in attempts.items()
    }
    for name in [*attempts, "result stored"]:
        assert row(name).state == "fulfilment.box.open|fulfilment.label"
        assert row(name).state_machine.snapshot.context.paid == AMOUNT
    assert [(call.key, call.result) for call in made("refund")] == [(keys["to refund"], AMOUNT)]


def test_outputs_and_messages_arrive(clock):
    clock.advance(0)
    assert [call.payload for call in made("hear")] == ["first", "second"]
    assert row("parent").state == "cancelled"


def test_history_memory_and_keys_hold(clock):
    held = row("held")
    replay = held.send("pay", {"amount": "12.50"}, key="first try", actor="ada")
    assert (replay.replayed, replay.payload, replay.actor.label) == (
        True,
        {"amount": AMOUNT},
        "ada",
    )
    assert held.send("release").target == "fulfilment.box.shut|fulfilment.label"
    assert [entry.version for entry in held.state_machine.history()] == [1, 2, 3, 4, 5, 6]
    assert row("adopted").send("release").version == 2


@pytest.mark.parametrize("clock", range(2, FORMAT + 1), indirect=True)
def test_ticks_and_deferred_events_hold(clock):
    clock.advance(timedelta(days=40))
    assert made("bill") == [1]
    (rented := row("rented")).send("give_back")
    last = rented.state_machine.history().last()
    assert (last.target, last.actor.label, last.reason) == ("cancelled", "ada", "Moving house.")
    assert last.payload == {"fee": Decimal("1.50")}


def test_a_later_format_is_refused_rather_than_misread(clock):
    data = row("timer").state_data | {"format": FORMAT + 1}
    Purchase.objects.filter(name="timer").update(state_data=data)
    with pytest.raises(Stranded, match="newer django-statekit"):
        row("timer").send("cancel")
