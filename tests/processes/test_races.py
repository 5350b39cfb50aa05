from collections import Counter
from contextlib import nullcontext

import pytest
from django.db import transaction

from django_statekit import EventRefused
from django_statekit.models import Entry

from .cluster import committed
from .forking import in_processes
from .models import Errand, Ticket
from .rows import events, state_of

pytestmark = committed


@pytest.mark.parametrize("around", [nullcontext, transaction.atomic])
def test_a_one_shot_event_from_eight_processes_moves_each_row_once(around):
    with transaction.atomic():
        tickets = [Ticket.objects.create() for _ in range(200)]

    def use_all(number):
        outcomes = Counter()
        for ticket in tickets:
            try:
                with around():
                    ticket.send("use")
                outcomes["applied"] += 1
            except EventRefused as refusal:
                outcomes[refusal.code] += 1
        return outcomes

    assert sum(in_processes(8, use_all), Counter()) == {"applied": 200, "wrong_state": 1400}
    assert Ticket.objects.filter(state="used").count() == 200
    used = Entry.objects.filter(event="use").values_list("object_id", flat=True)
    assert sorted(used) == sorted(str(ticket.pk) for ticket in tickets)


def test_increments_from_eight_processes_are_all_kept():
    ticket = Ticket.objects.create()

    told = in_processes(8, lambda n: [ticket.send("increment").version for _ in range(100)])

    ticket.refresh_from_db()
    assert ticket.state_machine.snapshot.context == {"count": 800}
    assert [entry.version for entry in ticket.state_machine.history()] == list(range(1, 802))
    assert sorted(version for versions in told for version in versions) == list(range(2, 802))


def test_a_key_sent_by_eight_processes_applies_once():
    ticket = Ticket.objects.create()

    replayed = in_processes(8, lambda n: ticket.send("increment", key="webhook").replayed)

    assert sorted(replayed) == [False] + [True] * 7
    assert events(ticket) == ["increment"]


def test_a_save_made_stale_by_another_process_keeps_its_edit_and_the_state():
    ticket = Ticket.objects.create()
    in_processes(1, lambda n: ticket.send("use").version)

    ticket.note = "edited"
    ticket.save()

    assert ticket.state == "used"
    assert Ticket.objects.values_list("state", "note").get() == ("used", "edited")


def test_a_row_deleted_by_another_process_says_so():
    ticket = Ticket.objects.create()
    in_processes(1, lambda n: Ticket.objects.all().delete())

    with pytest.raises(Ticket.DoesNotExist, match=f"Ticket {ticket.pk} is no longer in"):
        ticket.send("use")

    assert ticket.state == "new"
    assert not Entry.objects.filter(event="use").exists()


@pytest.mark.parametrize(
    ("event", "payload", "cause"),
    [("ecoh", None, 'Did you mean "echo"'), ("cancel", None, '"idle"'), ("echo", {}, "amount")],
)
def test_a_wrong_send_names_its_cause_and_commits_nothing(event, payload, cause):
    errand = Errand.objects.create()

    with pytest.raises(EventRefused, match=cause):
        errand.send(event, payload)

    assert in_processes(1, lambda n: (state_of(errand), events(errand))) == [("idle", [])]
