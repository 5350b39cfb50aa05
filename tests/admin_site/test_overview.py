import random
import statistics
from datetime import timedelta

import pytest
from django.utils import timezone

from django_statekit.admin.formatting import duration
from django_statekit.admin.statistics import activity
from django_statekit.models import Entry, discard_job, retry_job

from .models import Document, Order
from .pages import CUSTOM_ORDERS, ORDERS, text, url

pytestmark = pytest.mark.django_db

OVERVIEW = f"{ORDERS}overview/state/"


def test_it_counts_rows_and_links_to_the_oldest(admin_client, clock):
    orders = []
    for _ in range(4):
        orders.append(Order.objects.create(state="fulfilment.packing"))
        clock.advance(timedelta(hours=1))
    orders[0].send("hold")
    orders[0].send("release")
    Order.objects.filter(pk=Order.objects.create().pk).update(state="gone")
    Order.objects.filter(pk=Order.objects.create().pk).update(state_data=None)
    page = admin_client.get(OVERVIEW)
    _, b, c, d = (order.pk for order in orders)
    now = text(page, "statekit-now")
    oldest = f"{b} (3 h) {c} (2 h) {d} (1 h)"
    assert f"Fulfilment 4 {oldest} Packing 4 {oldest} Shipped 0" in now
    assert "Cart 1 Awaiting payment 0" in now
    assert now.endswith("gone 1")
    assert url(orders[1]) in page.text
    assert OVERVIEW in admin_client.get(ORDERS).text


def test_the_diagram_carries_the_counts(admin_client):
    pytest.importorskip("pygraphviz")
    Order.objects.bulk_create([Order(), Order()])
    assert ">2 rows</text>" in admin_client.get(OVERVIEW).text


def test_it_measures_stays_and_transitions_in_the_chosen_period(admin_client, clock):
    for minutes in (2, 4, 20):
        order = Order.objects.create()
        clock.advance(timedelta(minutes=minutes))
        order.send("checkout")
    clock.advance(timedelta(days=2))
    week = admin_client.get(OVERVIEW, {"period": "nonsense"})
    assert "Cart 3 4 min 20 min Awaiting payment 3 30 min 30 min" in text(week, "statekit-stays")
    assert "Checkout Cart Awaiting payment 3" in text(week, "statekit-transitions")
    assert "Timer: after 30 min Awaiting payment Expired 3" in text(week, "statekit-transitions")
    day = admin_client.get(OVERVIEW, {"period": "day"})
    assert "None in this period" in text(day, "statekit-transitions")


def test_retries_and_discards_are_not_transitions(admin_client, failed_job):
    retry_job(failed_job)
    discard_job(failed_job)
    transitions = text(admin_client.get(OVERVIEW), "statekit-transitions")
    assert "Pay Awaiting payment Charging 1" in transitions
    assert "Charging Charging" not in transitions


def test_percentiles_are_within_two_percent():
    draw = random.Random(1)
    stays = [0, *(draw.lognormvariate(5, 2) for _ in range(999))]
    shared = {"source": "a", "created_at": timezone.now()}
    Entry.objects.bulk_create(
        Entry(version=n, stayed=stayed, event=str(n % 3), **shared)
        for n, stayed in enumerate(stays)
    )
    exact = (1000, statistics.median(stays), sorted(stays)[949])
    assert activity(Entry.objects.all()).stays["a"] == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("stem", ["é\n📦", "é" * 300], ids=["short", "long"])
def test_names_that_differ_only_at_the_end_are_counted_apart(stem):
    steps = [("", stem, "a"), ("", stem, "b"), ("a", stem, "b")]
    Entry.objects.bulk_create(
        Entry(version=n, source=source, event=event, target=target, created_at=timezone.now())
        for n, (source, event, target) in enumerate(steps * 2)
    )
    assert activity(Entry.objects.all()).transitions == dict.fromkeys(steps, 2)


def test_it_covers_only_the_rows_that_the_admin_shows(admin_client):
    for name in ("admin", "hidden"):
        Order.objects.create(customer=name).send("checkout")
        Document.objects.create(owner=name).billing_machine.send("pay")
    page = admin_client.get(f"{CUSTOM_ORDERS}overview/state/")
    assert "Awaiting payment 1" in text(page, "statekit-now")
    assert "Checkout Cart Awaiting payment 1" in text(page, "statekit-transitions")
    page = admin_client.get("/custom/admin_site/document/overview/billing/")
    assert "Pay Unpaid Paid 1" in text(page, "statekit-transitions")


def test_it_needs_the_view_permission(client, staff):
    assert client.get(OVERVIEW).status_code == 302
    assert staff("view_job").get(OVERVIEW).status_code == 403
    assert staff("view_order", name="kim").get(OVERVIEW).status_code == 200


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(0, "0 ms"), (0.25, "250 ms"), (59.7, "1 min"), (3661, "1 h 1 min"), (86460, "1 d")],
)
def test_durations(seconds, words):
    assert duration(seconds) == words
