"""Pending work, the timeline and Force's preview, in the words of support staff."""

import html
import re
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_statekit import Final, Invoke, Parallel, State, To
from django_statekit.admin import formatting
from django_statekit.admin.force import consequences
from django_statekit.jobs.limits import pause
from django_statekit.middleware import Limit
from django_statekit.retry import Constant, Permanent, Retry
from tests.charts.helpers import chart
from tests.children.models import Parcel, Truck

from .models import Document, Order, order_machine
from .pages import text, url

pytestmark = pytest.mark.django_db


def busy(call):
    raise ConnectionError("the gateway is busy")


def refund(call):
    if Order.objects.get().note == "no refunds":
        raise Permanent("the account is closed")


def fix_amount(step):
    pass


def payment_chart(charge=busy, **options):
    retry = Retry(5, Constant(2))
    names = {"label": "Card payment", "compensated_label": "Refunded", "compensate": refund}
    invoke = Invoke(charge, retry, on_done="paid", on_error="cancelled", **names | options)
    charging = State(
        invoke=invoke,
        on={"cancel": "cancelled"},
        after={20: To("cancelled", description="Expires")},
    )
    cart = State(on={"pay": To("charging", do=fix_amount)})
    return chart({"cart": cart, "charging": charging, "paid": Final(), "cancelled": Final()})


@pytest.fixture
def paying(mount, clock):
    def paying(*args, **options):
        order = mount(payment_chart(*args, **options), Order).objects.create()
        order.send("pay")
        return order

    return paying


@pytest.fixture
def work(admin_client):
    return lambda row: text(admin_client.get(url(row)), "statekit-state-work")


@pytest.fixture
def timeline(admin_client):
    return lambda row: text(admin_client.get(url(row)), "statekit-state-timeline")


def test_a_charge_that_is_retried_cancelled_and_refunded(paying, clock, work, timeline):
    order = paying()
    assert "Card payment Starts now" in work(order)
    assert "Expires in 20 s" in work(order)
    clock.advance(1)
    assert (
        "Card payment Retrying, attempt 2 of 5: the gateway is busy "
        "It may have gone through already. Next attempt in 1 s."
    ) in work(order)
    order.send("cancel")
    assert "Refund Starts now “Card payment” may have gone through." in work(order)
    assert "busy" not in work(order) + order.state_machine.jobs().get().last_error
    clock.advance(0)
    assert timeline(order).startswith(
        "Refunded “Card payment” went through, or may have, and has been"
    )


def test_a_refund_that_fails(paying, clock, work, timeline):
    order = paying()
    clock.advance(1)
    Order.objects.update(note="no refunds")
    order.send("cancel")
    clock.advance(0)
    assert "Refund Failed: the account is closed" in work(order)
    assert timeline(order).startswith("Refund failed the account is closed “Card payment” went")
    assert "has not been undone" in timeline(order)


def test_a_call_that_gives_up(paying, clock, timeline):
    order = paying(compensate=None)
    clock.advance(10)
    assert (
        "Card payment failed Charging → Cancelled the gateway is busy "
        "It may have gone through all the same. After 5 attempts."
    ) in timeline(order)


def test_a_running_attempt_and_one_that_is_no_longer_wanted(paying, clock, work):
    seen = []

    def charge(call):
        seen.append(work(order))
        if call.attempt == 1:
            busy(call)
        order.send("cancel")
        seen.append(work(order))

    order = paying(charge)
    clock.advance(3)
    assert "Card payment Running" in seen[0]
    assert "Retrying, attempt 2 of 5: the gateway is busy" in seen[1]
    assert "no longer wanted. If it goes through, “Refund” follows." in seen[2]


def test_only_real_lateness_is_called_overdue(paying, lag, work):
    order = paying()
    lag(timedelta(milliseconds=10))
    assert "overdue" not in work(order)
    lag(timedelta(minutes=5))
    assert "5 min overdue. Is a worker running?" in work(order)


def test_a_call_that_waits_on_a_limit(admin_client, paying, clock, work):
    _, second = (paying(middleware=[Limit("gateway", rate=(1, 60))]) for _ in range(2))
    clock.advance(0)
    assert "Card payment Waiting for its turn under the limit “gateway”" in work(second)
    listing = re.search(r'href="([^"]*show=limited[^"]*)"', admin_client.get(url(second)).text)[1]
    assert admin_client.get(html.unescape(listing)).context["cl"].result_count == 1
    pause("default", "gateway")
    assert "Paused, with every call under the limit “gateway”" in work(second)


def test_jobs_and_history_that_the_chart_has_lost(paying, mount, clock, work, timeline):
    order = paying(lambda call: "ch_1", name="take_money")
    clock.advance(0)
    other = paying(name="take_money")
    mount(chart({"charging": State(), "paid": Final()}), Order)
    clock.advance(0)
    assert timeline(order).startswith("Take money succeeded")
    assert "Take money On hold until the code can run it" in work(other)


def test_payloads_are_not_json(admin_client):
    document = Document.objects.create(owner="admin")
    payload = {"ship_to": {"post_code": "N1"}, "gift": True, "lines": [{"sku": 7}], "tags": [1, 2]}
    document.send("send off.now", payload)
    shown = text(admin_client.get(url(document)), "statekit-review-timeline")
    for fact in ("Ship to, post code: N1", "Gift: Yes", "Lines, 1, sku: 7", "Tags: 1, 2"):
        assert fact in shown


def test_times_have_seconds_and_a_zone():
    with timezone.override("Europe/Paris"):
        for time in (datetime(2030, 7, 1, 23, 4, 5, tzinfo=UTC), datetime(2030, 7, 1, 23, 4, 5)):
            assert formatting.moment(time) == "July 2, 2030, 01:04:05 CEST"


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("shop.gateway.Declined: No funds: 3 left.\nTraceback", "No funds: 3 left."),
        ("KeyError: 'id'", "KeyError: 'id'"),
        ("socket.timeout", "timeout"),
        ("The row was refused: it is gone.", "The row was refused: it is gone."),
    ],
)
def test_an_error_keeps_its_class_only_if_it_needs_it(error, words):
    assert formatting.error_words(error) == words


def shipping(count):
    truck = Truck.objects.create()
    parcels = Parcel.objects.bulk_create([Parcel(truck=truck) for _ in range(count)])
    truck.send("ship")
    return truck, parcels


def test_children_and_messages_link_to_their_rows(admin_client, clock, work, timeline):
    truck, (first, second, _) = shipping(3)
    first.send("deliver")
    clock.advance(0)
    page = admin_client.get(url(truck))
    assert f"Parcels Waiting for 2 of 3 Delivered: 1, Packed: 2. {second} Packed" in work(truck)
    assert (url(first) in page.text, url(second) in page.text) == (False, True)
    listing = f"/bare/children/parcel/?truck__id__exact={truck.pk}"
    assert listing in page.text
    assert admin_client.get(listing).context["cl"].result_count == 3

    truck.send("stop")
    assert f"Send “Cancel” to parcel Starts now {second}" in work(truck)
    clock.advance(0)
    truck.send("ship")
    clock.advance(0)
    assert timeline(truck).startswith(
        "Parcels finished Shipping → Done Cancelled: 2, Delivered: 1."
    )


def test_children_are_not_named_to_staff_who_may_not_view_them(staff):
    truck, (parcel,) = shipping(1)
    client = staff("view_truck")
    page = client.get(url(truck))
    assert "Waiting for 1 of 1" in text(page)
    truck.send("stop")
    for markup in (page.text, client.get(url(truck)).text):
        assert str(parcel) not in markup
        assert "/children/parcel/" not in markup


def test_more_children_cost_no_more_queries(admin_client):
    def count(truck):
        with CaptureQueriesContext(connection) as queries:
            admin_client.get(url(truck))
        return len(queries)

    trucks = [shipping(size)[0] for size in (1, 1, 15)]
    assert len(set([*map(count, trucks)][1:])) == 1
    for truck in trucks:
        truck.send("stop")
    assert len(set(map(count, trucks))) == 1


def preview(machine, source, target):
    choices = consequences(machine, machine.configurations.parse(source))
    return " ".join(next(choice["lines"] for choice in choices if choice["path"] == target))


@pytest.mark.parametrize(
    ("source", "target", "lines"),
    [
        (
            "cart",
            "charging",
            "Skips these actions: Fix amount. Starts these calls: Card payment. "
            "Starts these timers: Expires (after 20 s).",
        ),
        (
            "cart",
            "paid",
            "Skips these actions: Fix amount. Skips these calls: Card payment. Starts no call.",
        ),
        (
            "charging",
            "paid",
            "Skips no action. Stops: Card payment. May then run: Refund. Starts no call.",
        ),
        ("paid", "cart", "Skips no action. Starts no call."),
        ("gone", "cart", "Skips no action. Starts no call."),
    ],
)
def test_force_says_what_it_skips_stops_and_starts(source, target, lines):
    assert preview(payment_chart(), source, target) == lines


def test_force_counts_the_way_to_a_final_state_and_warns_that_it_moves_on():
    assert "Record tracking" in preview(order_machine, "cart", "completed")
    assert "Has items" not in preview(order_machine, "on_hold", "completed")
    assert "may then move on" in preview(order_machine, "cart", "fulfilment.delivered")


def test_force_leaves_other_regions_out():
    def region(**hooks):
        return State(initial="off", states={"off": State(on={"go": "on"}), "on": State(**hooks)})

    machine = chart({"both": Parallel(states={"a": region(entry=fix_amount), "b": region()})})
    assert "Fix amount" in preview(machine, "both", "both.a.on")
    assert "Fix amount" not in preview(machine, "both", "both.b.on")
