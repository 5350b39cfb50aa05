import re
from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission, User
from django.db import connection
from django.db.models.signals import post_save
from django.test import Client

from django_statekit.admin import bulk
from django_statekit.admin.send_action import SendAction
from django_statekit.db import querysets
from django_statekit.tables import SelectionChunk

from .models import Document, Line, Order, Voucher
from .pages import (
    CUSTOM_ORDERS,
    ORDERS,
    act,
    actions,
    ask,
    inputs,
    link,
    make,
    said,
    state,
    text,
    url,
)
from .urls import BareAdmin

pytestmark = pytest.mark.django_db

CHECKOUT = "send-state-checkout"
CARTS = f"{ORDERS}?state__matches=cart"


def confirm(client, listing, confirmation, **typed):
    return client.post(listing, inputs(confirmation) | typed, follow=True)


def levels(page):
    return [message.level_tag for message in page.context["messages"]]


def follow(client, page, label):
    return client.get(page.request["PATH_INFO"] + link(page, label))


def test_a_bulk_action_asks_first_then_sums_up(admin_client):
    ready, empty, done = make("cart", "cart"), make("cart", items=0), make("expired", "on_hold")
    rows = [*ready, *empty, *done]
    assert "Selected: 5 orders" in text(ask(admin_client, ORDERS, "send-state-checkout", rows))
    assert state(ready[0]) == "cart"
    page = act(admin_client, ORDERS, "send-state-checkout", rows, {"reason": "sale"})
    assert said(page) == (
        "“Checkout” was applied to 2 orders. "
        "2 refused: Its state does not accept this event. 1 refused: The cart is empty."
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
    assert "_selected_action" not in inputs(confirmation)
    assert f"Selected: {len(rows)} orders" in text(confirmation)
    summary = said(admin_client.post(listing, inputs(confirmation), follow=True))
    assert summary.startswith("“Checkout” was applied to 1 order. 520 refused: The cart is empty.")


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
    viewer.post(ORDERS, inputs(ask(admin_client, ORDERS, CHECKOUT, rows)))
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


def test_rows_that_moved_or_went_are_accounted_for(admin_client):
    early, late, deleted, kept = rows = make(*["fulfilment.packing"] * 4)
    listing, deleted_name = f"{ORDERS}?state__matches=fulfilment.packing", str(deleted)
    early.send("hold")
    confirmation = ask(admin_client, listing, "send-state-ship", rows)
    assert f"Selected: 4 orders {early} On hold" in text(confirmation)
    late.send("hold")
    deleted.delete()
    page = confirm(admin_client, listing, confirmation, **{"payload-tracking": "1Z"})
    assert said(page).startswith("“Ship” was applied to 1 order. 2 refused: It has changed")
    assert levels(page) == ["warning"]
    missed = text(page, "statekit-missed")
    for held in (early, late):
        assert f"{held} On hold It has changed, and no longer matches the list." in missed
        assert url(held) in page.text
    assert f"{deleted_name} It has been deleted" in missed
    assert state(kept) == "fulfilment.shipped"
    assert link(page, "Go back") == listing


def test_select_all_leaves_out_rows_that_came_later(admin_client):
    rows = make("cart", "cart")
    confirmation = ask(admin_client, CARTS, CHECKOUT, rows[:1], everything=True)
    [later] = make("cart")
    page = confirm(admin_client, CARTS, confirmation)
    assert (said(page), levels(page)) == ("“Checkout” was applied to 2 orders.", ["success"])
    assert page.redirect_chain[-1][0] == CARTS
    assert state(later) == "cart"


def test_a_double_click_reports_what_the_first_click_did(admin_client):
    ready, empty = rows = make("cart") + make("cart", items=0)
    confirmation = ask(admin_client, CARTS, CHECKOUT, rows)
    admin_client.post(CARTS, inputs(confirmation))
    Order.objects.update(items=1)
    summary = "“Checkout” was applied to 1 order. 1 refused: The cart is empty."
    assert said(confirm(admin_client, CARTS, confirmation)) == summary
    again = confirm(admin_client, CARTS, confirmation, reason="other words")
    assert said(again) == f"You had confirmed this already, so nothing more was done. {summary}"
    assert (state(ready), state(empty)) == ("awaiting_payment", "cart")


@pytest.mark.django_db(transaction=True)
def test_racing_clicks_send_once(admin_client, together):
    documents, listing = [Document.objects.create() for _ in range(5)], "/bare/admin_site/document/"
    data = inputs(ask(admin_client, listing, "send-review-rate", documents)) | {"payload": 1}
    other = Client()
    other.cookies = admin_client.cookies
    first, second = together(*(lambda c=c: c.post(listing, data) for c in (admin_client, other)))
    assert first.url == second.url
    assert said(admin_client.get(first.url, follow=True)) == "“Rate” was applied to 5 documents."
    assert [d.review_machine.history().filter(event="rate").count() for d in documents] == [1] * 5


def test_a_page_that_has_emptied_does_not_stop_it(admin_client, monkeypatch):
    monkeypatch.setattr(BareAdmin, "list_per_page", 2)
    chosen, *others = make(*["cart"] * 5)
    confirmation = ask(admin_client, f"{CARTS}&p=3", CHECKOUT, [chosen])
    others[0].send("checkout")
    page = confirm(admin_client, f"{CARTS}&p=3", confirmation)
    assert said(page) == "“Checkout” was applied to 1 order."
    assert "Selected: 1 order" in text(ask(admin_client, f"{CARTS}&p=3", CHECKOUT, others[1:2]))
    Order.objects.filter(state="cart").send("checkout")
    assert "the list is empty" in said(ask(admin_client, CARTS, CHECKOUT, [chosen], True))


@pytest.mark.parametrize("left", [["view_order"], []])
def test_a_lost_permission_is_said(staff, left):
    client, rows = staff("change_order"), make("cart")
    confirmation = ask(client, ORDERS, CHECKOUT, rows)
    User.objects.get().user_permissions.set(Permission.objects.filter(codename__in=left))
    for page in (confirm(client, ORDERS, confirmation), ask(client, ORDERS, CHECKOUT, rows)):
        assert said(page) == "Nothing was done: you no longer have permission for “Checkout”."
    assert state(rows[0]) == "cart"


def test_a_selection_is_for_one_person_and_action_and_for_a_week(admin_client, staff, clock):
    rows, other = make("cart", items=0), staff("change_order")
    confirmation = ask(admin_client, ORDERS, CHECKOUT, rows)
    assert "has expired" in said(confirm(other, ORDERS, confirmation))
    swapped = confirm(admin_client, ORDERS, confirmation, action="send-state-pay")
    assert "has expired" in said(swapped)
    result = admin_client.post(ORDERS, inputs(confirmation)).url
    assert "no such result" in said(other.get(result, follow=True))
    assert "The cart is empty." in said(admin_client.get(result))
    clock.advance(timedelta(days=8))
    ask(admin_client, ORDERS, CHECKOUT, rows)
    assert SelectionChunk.objects.count() == 1
    assert "no such result" in said(admin_client.get(result, follow=True))


def test_the_result_leads_to_every_row_of_each_cause(admin_client, monkeypatch):
    monkeypatch.setattr(bulk, "_PER_PAGE", 3)
    monkeypatch.setattr(querysets, "CHUNK", 4)
    empty, expired = make(*["cart"] * 8, items=0), make("expired", "expired")
    page = act(admin_client, ORDERS, CHECKOUT, empty + expired)
    causes = "Causes 8 orders The cart is empty. 2 orders Its state does not accept this event."
    assert text(page, "statekit-causes") == causes

    def linked(page):
        found = re.findall(r'href="([^"]*/change/)"', page.text)
        return found + (linked(follow(admin_client, page, "Next")) if "Next" in page.text else [])

    assert linked(page) == [url(row) for row in empty + expired]
    assert linked(follow(admin_client, page, "2 orders")) == [url(row) for row in expired]


def test_work_that_is_cut_off_says_how_far_it_came(admin_client, monkeypatch, lag):
    monkeypatch.setattr(querysets, "CHUNK", 2)
    *_, last = rows = make("cart", "cart", "cart")
    data, apply = inputs(ask(admin_client, ORDERS, CHECKOUT, rows)), SendAction.apply

    def die_at_the_last(self, admin, request, form, rows, marks):
        if rows.filter(pk=last.pk):
            raise ConnectionError
        return apply(self, admin, request, form, rows, marks)

    monkeypatch.setattr(SendAction, "apply", die_at_the_last)
    with pytest.raises(ConnectionError):
        admin_client.post(ORDERS, data)
    page = admin_client.post(ORDERS, data, follow=True)
    assert "Still working: 2 of 3 done" in text(page)
    assert page["Refresh"] == "1"
    lag(timedelta(minutes=2))
    page = admin_client.post(ORDERS, data, follow=True)
    assert said(page).startswith("“Checkout” was applied to 2 orders. 1 failed: The work stopped")
    assert f"{last} Cart" in text(page, "statekit-missed")


@pytest.mark.django_db(transaction=True)
def test_a_deferred_constraint_stops_only_its_own_row(admin_client, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    good, bad, also_good = rows = make(*["fulfilment.packing"] * 3)

    def add_line(instance, **kwargs):
        Line.objects.create(order_id=10**9 if instance == bad else instance.pk)

    post_save.connect(add_line, Order)
    try:
        page = act(admin_client, ORDERS, "send-state-hold", rows)
    finally:
        post_save.disconnect(add_line, Order)
    assert said(page).startswith("“Hold” was applied to 2 orders. 1 failed: A required value")
    assert [state(row) for row in rows] == ["on_hold", "fulfilment.packing", "on_hold"]
    assert {line.order for line in Line.objects.all()} == {good, also_good}
