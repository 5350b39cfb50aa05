import copy
import pickle
from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import django
import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import IntegrityError, models, transaction
from django.forms import modelform_factory
from django.http import HttpResponse
from django.template import Context, Template
from django.test import AsyncClient
from django.urls import path
from django.utils import translation

from django_statekit import At, Machine, State, To
from django_statekit.models import Entry, Job
from django_statekit.testing import virtual_time
from tests.app.models import Thing
from tests.helpers import events, fresh

from .models import HOUR, ChildTicket, Invoice, Legacy, OwnLabel, TextKey, Ticket, UUIDKey

pytestmark = pytest.mark.django_db


@pytest.fixture
def opened(clock):
    row = Ticket.objects.create()
    row.send("open")
    row.send("work")
    return row


@pytest.mark.parametrize("fields", [None, ["state"], ["state_data"]])
def test_refresh_brings_both_columns_and_is_no_assignment(opened, clock, fields):
    clock.advance(HOUR)
    opened.refresh_from_db(fields=fields)
    assert (opened.state, opened.state_machine.version) == ("closed", 4)
    fresh(opened).state_machine.force("new", actor=None, reason="again")
    opened.save()
    assert fresh(opened).state == "new"


def test_deleting_the_attribute_reloads_it(opened, clock):
    clock.advance(HOUR)
    del opened.state
    assert opened.state == "closed"


@pytest.mark.parametrize("method", ["only", "defer"])
@pytest.mark.parametrize("field", ["note", "state", "state_data"])
def test_deferred_fields(opened, method, field):
    rows = getattr(Ticket.objects, method)(field)
    assert rows.get().state_machine.snapshot.context["worked"] == 1
    assert rows.get().can("work")
    stale, sender = rows.get(), rows.get()
    sender.send("work")
    stale.note = "kept"
    stale.save()
    assert (sender.state_machine.version, fresh(opened).state_machine.version) == (4, 4)
    assert fresh(opened).note == "kept"
    stale.state = "closed"
    with pytest.raises(ValueError, match="only events move"):
        stale.save()


@pytest.mark.skipif(django.VERSION < (6, 1), reason="fetch modes are new in Django 6.1")
def test_a_state_fetched_for_peers_is_no_assignment(opened, clock):
    Ticket.objects.create()
    rows = list(Ticket.objects.fetch_mode(models.FETCH_PEERS).only("note").order_by("pk"))
    assert [row.state for row in rows] == ["open", "new"]
    clock.advance(24 * HOUR)
    for row in rows:
        row.save()
    assert Ticket.objects.in_state("closed").count() == 2


def test_full_clean_on_a_stale_row_is_no_assignment(opened, clock):
    Ticket().full_clean()
    clock.advance(HOUR)
    opened.full_clean()
    opened.save()
    assert fresh(opened).state == "closed"


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda row: pickle.loads(pickle.dumps(row))]
)
def test_a_copy_works_and_leaves_the_original_alone(opened, duplicate):
    twin = duplicate(opened)
    entry = twin.send("work")
    assert (twin.state_machine.version, opened.state_machine.version) == (4, 3)
    assert duplicate(entry).version == 4
    assert list(duplicate(Ticket.objects.in_state("open", longer_than=1))) == []
    assert list(duplicate(Ticket.objects.in_state("open")).all()) == [opened]


def test_get_or_create_and_update_or_create(clock):
    row, _ = TextKey.objects.get_or_create(pk="a")
    row.send("open")
    again, created = TextKey.objects.update_or_create(pk="a", defaults={"note": "x"})
    assert (created, again.state, fresh(row).note) == (False, "open", "x")
    with pytest.raises(ValueError, match="only events move"):
        TextKey.objects.update_or_create(pk="a", defaults={"state": "closed"})
    assert events(row) == ["create", "open"]
    assert TextKey.objects.update_or_create(pk="b", defaults={"state": "open"})[0].can("work")


def test_creating_a_taken_key_is_the_integrity_error_that_get_or_create_expects():
    TextKey.objects.create(pk="a")
    with pytest.raises(IntegrityError):
        TextKey.objects.create(pk="a", state="open")


def test_a_row_created_in_a_later_state_gets_timers_and_runs_no_action(clock):
    row = Ticket.objects.create(state="open")
    assert (row.entries, events(row)) == (0, ["create"])
    clock.advance(HOUR)
    assert fresh(row).state == "closed"


def test_a_row_cannot_be_created_in_a_misspelt_state():
    with pytest.raises(ValueError, match=r'no state "opne"\. Did you mean "open"'):
        Ticket.objects.create(state="opne")
    with pytest.raises(ValueError, match='no state "opne"'):
        Ticket.objects.bulk_create([Ticket(), Ticket(state="opne")])
    assert not Ticket.objects.exists()


def test_an_entry_action_may_save_the_row_that_it_starts(mount):
    def count(step):
        step.instance.count += 1
        step.instance.save()

    row = mount(Machine("m", initial="a", states={"a": State(entry=count)})).objects.create()
    assert (fresh(row).count, events(row)) == (1, ["create"])


def test_an_action_may_update_the_field_that_its_own_row_follows(mount, clock):
    def postpone(step):
        Thing.objects.filter(pk=step.instance.pk).update(due_at=step.now + 2 * HOUR)

    states = {"a": State(on={"postpone": To(do=postpone)}, after={At("due_at"): "b"}), "b": State()}
    row = mount(Machine("m", initial="a", states=states)).objects.create(due_at=clock.now() + HOUR)
    row.send("postpone")
    assert Job.objects.get().due_at == clock.now() + 2 * HOUR
    clock.advance(2 * HOUR)
    assert events(row) == ["create", "postpone", "after"]


@pytest.mark.parametrize("ignore_conflicts", [False, True])
@pytest.mark.parametrize("model", [Ticket, UUIDKey, Invoice])
def test_bulk_create_starts_its_rows(clock, model, ignore_conflicts):
    old = model.objects.create(pk=uuid4() if model is UUIDKey else 10**6 + ignore_conflicts)
    rows = [model(), model(pk=None), model(state="open")]
    if ignore_conflicts:
        rows.append(model(pk=old.pk))
    model.objects.bulk_create(iter(rows), batch_size=2, ignore_conflicts=ignore_conflicts)
    stored = model.objects.exclude(pk=old.pk)
    assert sorted(stored.values_list("state", "entries")) == [("new", 1), ("new", 1), ("open", 0)]
    assert [events(row) for row in model.objects.all()] == [["create"]] * 4
    assert all(row.state_machine.version == 1 for row in rows if row.pk)
    clock.advance(24 * HOUR)
    assert model.objects.in_state("closed").count() == 4


def test_bulk_create_is_all_or_nothing(mount):
    mount(Machine("m", initial="a", states={"a": State(entry=lambda s: 1 / s.instance.count)}))
    with pytest.raises(ZeroDivisionError):
        Thing.objects.bulk_create([Thing(count=1), Thing(count=0)])
    assert (Thing.objects.count(), Entry.objects.count()) == (0, 0)


def test_bulk_writes_of_a_state_are_refused(opened):
    with pytest.raises(ValueError, match="only events move"):
        Ticket.objects.bulk_update([opened], ["state"])
    with pytest.raises(ValueError, match="only events move"):
        Ticket.objects.bulk_create([opened], None, False, True, ["state_data"], ["id"])


@pytest.mark.parametrize("adding", [False, True])
@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (Ticket, {"pk": None}),
        (UUIDKey, {"pk": None}),
        (TextKey, {"pk": "copy"}),
        (ChildTicket, {"pk": None, "id": None}),
    ],
)
def test_a_clone_keeps_state_and_context_and_has_its_own_history(clock, model, keys, adding):
    row = model.objects.create(**({"pk": "a"} if model is TextKey else {}))
    row.send("open")
    row.send("work")
    clone = fresh(row)
    for name, value in keys.items():
        setattr(clone, name, value)
    clone._state.adding = adding
    clone.save()
    assert (clone.state, clone.entries, events(clone)) == ("open", 2, ["create"])
    assert clone.state_machine.snapshot.context["worked"] == 1
    clock.advance(HOUR)
    assert (events(row)[-1], events(clone)) == ("after", ["create", "after"])


def test_a_clone_under_a_chosen_key_is_inserted_and_started_together(mount, transactional_db):
    mount(Machine("m", initial="a", states={"a": State(entry=lambda s: 1 / s.instance.count)}))
    clone = Thing.objects.create(count=1)
    clone.pk, clone.count = clone.pk + 1, 0
    with pytest.raises(ZeroDivisionError):
        clone.save()
    assert Thing.objects.count() == 1


def test_a_recreated_key_inherits_nothing(clock):
    TextKey.objects.create(pk="a").send("open", key="k")
    TextKey.objects.all().delete()
    row = TextKey.objects.create(pk="a")
    clock.advance(2 * HOUR)
    assert not row.send("open", key="k").replayed
    assert events(row) == ["create", "open"]


def test_deletes_stay_fast(django_assert_num_queries):
    TextKey.objects.create(pk="a")
    with transaction.atomic(), django_assert_num_queries(1):
        TextKey.objects.all().delete()


def tables():
    return [list(model.objects.order_by("pk").values()) for model in (Ticket, Entry, Job)]


@pytest.mark.parametrize("kind", ["json", "jsonl", "xml"])
def test_a_dump_is_restored_exactly_and_fires_nothing(kind, tmp_path):
    dump = str(tmp_path / f"dump.{kind}")
    with virtual_time(datetime(2031, 1, 1, tzinfo=UTC)) as clock:
        row = ChildTicket.objects.create()
        row.send("open", {"price": Decimal("1.50"), "$decimal": "text"}, key="k")
        before = tables()
        labels = ["models.Ticket", "models.ChildTicket", "django_statekit"]
        call_command("dumpdata", *labels, format=kind, output=dump, verbosity=0)
        for model in (Ticket, Entry, Job):
            model.objects.all().delete()
        call_command("loaddata", dump, verbosity=0)
        assert tables() == before
        clock.advance(HOUR)
        assert events(row) == ["create", "open", "after"]

        call_command("loaddata", dump, verbosity=0)
        assert (fresh(row).state, events(row)) == ("open", ["create", "open", "after", "adopt"])
        assert row.state_machine.history().last().source == "closed"
        clock.advance(0)
        assert events(row) == ["create", "open", "after", "adopt", "after"]


def test_a_model_form_leaves_the_state_alone(opened, clock):
    form = modelform_factory(Ticket, fields="__all__")(
        {"note": "x", "entries": 2, "state": "new", "state_data": "{}"}, instance=opened
    )
    assert set(form.fields) == {"note", "entries", "code"}
    clock.advance(HOUR)
    form.save()
    assert (fresh(opened).state, fresh(opened).note) == ("closed", "x")


def test_a_template_can_read_a_machine_and_cannot_move_it(opened):
    source = (
        "{{ row.get_state_display }} {{ row.state_machine.available_events|join:',' }} "
        "{{ row.state_machine.history|length }}"
    )
    assert Template(source).render(Context({"row": opened})) == "Yes work 3"
    handle, rows = opened.state_machine, Ticket.objects.all()
    movers = [opened.send, opened.asend, handle.send, handle.asend, handle.force, rows.send]
    movers += [rows.asend, rows.update, rows.bulk_create, rows.bulk_update]
    assert all(method.alters_data for method in movers)
    assert not hasattr(Ticket.objects, "send")


def test_labels_are_translated_when_shown(opened):
    with translation.override("de"):
        assert opened.get_state_display() == "Ja"
    assert opened.get_state_display() == "Yes"


def test_a_models_own_choices_and_display_method_come_first():
    assert Legacy().get_status_display() == "Brand new"
    assert Legacy(status="closed").get_status_display() == "Closed"
    assert OwnLabel().get_state_display() == "mine"


async def open_tickets(request):
    row = await Ticket.objects.acreate()
    await Ticket.objects.abulk_create([Ticket()])
    await row.asend("open")
    await row.asave()
    result = await Ticket.objects.in_state("new").asend("open")
    history = [entry.event async for entry in row.state_machine.history()]
    return HttpResponse(f"{row.state} {row.can('work')} {result.applied} {history[-1]}")


urlpatterns = [path("", open_tickets)]


def test_an_async_view(settings):
    settings.ROOT_URLCONF = __name__
    assert async_to_sync(AsyncClient().get)("/").content == b"open True 1 open"


def test_a_rolled_back_create_leaves_nothing():
    with pytest.raises(ZeroDivisionError), transaction.atomic():  # noqa: PT012
        Ticket.objects.create()
        raise ZeroDivisionError
    assert tables() == [[], [], []]
