from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection, transaction
from django.db.models import QuerySet
from django.db.models.signals import post_save

from django_statekit import EventRefused
from django_statekit.models import Entry, Job
from django_statekit.signals import post_transition
from django_statekit.testing import virtual_time
from tests.helpers import events, fresh

from .models import (
    HOUR,
    ChildOfPlain,
    ChildTicket,
    Filtered,
    GrandchildTicket,
    Invoice,
    Letter,
    OneToOneKey,
    Owner,
    PlainManager,
    ProxyTicket,
    TextKey,
    Ticket,
    UUIDKey,
)

pytestmark = pytest.mark.django_db
both_databases = pytest.mark.django_db(databases=["default", "other"])

SHAPES = {
    "uuid": UUIDKey,
    "uuid as text": lambda: UUIDKey(pk="0AF7651916CD43DD8448EB211C80319C"),
    "text": lambda: TextKey(pk="a/b é'%s \"|"),
    "64 bits": lambda: Ticket(pk=2**63 - 2),
    "zero-like text": lambda: TextKey(pk="007"),
    "one to one": lambda: OneToOneKey(owner=Owner.objects.create()),
    "proxy": ProxyTicket,
    "child": ChildTicket,
    "grandchild": GrandchildTicket,
    "child of a plain model": ChildOfPlain,
    "filtered manager": Filtered,
    "plain manager": PlainManager,
    "own send": Letter,
}
if connection.vendor == "mysql":
    # Its counter would be left at the limit, even after the rollback.
    SHAPES["64 bits"] = lambda: Ticket(pk=2**60 + 1)


@pytest.mark.usefixtures("write_path")
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_starts_moves_times_out_and_has_a_history(shape, clock):
    row = SHAPES[shape]()
    row.save()
    stale = fresh(row)
    assert row.state_machine.send("open", key="k").version == 2
    assert stale.state_machine.send("open", key="k").replayed
    row.note = "kept"
    row.save()
    assert row.state_machine.jobs().count() == 1
    clock.advance(HOUR)
    row.refresh_from_db()
    assert (row.state, row.entries, row.note) == ("closed", 2, "kept")
    assert row.state_machine.snapshot.context["closed_as"] == type(row).__name__
    assert (events(row), Job.objects.count()) == (["create", "open", "after"], 0)


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "plain manager"])
def test_every_shape_takes_a_bulk_send(shape, clock):
    row = SHAPES[shape]()
    row.save()
    rows = type(row).objects.all()
    assert list(rows.send("work").refused) == [fresh(row).pk]
    assert rows.in_state("new").send("open").applied == 1
    assert events(row) == ["create", "open"]


def test_one_row_has_one_history_and_one_timer_however_it_is_reached(clock):
    row = GrandchildTicket.objects.create()
    Ticket.objects.get().send("open")
    for model in (ProxyTicket, ChildTicket, GrandchildTicket):
        model.objects.get().send("work")
        assert model.objects.all().send("work").applied == 1
    assert events(Ticket.objects.get()) == events(row) == ["create", "open", *["work"] * 6]
    assert Job.objects.count() == 1


def test_a_child_can_be_added_to_a_stored_parent_and_taken_away_again(clock):
    parent = Ticket.objects.create()
    parent.send("open")
    ChildTicket(ticket_ptr=parent).save()
    assert events(ChildTicket.objects.get()) == ["create", "open"]
    child = ChildTicket.objects.create()
    key = child.pk
    child.delete(keep_parents=True)
    clock.advance(24 * HOUR)
    assert Ticket.objects.get(pk=key).state == "closed"


@pytest.mark.parametrize("models", [(Ticket, ProxyTicket, GrandchildTicket), (ChildOfPlain,) * 2])
def test_sends_and_saves_through_any_class_share_one_lock(together, models):
    row = models[-1].objects.create()
    row.send("open")

    def sender(model):
        return lambda: [model.objects.get().send("work") for _ in range(30)]

    def saver():
        for _ in range(60):
            models[-1].objects.get().save()

    together(saver, *map(sender, models))
    assert fresh(row).state_machine.snapshot.context["worked"] == 30 * len(models)


@pytest.mark.usefixtures("write_path")
def test_two_machines_on_one_row_keep_apart(clock):
    row = Invoice.objects.create(due_at=clock.now() + HOUR)
    stale = fresh(row)
    row.send("open", key="k")
    stale.save()
    with pytest.raises(EventRefused, match="pay"):
        row.send("pay")
    clock.advance(2 * HOUR)
    row.refresh_from_db()
    assert (row.state, row.billing) == ("closed", "overdue")
    assert (events(row), events(row, "billing")) == (
        ["create", "open", "after"],
        ["create", "after"],
    )
    other = Invoice.objects.create()
    assert Invoice.objects.in_state("unpaid", field="billing").send("pay", field="billing").applied
    assert (fresh(other).state, fresh(other).billing) == ("new", "paid")
    with pytest.raises(LookupError, match="It has: state, billing"):
        Invoice.objects.all().send("pay", field="biling")


def test_both_machines_start_once_when_a_receiver_saves_the_new_row_again():
    def save_again(instance, created, **kwargs):
        if created:
            instance.save()

    post_save.connect(save_again, Invoice)
    try:
        row = Invoice.objects.create()
    finally:
        post_save.disconnect(save_again, Invoice)
    assert (fresh(row).entries, events(row), events(row, "billing")) == (1, ["create"], ["create"])


class Replicated:
    """Reads go to a replica that has none of the rows yet."""

    def db_for_read(self, model, **hints):
        return "default"

    def db_for_write(self, model, **hints):
        return "other"


@both_databases
def test_everything_about_a_row_is_on_its_write_database(settings, django_assert_num_queries):
    settings.DATABASE_ROUTERS = [Replicated()]
    with virtual_time() as clock:
        with django_assert_num_queries(0):
            row = Ticket.objects.create()
            Ticket.objects.bulk_create([Ticket(), Ticket()], ignore_conflicts=True)
            row._state.db = "default"  # as if it had been read from the replica
            row.send("open", key="k")
            assert row.send("open", key="k").replayed
            assert Ticket.objects.in_state("new").send("open").applied == 2
            assert row.state_machine.jobs().count() == 1
            invoice = Invoice.objects.create()
            Invoice.objects.update(due_at=clock.now())
        clock.advance(HOUR)
    assert (events(row), events(invoice, "billing")) == (
        ["create", "open", "after"],
        ["create", "after"],
    )
    assert not Entry.objects.using("default").exists()


@both_databases
def test_rows_with_one_key_in_two_databases_are_served_apart(django_capture_on_commit_callbacks):
    seen = []

    def note(instance, **kwargs):
        seen.append(instance._state.db)

    post_transition.connect(note, Ticket)
    with virtual_time() as clock:
        here, there = (Ticket.objects.using(db).create(pk=1) for db in ("default", "other"))
        with django_capture_on_commit_callbacks(using="other", execute=True):
            there.send("open")
        assert seen == ["other"]
        clock.advance(HOUR)
    post_transition.disconnect(note, Ticket)
    assert (fresh(here).state, fresh(there).state) == ("new", "closed")


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize(
    "start", [datetime(2031, 3, 30, 0, 30, tzinfo=UTC), datetime(2031, 10, 26, 0, 30, tzinfo=UTC)]
)
def test_an_hour_is_an_hour_across_a_clock_change(transactional_db, settings, use_tz, start):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Europe/Berlin"
    due_at = start + 2 * HOUR
    if not use_tz:
        due_at = due_at.astimezone().replace(tzinfo=None)
    with virtual_time(start) as clock:
        row = Invoice.objects.create(due_at=due_at)
        row.send("open")
        assert {job.due_at for job in Job.objects.all()} == {start + HOUR, start + 3 * HOUR}
        clock.advance(HOUR - timedelta(seconds=1))
        assert Invoice.objects.in_state("open", longer_than=3598).get() == row
        clock.advance(1)
    assert fresh(row).state == "closed"
    assert (row.state_machine.history().last().created_at.tzinfo is not None) == use_tz


@pytest.mark.parametrize("write", ["save", "only", "update", "bulk_update", "upsert"])
@pytest.mark.parametrize(("first", "then"), [(5, 2), (2, 5), (None, 2), (2, None)])
def test_a_deadline_follows_its_field(clock, write, first, then):
    first_at, due_at = (hours and clock.now() + hours * HOUR for hours in (first, then))
    row = Invoice.objects.create(due_at=first_at)
    if write == "only":
        row = Invoice.objects.only("due_at").get()
    row.due_at = due_at
    if write == "update":
        assert Invoice.objects.filter(due_at=first_at).update(due_at=due_at) == 1
    elif write == "bulk_update":
        Invoice.objects.bulk_update([row], ["due_at"])
    elif write == "upsert":
        target = ["id"] if connection.features.supports_update_conflicts_with_target else None
        Invoice.objects.bulk_create(
            [row], update_conflicts=True, update_fields=["due_at"], unique_fields=target
        )
    else:
        row.save()
        assert row.billing_data == fresh(row).billing_data
    expected = [due_at + HOUR] if then else []
    assert [job.due_at for job in row.billing_machine.jobs()] == expected
    clock.advance(((then or 9) + 1) * HOUR - timedelta(seconds=1))
    assert fresh(row).billing == "unpaid"
    clock.advance(1)
    assert fresh(row).billing == ("overdue" if then else "unpaid")


def test_a_deadline_moved_later_behind_the_librarys_back_is_postponed(clock):
    row = Invoice.objects.create(due_at=clock.now())
    QuerySet(Invoice).update(due_at=clock.now() + HOUR)
    clock.advance(HOUR)
    assert fresh(row).billing == "unpaid"
    clock.advance(HOUR)
    assert fresh(row).billing == "overdue"


def test_deadlines_updated_beside_each_other_end_with_the_stored_value(together):
    row, start = Invoice.objects.create(), datetime(2040, 1, 1, tzinfo=UTC)

    def mover(first):
        return lambda: [
            Invoice.objects.update(due_at=start + n * HOUR) for n in range(first, 40, 2)
        ]

    together(mover(0), mover(1))
    assert row.billing_machine.jobs().get().due_at == fresh(row).due_at + HOUR


def test_a_deadline_goes_by_what_was_stored(clock):
    row = Invoice.objects.create(due_at=clock.now())
    row.due_at += HOUR
    row.save(update_fields=["note"])
    with pytest.raises(ZeroDivisionError), transaction.atomic():  # noqa: PT012
        row.save()
        raise ZeroDivisionError
    assert row.billing_machine.jobs().get().due_at == clock.now() + HOUR
