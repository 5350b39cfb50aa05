"""No order of events, timers and troubled calls breaks a rule of any of the example's charts."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from django.contrib.auth.models import User

from approvals.models import Purchase
from billing.gateway import Payment
from billing.models import Subscription
from django_statekit.testing import explore, virtual_time
from microwave.models import Microwave
from shop.models import Charge, Checkout, Order, Product, Reservation, Shipment
from tasks.models import Task

pytestmark = pytest.mark.django_db

NOTHING = ([], [])


def paid_charges():
    return Charge.objects.filter(status=Charge.Status.PAID)


def test_an_order_keeps_the_one_charge_that_paid_for_it():
    def books_balance(order):
        charge_id = order.state_machine.snapshot.context.charge_id
        assert [charge.pk for charge in paid_charges()] == ([charge_id] if charge_id else [])
        if order.state == "completed":
            assert not order.shipments.exclude(state="delivered").exists()

    payloads = {
        "pack": [{"contents": "Socks"}],
        "ship": [{"tracking": "1Z"}],
        "bank_confirmed": [{"amount": "12.50"}, {"amount": "1"}],
    }
    states, transitions = explore(Order.objects.create, books_balance, payloads, runs=50)
    # The search tries `pack` before it ships, so it seldom delivers an order with no shipments.
    del payloads["pack"]
    _, without_packing = explore(Order.objects.create, books_balance, payloads, runs=50)
    assert (states, [found for found in transitions if found in without_packing]) == NOTHING


def test_a_shipment_can_be_delivered():
    def make_shipment():
        return Shipment.objects.create(order=Order.objects.create())

    assert explore(make_shipment, runs=10) == NOTHING


def test_a_checkout_keeps_money_and_stock_only_if_it_completes():
    def make_checkout():
        product = Product.objects.create(name="Socks", price=Decimal(5), in_stock=1)
        return Checkout.objects.create(product=product)

    def all_or_nothing(checkout):
        if checkout.state != "compensation_failed":
            is_completed = checkout.state == "completed"
            assert paid_charges().count() == Reservation.objects.count() == is_completed

    assert explore(make_checkout, all_or_nothing, runs=25).states == []


@pytest.mark.parametrize(
    ("customer", "has_webhook", "never"),
    [
        ("Ann", True, ["asking"]),
        ("Ann", False, []),
        ("Always declined", True, ["active", "paused", "asking"]),
    ],
)
def test_a_subscription_pays_at_most_once_for_a_period(monkeypatch, customer, has_webhook, never):
    if not has_webhook:
        monkeypatch.setattr("billing.gateway.notify", lambda payment: None)
    start = datetime(2027, 1, 1, tzinfo=UTC)

    def subscribe():
        return Subscription.objects.create(customer=customer, trial_ends_at=start + timedelta(14))

    def paid_once(subscription):
        paid = Counter(Payment.objects.filter(status="paid").values_list("period", flat=True))
        assert set(paid.values()) <= {1}
        if subscription.state == "active":
            assert subscription.state_machine.snapshot.context["period"] in paid

    with virtual_time(start):
        unreached = explore(subscribe, paid_once, runs=20)
    assert unreached.states == never


def test_a_purchase_needs_two_approvers_other_than_its_author():
    author, *others = (User.objects.create(username=name) for name in ("author", "ann", "bob"))

    def make_purchase():
        purchase = Purchase.objects.create(title="Desk", amount=90, author=author)
        purchase.approvers.set([author, *others])
        return purchase

    def has_its_votes(purchase):
        assert (purchase.state == "approved") == (set(purchase.votes.all()) == set(others))

    options = {"payloads": {"edit": [{"amount": 80}]}, "actors": [author, *others], "runs": 20}
    assert explore(make_purchase, has_its_votes, **options) == NOTHING


def test_a_microwave_never_heats_with_its_door_open():
    def is_safe(microwave):
        handle = microwave.state_machine
        assert not (handle.matches("door.open") and handle.matches("cooking.heating"))

    assert explore(Microwave.objects.create, is_safe, runs=15) == NOTHING


def test_a_task_reaches_every_state():
    assert explore(lambda: Task.objects.create(id="t"), runs=20) == NOTHING
