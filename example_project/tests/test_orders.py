import pytest

from django_statekit import SYSTEM, EventRefused
from shop import gateway
from shop.models import Charge, Order

pytestmark = pytest.mark.usefixtures("clock")


def order_after(*events, **fields):
    order = Order.objects.create(**fields)
    for event in events:
        order.send(event)
    return order


def state(row):
    row.refresh_from_db()
    return row.state


def ledger():
    return list(Charge.objects.values_list("amount", "status", "requests"))


def shipped(clock, *contents):
    order = order_after("checkout", "pay")
    clock.advance(3)
    for each in contents:
        order.send("pack", {"contents": each})
    order.send("ship", {"tracking": "1Z"}, actor=SYSTEM)
    clock.advance(0)
    return order


def test_an_empty_cart_cannot_check_out():
    with pytest.raises(EventRefused, match="the cart is empty"):
        order_after("checkout", items=0)


def test_an_unpaid_order_expires(clock):
    order = order_after("checkout")
    clock.advance(19)
    assert state(order) == "awaiting_payment.ready"
    clock.advance(1)
    assert state(order) == "expired"


def test_three_requests_make_one_charge(clock):
    order = order_after("checkout", "pay", items=2)
    clock.advance(3)
    assert state(order) == "fulfilment.packing"
    assert ledger() == [(25, "PAID", 3)]
    assert order.state_machine.snapshot.context.charge_id == Charge.objects.get().pk


def test_a_declined_card_is_not_tried_again(clock):
    order = order_after("checkout", "pay", items=100)
    clock.advance(10)
    assert state(order) == "awaiting_payment.ready"
    assert ledger() == [(1250, "DECLINED", 2)]


def test_a_declined_card_does_not_restart_the_deadline(clock):
    order = order_after("checkout", items=100)
    clock.advance(10)
    order.send("pay")
    clock.advance(10)
    assert (state(order), ledger()) == ("expired", [(1250, "DECLINED", 2)])


def test_expiring_during_a_charge_refunds(clock):
    order = order_after("checkout", items=2)
    clock.advance(18)
    order.send("pay")
    clock.advance(60)
    assert (state(order), ledger()) == ("expired", [(25, "REFUNDED", 2)])


def test_cancelling_after_a_lost_answer_refunds(clock):
    order = order_after("checkout", "pay", items=2)
    clock.advance(1)
    assert ledger() == [(25, "PAID", 2)]
    order.send("cancel")
    clock.advance(60)
    assert (state(order), ledger()) == ("cancelled", [(25, "REFUNDED", 2)])


def test_a_request_that_comes_after_its_refund_takes_nothing():
    with pytest.raises(ConnectionError):
        gateway.charge("late", 5, "Order 1")
    gateway.refund("late")
    with pytest.raises(gateway.CardDeclined):
        gateway.charge("late", 5, "Order 1")
    assert ledger() == [(5, "VOID", 2)]


def test_a_first_request_that_comes_after_its_refund_takes_nothing():
    gateway.refund("late")
    for error in (ConnectionError, gateway.CardDeclined):
        with pytest.raises(error):
            gateway.charge("late", 5, "Order 1")
    assert ledger() == [(0, "VOID", 2)]


def test_the_ledger_names_a_cancelled_order_and_voids_its_charge(clock, admin_client):
    order = order_after("checkout", "pay", items=2)
    clock.advance(0)
    order.send("cancel")
    clock.advance(60)
    assert ledger() == [(25, "VOID", 1)]
    assert f">{order}<" in admin_client.get("/admin/shop/charge/").text


def test_a_huge_order_is_refused_and_never_reaches_the_ledger(clock, admin_client):
    huge = {"items": 800_000_000}
    assert "less than or equal to 1000" in admin_client.post("/admin/shop/order/add/", huge).text
    assert admin_client.post("/api/orders/", huge).status_code == 400
    with pytest.raises(gateway.CardDeclined):
        gateway.charge("huge", huge["items"] * Order.ITEM_PRICE, "Order 1")
    assert ledger() == []


def test_a_shipment_that_is_delivered_twice_or_early_does_no_harm(clock):
    order = order_after("checkout", "pay")
    clock.advance(3)
    for contents in ("Teapot", "Cups"):
        order.send("pack", {"contents": contents})
    early, twice = order.shipments.all()
    early.state_machine.force("delivered", actor=SYSTEM, reason="Collected")
    order.send("ship", {"tracking": "1Z"}, actor=SYSTEM)
    for _ in range(2):
        clock.advance(0)
        twice.state_machine.force("in_transit", actor=SYSTEM, reason="Sent again")
        twice.send("deliver")
    clock.advance(0)
    assert state(order) == "completed"
    assert not any(row.state_machine.jobs() for row in (order, early, twice))


def test_an_order_with_no_shipments_is_delivered_by_hand(clock):
    order = shipped(clock)
    assert (state(order), order.tracking) == ("fulfilment.shipped", "1Z")
    order.send("deliver")
    assert order.state == "completed"


def test_an_order_finishes_when_its_shipments_have(clock):
    order = shipped(clock, "Teapot", "Cups")
    for shipment in order.shipments.all():
        assert state(order) == "fulfilment.shipped"
        assert not order.can("deliver")
        shipment.send("deliver")
        clock.advance(0)
    assert state(order) == "completed"


def test_shipments_that_arrive_together_on_hold_count(clock):
    order = shipped(clock, "Teapot", "Cups")
    order.send("hold")
    assert order.shipments.all().send("deliver").applied == 2
    clock.advance(0)
    assert state(order) == "on_hold"
    order.send("release")
    assert order.state_machine.wait_for("completed", timeout=0)
    assert not any(row.state_machine.jobs() for row in [order, *order.shipments.all()])
