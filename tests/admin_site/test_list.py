import pytest
from django.contrib.admin import ShowFacets

from django_statekit.admin import counting
from django_statekit.admin.counting import count_values_up_to_cap

from .models import Document, Line, Order, Voucher
from .pages import CUSTOM_ORDERS, JOBS, ORDERS, act, ask, inputs, said, state, text
from .urls import BareAdmin, bare, custom

pytestmark = pytest.mark.django_db


def make(*states, **fields):
    return [Order.objects.create(state=state, **fields) for state in states]


def listed(page):
    return {row.pk for row in page.context["cl"].result_list}


def actions(page):
    form = page.context["action_form"]
    return [name for name, _ in form.fields["action"].choices][1:] if form else []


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


def test_a_bulk_action_asks_first_then_sums_up(admin_client):
    ready, empty, done = make("cart", "cart"), make("cart", items=0), make("expired", "on_hold")
    rows = [*ready, *empty, *done]
    assert "Selected: 5 orders" in text(ask(admin_client, ORDERS, "send-state-checkout", rows))
    assert state(ready[0]) == "cart"
    page = act(admin_client, ORDERS, "send-state-checkout", rows, {"reason": "sale"})
    assert said(page) == (
        "“Checkout” was applied to 2 orders. "
        f"2 refused: Their state does not accept this event. ({done[0].pk}, {done[1].pk}) "
        f"1 refused: The cart is empty. ({empty[0].pk})"
    )
    assert state(ready[1]) == "awaiting_payment"
    entry = ready[1].state_machine.history().last()
    assert (entry.actor_label, entry.reason) == ("admin", "sale")


def test_a_bulk_action_takes_a_payload(admin_client):
    rows = make("fulfilment.packing")
    assert "This field is required" in text(act(admin_client, ORDERS, "send-state-ship", rows))
    page = act(admin_client, ORDERS, "send-state-ship", rows, {"payload-tracking": "broken"})
    assert "1 failed: RuntimeError: The carrier is down." in said(page)
    act(admin_client, ORDERS, "send-state-ship", rows, {"payload-tracking": "1Z"})
    assert (state(rows[0]), rows[0].tracking) == ("fulfilment.shipped", "1Z")


def test_select_all_follows_the_filter_without_listing_keys(admin_client):
    rows = Order.objects.bulk_create([Order(items=0) for _ in range(520)] + [Order()])
    other = make("on_hold")[0]
    listing = f"{ORDERS}?state__matches=cart"
    confirmation = ask(admin_client, listing, "send-state-checkout", [other], everything=True)
    assert len(inputs(confirmation)["_selected_action"]) == 1
    assert f"Selected: {len(rows)} orders" in text(confirmation)
    summary = said(admin_client.post(listing, inputs(confirmation), follow=True))
    assert summary.startswith("“Checkout” was applied to 1 order. 520 refused: The cart is empty.")
    assert summary.count(",") == 5


def test_a_double_click_on_the_confirmation_sends_once(admin_client):
    document, listing = Document.objects.create(), "/bare/admin_site/document/"
    data = inputs(ask(admin_client, listing, "send-review-rate", [document])) | {"payload": 1}
    admin_client.post(listing, data)
    admin_client.post(listing, data)
    assert document.review_machine.history().filter(event="rate").count() == 1
    act(admin_client, listing, "send-review-rate", [document], {"payload": 1})
    assert document.review_machine.history().filter(event="rate").count() == 2


def test_actions_follow_permissions(admin_client, staff):
    rows = make("cart")
    assert "send-state-bank_confirmed" not in actions(admin_client.get(ORDERS))
    assert actions(staff("view_order", "ship_order", name="kim").get(ORDERS)) == ["send-state-ship"]
    viewer = staff("view_order")
    assert actions(viewer.get(ORDERS)) == []
    data = {"action": "send-state-checkout", "_selected_action": rows[0].pk, "_confirmed": 1}
    viewer.post(ORDERS, data)
    assert state(rows[0]) == "cart"


def test_a_bulk_action_asks_the_admin_about_each_row(admin_client):
    rows = make("cart", customer="frozen") + make("cart", customer="hidden") + make("cart")
    page = act(admin_client, CUSTOM_ORDERS, "send-state-checkout", rows)
    assert [state(row) for row in rows] == ["cart", "cart", "awaiting_payment"]
    assert "1 refused: You do not have permission." in said(page)


def test_a_model_with_a_plain_manager_and_text_keys(admin_client):
    voucher = Voucher.objects.create(code="a/b")
    act(admin_client, "/bare/admin_site/voucher/", "send-state-pay", [voucher])
    assert state(voucher) == "paid"
