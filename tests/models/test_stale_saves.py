"""A save never undoes a step."""

import copy
import pickle
from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.db.models import F
from django.db.models.signals import post_save, pre_save
from django.test.utils import CaptureQueriesContext
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from django_statekit import At, EventRefused, Invoke, Machine, State, To
from tests.app.models import Order, Thing
from tests.db.models import Pair
from tests.helpers import fresh

from . import models
from .models import ChildOfPlain, ChildTicket, GrandchildTicket, Listing, ProxyTicket, Ticket

pytestmark = pytest.mark.django_db

DAY = timedelta(days=1)


def assign(step):
    for name, value in step.payload.items():
        setattr(step.instance, name, value)


SETTER = Machine("m", initial="a", states={"a": State(on={"set": To(do=assign)})})


@pytest.fixture
def thing(mount, write_path):
    mount(SETTER)
    return fresh(Thing.objects.create(extra={"tags": []}))


def step_elsewhere(row, **values):
    fresh(row).send("set", values)


def values(row):
    return row.count, row.note, row.extra


@contextmanager
def rolled_back():
    with suppress(ZeroDivisionError), transaction.atomic():
        yield
        raise ZeroDivisionError


def test_a_workers_result_outlives_the_senders_save(mount, clock, write_path):
    charge = Invoke(lambda call: {"note": "r-1"}, name="charge", on_done=To("paid", do=assign))
    states = {"cart": State(on={"pay": "paying"}), "paying": State(invoke=charge), "paid": State()}
    row = mount(Machine("m", initial="cart", states=states)).objects.create()
    row.send("pay")
    clock.advance(0)
    row.count = 3
    row.save()
    for seen in (row, fresh(row)):
        assert (seen.state, seen.note, seen.count) == ("paid", "r-1", 3)


def test_a_deadline_that_a_step_advanced_stays_advanced(mount, clock):
    def renew(step):
        step.instance.count += 1
        step.instance.due_at += 30 * DAY

    chart = Machine("m", initial="a", states={"a": State(after={At("due_at"): To(do=renew)})})
    stale = fresh(mount(chart).objects.create(due_at=clock.now() + DAY))
    clock.advance(DAY)
    stale.note = "new address"
    stale.save()
    clock.advance(DAY)
    assert (fresh(stale).count, fresh(stale).note) == (1, "new address")


def test_edits_in_place_are_stored_and_the_holder_wins_a_field(thing):
    tags = thing.extra["tags"]
    step_elsewhere(thing, count=1, note="step")
    tags.append("gift")
    thing.note = "holder"
    thing.save()
    assert values(thing) == values(fresh(thing)) == (1, "holder", {"tags": ["gift"]})
    assert thing.extra["tags"] is tags


def test_an_edit_is_stored_once(thing):
    thing.count = 1
    thing.save()
    step_elsewhere(thing, count=0)
    thing.save()
    assert fresh(thing).count == 0


@pytest.mark.parametrize("read", [lambda row: None, Thing.refresh_from_db])
@pytest.mark.parametrize("steps_since", [0, 1])
def test_a_step_that_was_rolled_back_is_not_stored(thing, read, steps_since):
    with rolled_back():
        thing.send("set", {"note": "rolled back"})
        read(thing)
    for _ in range(steps_since):
        step_elsewhere(thing, count=1)
    thing.save()
    assert (thing.note, fresh(thing).note, thing.count) == ("", "", steps_since)
    assert thing.state_machine.version == 1 + steps_since


def test_a_save_that_was_rolled_back_can_be_made_again(thing):
    thing.note = "mine"
    with rolled_back():
        thing.save()
        thing.send("set", {"count": 1})
    thing.save()
    assert (fresh(thing).note, fresh(thing).count) == ("mine", 0)


def test_a_send_brings_earlier_steps_and_keeps_unsaved_edits(thing):
    step_elsewhere(thing, count=1)
    thing.extra["tags"].append("gift")
    thing.send("set", {"note": "sent"})
    assert values(thing) == (1, "sent", {"tags": ["gift"]})
    thing.save()
    assert values(fresh(thing)) == (1, "sent", {"tags": ["gift"]})


def test_what_an_action_wrote_by_a_queryset_outlives_a_save(mount):
    add = To(do=lambda step: Thing.objects.update(count=F("count") + 1))
    row = mount(Machine("m", initial="a", states={"a": State(on={"go": add})})).objects.create()
    row.send("go")
    row.save()
    assert (row.count, fresh(row).count) == (1, 1)


@pytest.mark.parametrize(
    "obtain",
    [
        copy.copy,
        copy.deepcopy,
        lambda row: pickle.loads(pickle.dumps(row)),
        lambda row: Thing.objects.only("count", "note").get(),
        lambda row: Thing.objects.raw("SELECT * FROM app_thing")[0],
        lambda row: Thing.objects.bulk_create([Thing()])[0],
    ],
)
def test_however_the_instance_was_obtained(thing, obtain):
    thing.save()
    stale = obtain(thing)
    step_elsewhere(stale, count=1)
    stale.refresh_from_db(fields=["state"])
    stale.note = "mine"
    stale.save()
    assert (fresh(stale).count, fresh(stale).note, stale.count) == (1, "mine", 1)


def test_a_field_that_is_named_is_stored(thing):
    step_elsewhere(thing, count=3, note="step")
    thing.count = 0
    thing.save(update_fields=["count"])
    assert values(thing)[:2] == values(fresh(thing))[:2] == (0, "step")


def test_bulk_update_counts_as_a_save(thing):
    thing.count = 1
    Thing.objects.bulk_update([thing], ["count"])
    step_elsewhere(thing, count=2)
    thing.save()
    assert fresh(thing).count == 2


def test_either_machines_step_is_noticed(mount):
    mount(SETTER, Pair, "second")
    stale = fresh(Pair.objects.create())
    fresh(stale).second_machine.send("set", {"count": 1})
    stale.save()
    assert fresh(stale).count == 1


@pytest.mark.parametrize("model", [Ticket, ProxyTicket, GrandchildTicket, ChildOfPlain])
def test_every_shape_of_model(model):
    stale = fresh(model.objects.create())
    fresh(stale).send("open")
    stale.note = "mine"
    stale.save()
    for seen in (stale, fresh(stale)):
        assert (seen.state, seen.entries, seen.note) == ("open", 2, "mine")


def test_a_childs_own_field(mount):
    stale = fresh(mount(SETTER, ChildTicket).objects.create())
    step_elsewhere(stale, level=5)
    stale.save()
    assert fresh(stale).level == 5


@pytest.mark.parametrize("signal", [pre_save, post_save])
def test_receivers_see_the_row_as_it_is_stored(signal):
    stale, seen = fresh(Ticket.objects.create()), []
    fresh(stale).send("open")

    def receiver(instance, **kwargs):
        seen.append((instance.state, instance.entries, instance.note))

    signal.connect(receiver, sender=Ticket)
    stale.note = "mine"
    stale.save()
    signal.disconnect(receiver, sender=Ticket)
    assert seen == [("open", 2, "mine")]


def test_an_overridden_save_works_from_todays_state(clock):
    row = Listing.objects.create(stock=0)
    row.send("open")
    stale = fresh(row)
    clock.advance(DAY)
    stale.stock = 5
    stale.save()
    assert (fresh(row).state, fresh(row).stock, fresh(row).visible) == ("closed", 5, False)


def test_a_save_that_is_not_stale_is_djangos_own_single_update():
    row = Order.objects.create()
    Order.objects.update(note="overwritten, as ever")
    with CaptureQueriesContext(connection) as queries:
        row.save()
    assert (len(queries), fresh(row).note) == (1, "")


def test_saves_that_race_with_steps_undo_none(mount, together):
    def add(step):
        step.instance.count += 1

    row = mount(
        Machine("m", initial="a", states={"a": State(on={"go": To(do=add)})})
    ).objects.create()

    def save():
        for number in range(30):
            mine = fresh(row)
            mine.note = str(number)
            mine.save()

    together(save, lambda: [fresh(row).send("go") for _ in range(30)])
    assert (fresh(row).count, fresh(row).note) == (30, "29")


def test_a_refusal_says_that_guards_see_the_stored_row():
    order = Order.objects.create(items=0)
    with pytest.raises(EventRefused, match=r"The cart is empty\.$"):
        order.send("checkout")
    order.items = 2
    with pytest.raises(
        EventRefused, match=r"Guards see the stored row.* unsaved edits: items"
    ) as e:
        order.send("checkout")
    assert e.value.reason == "The cart is empty."


MOVES = st.tuples(
    st.sampled_from(["edit", "save", "step", "send", "rolled back send", "rolled back save"]),
    st.sampled_from(["count", "note"]),
)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
@given(st.lists(MOVES, max_size=10))
def test_any_story_stores_the_last_write_of_each_field(mount, story):
    row = fresh(mount(SETTER).objects.create())
    stored, unsaved = {"count": 0, "note": ""}, {}
    for number, (move, name) in enumerate([*story, ("save", "note")], 1):
        value = number if name == "count" else str(number)
        if move == "edit":
            setattr(row, name, unsaved.setdefault(name, value))
        elif move == "save":
            row.save()
            stored, unsaved = stored | unsaved, {}
            assert {"count": row.count, "note": row.note} == stored
        elif move == "rolled back save":
            with rolled_back():
                row.save()
        elif move == "rolled back send":
            with rolled_back():
                row.send("set", {name: value})
            unsaved.pop(name, None)
        else:
            (row if move == "send" else fresh(row)).send("set", {name: value})
            stored[name] = value
            if move == "send":
                unsaved.pop(name, None)
        assert Thing.objects.values("count", "note").get(pk=row.pk) == stored


def test_a_field_that_works_itself_out_sees_todays_row():
    row = models.Derived.objects.create()
    fresh(row).send("open")
    row.note = "abc"
    row.save()
    assert fresh(row).doubled == 2 * (2 + 3)


def test_a_refresh_of_some_fields_by_a_queryset(thing):
    step_elsewhere(thing, count=5)
    thing.note = "mine"
    thing.refresh_from_db(from_queryset=Thing.objects.defer("count", "note"))
    thing.save()
    assert values(fresh(thing))[:2] == (5, "mine")


def test_a_generic_foreign_key_is_one_field(mount):
    first, second = (models.Plain.objects.create() for _ in range(2))
    other = Ticket.objects.create()
    chart = {"a": State(on={"go": To(do=lambda step: setattr(step.instance, "target", other))})}
    row = mount(Machine("m", initial="a", states=chart), models.Pointer).objects.create(
        target=first
    )
    fresh(row).send("go")
    row.target = second
    row.save()
    assert fresh(row).target == second


def test_an_amount_and_its_currency_are_one_field(mount):
    money = pytest.importorskip("djmoney.money").Money
    reprice = To(do=lambda step: setattr(step.instance, "price", money(*step.payload)))
    chart = Machine("m", initial="a", states={"a": State(on={"reprice": reprice})})
    row = mount(chart, models.Priced).objects.create(price=money("5.00", "EUR"))
    row.send("reprice", ["5.00", "USD"])
    assert row.price == money(5, "USD")
    fresh(row).send("reprice", [1000, "JPY"])
    row.price = money(7, "USD")
    row.save()
    assert fresh(row).price == money(7, "USD")


@pytest.mark.parametrize("sender", [lambda row: row, fresh])
def test_model_utils_takes_a_step_for_no_unsaved_edit(sender):
    pytest.importorskip("model_utils")
    monitored = models.SoftAfter.objects.create()
    sender(monitored).send("open")
    moved_at = fresh(monitored).moved_at
    monitored.save()
    assert fresh(monitored).moved_at == moved_at


def test_a_field_tracker_sees_only_unsaved_edits_after_a_send():
    pytest.importorskip("model_utils")
    row = models.Tracked.objects.create()
    row.note = "mine"
    row.send("open")
    assert row.tracker.changed() == {"note": ""}
