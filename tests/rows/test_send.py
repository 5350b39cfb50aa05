import pickle

import pytest
from django.contrib.auth.models import Permission, User
from django.db import transaction

from django_statekit import SYSTEM, Event, EventRefused, Machine, State
from django_statekit.models import Entry, Job
from tests.app.models import Order

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("write_path")]


def refusal(row, *args, **kwargs):
    before = (type(row).objects.values().get(pk=row.pk), Entry.objects.count(), Job.objects.count())
    with pytest.raises(EventRefused) as caught:
        row.send(*args, **kwargs)
    after = (type(row).objects.values().get(pk=row.pk), Entry.objects.count(), Job.objects.count())
    assert after == before
    return caught.value


@pytest.fixture
def packing():
    return Order.objects.create(state="fulfilment")


def test_an_order_moves_through_its_chart_and_history_tells_the_story():
    user = User.objects.create(username="ada", is_superuser=True)
    order = Order.objects.create()
    for event in ("checkout", "pay"):
        order.send(event)
    entry = order.send("ship", {"tracking": "1Z"}, actor=user, reason="left the depot")
    for event in ("hold", "release", "deliver"):
        order.send(event)

    assert (order.state, order.tracking) == ("completed", "1Z")
    assert Order.objects.values_list("state", "tracking").get() == ("completed", "1Z")
    assert [(e.version, e.event, e.target) for e in order.state_machine.history()] == [
        (1, "statekit.create", "cart"),
        (2, "checkout", "awaiting_payment"),
        (3, "pay", "fulfilment.packing"),
        (4, "ship", "fulfilment.shipped"),
        (5, "hold", "on_hold"),
        (6, "release", "fulfilment.shipped"),
        (7, "deliver", "completed"),
    ]
    stored = Entry.objects.get(pk=entry.pk)
    assert stored.source == "fulfilment.packing"
    assert (stored.payload, stored.reason) == ({"tracking": "1Z"}, "left the depot")
    assert stored.actor == ("auth.user", str(user.pk), "ada")
    assert stored.created_at == entry.created_at
    assert not Job.objects.exists()


def test_refusals_name_their_cause_and_change_nothing(packing):
    order = Order.objects.create(items=0)
    wrong = refusal(order, "pay")
    assert wrong.code == "wrong_state"
    assert str(wrong) == (
        f'Order {order.pk} cannot "pay" in state "cart". From here it accepts: checkout.'
    )
    guarded = refusal(order, "checkout")
    assert (guarded.code, guarded.reason) == ("guard_failed", "The cart is empty.")
    unknown = refusal(order, "chekout")
    assert unknown.code == "unknown_event"
    assert 'Did you mean "checkout"?' in str(unknown)
    invalid = refusal(packing, "ship", {"tracking": 7}, actor=SYSTEM)
    assert (invalid.code, list(invalid.errors)) == ("invalid_payload", ["tracking"])
    assert pickle.loads(pickle.dumps(invalid)).errors == invalid.errors


@pytest.mark.parametrize("payload", [object(), {1, 2}, float("nan"), "a\x00b", "x" * 300_000])
def test_what_cannot_be_stored_is_refused(payload):
    assert refusal(Order.objects.create(), "checkout", payload).code == "invalid_payload"


def test_timer_events_cannot_be_sent():
    order = Order.objects.create(state="awaiting_payment")
    assert refusal(order, "statekit.after.awaiting_payment.30m").code == "unknown_event"


def test_unsaved_and_deleted_rows_are_named_as_such():
    with pytest.raises(ValueError, match="has not been saved"):
        Order().send("checkout")
    order = Order.objects.create()
    Order.objects.all().delete()
    with pytest.raises(Order.DoesNotExist, match=f"Order {order.pk} is no longer in the database"):
        order.send("checkout")


def test_a_permission_is_closed_by_default(packing):
    user = User.objects.create(username="ada")
    for actor in (None, user, "a webhook"):
        assert refusal(packing, "ship", {"tracking": "1Z"}, actor=actor).code == "not_permitted"
    user.user_permissions.add(Permission.objects.get_by_natural_key("ship_order", "app", "order"))
    assert packing.send("ship", {"tracking": "1Z"}, actor=User.objects.get()).version == 2


def test_a_permission_function_is_asked_about_the_locked_row(mount):
    owns = Event(permission=lambda actor, row: row.note == actor)
    model = mount(
        Machine("m", initial="a", events={"go": owns}, states={"a": State(on={"go": "a"})})
    )
    row = model.objects.create(note="ada")
    model.objects.update(note="bob")
    assert refusal(row, "go", actor="ada").code == "not_permitted"
    assert row.send("go", actor="bob").actor.label == "bob"


def test_outside_callers_need_the_change_permission_and_see_no_private_event():
    order = Order.objects.create(state="awaiting_payment")
    user = User.objects.create(username="ada")
    assert refusal(order, "pay", actor=user, external=True).code == "not_permitted"
    assert refusal(order, "bank_confirmed", actor=SYSTEM, external=True).code == "unknown_event"
    assert "bank_confirmed" not in str(refusal(order, "bank_confirme", external=True))
    assert "bank_confirmed" not in str(refusal(order, "checkout"))


def test_a_repeated_key_replays_and_is_bound_to_its_request(packing):
    request = {"actor": SYSTEM, "key": "Key"}
    first = packing.send("ship", {"tracking": "1Z"}, **request)
    packing.send("hold")
    again = Order.objects.get().send("ship", {"tracking": "1Z"}, version=1, **request)
    assert (first.replayed, again.replayed, again.pk) == (False, True, first.pk)
    assert refusal(packing, "ship", {"tracking": "2Z"}, **request).code == "key_reused"
    assert refusal(packing, "release", **request).code == "key_reused"
    assert not packing.send("release", key="key").replayed
    assert refusal(packing, "release", key="key", actor="another").code == "key_reused"
    assert not Order.objects.create().send("checkout", key="Key").replayed


def test_version_refuses_a_decision_made_on_an_old_row():
    order = Order.objects.create()
    order.send("checkout", version=1)
    assert refusal(order, "pay", version=1).code == "version_conflict"
    assert order.send("pay", version=order.state_machine.version).version == 3


def test_a_rolled_back_send_leaves_nothing(django_capture_on_commit_callbacks):
    order = Order.objects.create()
    with django_capture_on_commit_callbacks() as callbacks, transaction.atomic():
        order.send("checkout")
        transaction.set_rollback(True)
    assert (Order.objects.get().state, Entry.objects.count(), Job.objects.count()) == ("cart", 1, 0)
    assert callbacks == []


def test_advice_takes_no_query(packing, django_assert_num_queries):
    empty = Order.objects.create(items=0)
    with django_assert_num_queries(0):
        assert not empty.can("checkout")
        assert empty.state_machine.offers()["checkout"].reason == "The cart is empty."
        assert packing.state_machine.available_events() == ["hold"]
        assert set(packing.state_machine.available_events(actor=SYSTEM)) == {"hold", "ship"}
        assert packing.state_machine.matches("fulfilment")
        assert not packing.can("ship", {"tracking": 7}, actor=SYSTEM)


def test_force_moves_a_row_and_its_timers_and_is_recorded(packing):
    entry = packing.state_machine.force("awaiting_payment", actor="ops", reason="chargeback")
    assert (entry.event, entry.target, entry.reason) == (
        "statekit.force",
        "awaiting_payment",
        "chargeback",
    )
    assert packing.state_machine.jobs().get().kind == "timer"
    packing.state_machine.force("fulfilment.delivered", actor="ops", reason="seen at the door")
    assert (packing.state, Job.objects.count()) == ("completed", 0)
    with pytest.raises(ValueError, match='Did you mean "cart"'):
        packing.state_machine.force("crat", actor="ops", reason="typo")
