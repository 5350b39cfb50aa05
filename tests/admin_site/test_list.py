import re
from datetime import timedelta

import pytest
from django.contrib.admin import ShowFacets

from django_statekit import SYSTEM
from django_statekit.admin import counting
from django_statekit.admin.counting import count_values_up_to_cap

from .models import Document, Line, Order
from .pages import (
    CUSTOM_ORDERS,
    JOBS,
    ORDERS,
    act,
    actions,
    ask,
    link,
    make,
    text,
)
from .urls import BareAdmin, bare, custom

pytestmark = pytest.mark.django_db


def listed(page):
    return {row.pk for row in page.context["cl"].result_list}


def test_the_sites_pass_djangos_checks():
    assert bare.check(None) + custom.check(None) == []


def test_the_filter_counts_and_finds_nested_states(admin_client):
    _, packing, shipped = make("cart", "fulfilment.packing", "fulfilment.shipped")
    page = admin_client.get(ORDERS, {"state__matches": "fulfilment"})
    assert listed(page) == {packing.pk, shipped.pk}
    assert "All (3) Cart (1)" in text(page)
    assert "Fulfilment (2) Packing (1) Shipped (1) Delivered (0)" in text(page)
    assert 'class="statekit-badge active">Fulfilment \u203a Packing<' in page.text


def test_the_filter_counts_parallel_states_once(admin_client):
    Document.objects.create().send("send off.now")
    page = text(admin_client.get("/bare/admin_site/document/"))
    assert "All (1) Draft (0) Checks (1) Legal (1) Open (1) Style (1) Open (1)" in page
    assert "All (1) Unpaid (1) Paid (0)" in page


def test_stranded_and_unstarted_rows_are_listed(admin_client):
    gone, blank = make("cart", "cart")
    Order.objects.filter(pk=gone.pk).update(state="gone")
    Order.objects.filter(pk=blank.pk).update(state="", state_data=None)
    page = admin_client.get(ORDERS, {"state__exact": "gone"})
    assert listed(page) == {gone.pk}
    assert "All (2) Cart (1)" in text(page)
    assert "Not in the chart: gone (1)" in text(page)


def test_an_unknown_state_in_the_url_is_dropped(admin_client):
    assert admin_client.get(ORDERS, {"state__matches": "nope"}).url == f"{ORDERS}?e=1"


def test_a_null_character_in_a_filter_is_refused(admin_client):
    assert admin_client.get(ORDERS, {"state__exact": "\0"}).status_code == 400
    assert admin_client.get(JOBS, {"machine": "\0"}).status_code == 400


def test_it_joins_a_projects_own_options(admin_client):
    first, _ = make("cart", "cart")
    make("cart", customer="hidden")
    Line.objects.bulk_create([Line(order=first, product="Tea") for _ in range(3)])
    page = admin_client.get(CUSTOM_ORDERS, {"o": "1"})
    assert "All (2) Cart (2)" in text(page)
    assert text(page).count("By state") == 1
    assert page.text.count('/change/?_changelist_filters=o%3D1"><span class="statekit-badge') == 2
    assert actions(page)[:3] == ["delete_selected", "stamp", "send-state-checkout"]
    assert "All (1) Cart (1)" in text(admin_client.get(CUSTOM_ORDERS, {"q": "Tea"}))
    act(admin_client, f"{CUSTOM_ORDERS}?q=Tea", "send-state-checkout", [first], everything=True)
    assert list(Order.objects.filter(state="awaiting_payment")) == [first]


@pytest.mark.parametrize("rows", [1, 40])
def test_the_query_count_is_fixed(admin_client, django_assert_num_queries, monkeypatch, rows):
    Order.objects.bulk_create([Order() for _ in range(rows)])
    # The session, the user, the count and the page are Django's own.
    with django_assert_num_queries(6):
        admin_client.get(ORDERS)
    monkeypatch.setattr(BareAdmin, "show_facets", ShowFacets.NEVER)
    with django_assert_num_queries(4):
        admin_client.get(ORDERS)


@pytest.fixture
def long_list(monkeypatch):
    monkeypatch.setattr(counting, "CAP", 4)
    monkeypatch.setattr(BareAdmin, "list_per_page", 2)
    monkeypatch.setattr(BareAdmin, "list_max_show_all", 2)
    return make(*["cart"] * 7, *["expired"] * 4, "fulfilment.packing", *["on_hold"] * 5)


def test_counts_stop_at_the_cap_and_say_so(admin_client, long_list):
    Order.objects.filter(pk=long_list[0].pk).update(state="gone")
    page = text(admin_client.get(ORDERS))
    for shown in ("Select all 4+ orders", "All (4+) Cart (4+)", "Fulfilment (1)", "Expired (4)"):
        assert shown in page
    assert "On hold (4+)" in page
    assert "Not in the chart: gone (1)" in page
    assert "Cart (6)" in text(admin_client.get(ORDERS, {"items": 1}))
    everything = ask(admin_client, ORDERS, "send-state-checkout", long_list[:1], everything=True)
    assert "Selected: 17 orders" in text(everything)


@pytest.mark.parametrize("cap", [1, 3, 4, 5, 11, 17])
def test_a_count_is_exact_unless_it_is_past_the_cap(long_list, monkeypatch, cap):
    monkeypatch.setattr(counting, "CAP", cap)
    exact = {"cart": 7, "expired": 4, "fulfilment.packing": 1, "on_hold": 5}
    found = [(value, str(n)) for value, n in count_values_up_to_cap(Order.objects.all(), "state")]
    assert sorted(found) == [(v, f"{cap}+" if n > cap else str(n)) for v, n in exact.items()]


def test_paging_reaches_every_row_past_the_cap(admin_client, long_list):
    seen = set()
    for number in range(1, 10):
        page = admin_client.get(ORDERS, {"p": number})
        assert (f'href="?p={number + 1}"' in page.text) == (number < 9)
        seen |= listed(page)
    assert seen == {row.pk for row in long_list}
    assert "17 orders" in text(page)
    for beyond in (10, -1, "9" * 18, "9" * 30):
        assert admin_client.get(ORDERS, {"p": beyond}).url == f"{ORDERS}?e=1"


def test_a_capped_count_reads_well_with_thousand_separators(admin_client, settings, monkeypatch):
    settings.USE_THOUSAND_SEPARATOR = True
    monkeypatch.setattr(
        counting, "count_up_to", lambda rows, limit: counting.CappedCount(limit + 1)
    )
    make("cart")
    assert text(admin_client.get(CUSTOM_ORDERS)).count("10,000+") == 4


def test_the_context_cannot_be_probed_with_a_filter(staff):
    viewer = staff("view_order", "view_document")
    for listing, lookup in (
        (ORDERS, "state_data__context__card__startswith"),
        (ORDERS, "state_data__icontains"),
        (ORDERS, "line__order__state_data__icontains"),
        ("/bare/admin_site/document/", "billing_data__context__has_key"),
    ):
        assert viewer.get(listing, {lookup: "4"}).status_code == 400


def in_order(client, listing, **query):
    return [row.pk for row in client.get(listing, query).context["cl"].result_list]


def test_the_list_sorts_by_time_in_state(admin_client, clock):
    old, middle, new, unstarted = make(*["fulfilment.packing"] * 3, "cart")
    Order.objects.filter(pk=unstarted.pk).update(state_data=None)
    for order, event in ((middle, "hold"), (new, "hold"), (new, "release")):
        clock.advance(timedelta(hours=1))
        order.send(event)
    clock.advance(timedelta(minutes=5))
    page = text(admin_client.get(ORDERS))
    assert "Time in state" in page
    assert f"{middle} On hold 2 h 5 min" in page
    assert f"{unstarted} Cart -" in page
    longest_first = [old.pk, middle.pk, new.pk, unstarted.pk]
    assert in_order(admin_client, ORDERS, o="-3") == longest_first
    assert in_order(admin_client, ORDERS, o="3") == longest_first[::-1]
    assert in_order(admin_client, CUSTOM_ORDERS, o="-4") == longest_first


def test_parallel_states_sort_by_the_last_entered(admin_client, clock):
    first, second = Document.objects.create(), Document.objects.create()
    for document in (second, first):
        clock.advance(60)
        document.send("send off.now")
    listing = "/bare/admin_site/document/"
    assert "Review: time in state" in text(admin_client.get(listing))
    assert in_order(admin_client, listing, o="-4") == [second.pk, first.pk]


@pytest.mark.parametrize("listing", [ORDERS, CUSTOM_ORDERS])
@pytest.mark.parametrize("permission", ["view_order", "change_order"])
def test_the_overview_links_to_a_parent_state_sorted(staff, clock, listing, permission):
    client, orders = staff(permission), []
    for _ in range(3):
        orders += make("fulfilment.packing")
        clock.advance(timedelta(hours=1))
    orders[0].send("ship", {"tracking": "1Z"}, actor=SYSTEM)
    page = client.get(link(client.get(f"{listing}overview/state/"), "Fulfilment"))
    assert list(page.context["cl"].result_list) == orders
    assert "Time in “Fulfilment”" in text(page)
    assert re.findall(r"field-statekit_time[^>]*>([^<]*)", page.text) == ["3 h", "2 h", "1 h"]


def test_counts_can_be_hidden_and_shown(admin_client):
    make("cart")
    hidden = admin_client.get(ORDERS + link(admin_client.get(ORDERS), "Hide counts"))
    assert "All Cart Awaiting" in text(hidden)
    assert "All (1) Cart (1)" in text(admin_client.get(ORDERS + link(hidden, "Show counts")))

    first = admin_client.get(CUSTOM_ORDERS)
    assert "By items All 1 By state All (1) Cart (1)" in text(first)
    shown = admin_client.get(CUSTOM_ORDERS + link(first, "Show counts"))
    assert "By items All 1 (1) By state All (1) Cart (1)" in text(shown)
    hidden = admin_client.get(CUSTOM_ORDERS + link(shown, "Hide counts"))
    assert "By items All 1 By state All Cart" in text(hidden)
