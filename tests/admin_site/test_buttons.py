from concurrent.futures import ThreadPoolExecutor
from copy import copy
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from threading import Barrier

import pytest
from django.contrib.admin.models import LogEntry
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.db.models.signals import post_save
from django.test import Client

from django_statekit import SYSTEM

from .models import Document, Line, Order, Speed
from .pages import buttons, filled, inputs, press, said, state, text, url

pytestmark = pytest.mark.django_db


@pytest.fixture
def packing():
    return Order.objects.create(state="fulfilment.packing")


def events(row):
    row.refresh_from_db()
    return [entry.event for entry in row.state_machine.history()][1:]


def logged():
    return [entry.get_change_message() for entry in LogEntry.objects.order_by("id")]


def test_a_button_sends_its_payload_with_the_user_and_reason(admin_client, packing):
    page = press(admin_client, packing, "ship", {"payload-tracking": "1Z", "reason": "urgent"})
    assert said(page) == "“Ship” was applied. It led to “Shipped”."
    assert (state(packing), packing.tracking) == ("fulfilment.shipped", "1Z")
    entry = packing.state_machine.history().last()
    assert (entry.actor_label, entry.reason) == ("admin", "urgent")
    assert logged() == ["Sent “Ship”."]


def test_edits_are_saved_before_guards_run(admin_client):
    order = Order.objects.create(items=0)
    edits = {"items": 2, "line_set-0-product": "Tea"}
    press(admin_client, order, "checkout", site="custom", edits=edits)
    assert (state(order), order.items) == ("awaiting_payment", 2)
    assert Line.objects.get().product == "Tea"
    assert [entry.split()[0] for entry in logged()] == ["Changed", "Sent"]


@pytest.mark.parametrize(
    ("tracking", "items", "why"),
    [
        ("broken", 1, "It raised RuntimeError: The carrier is down."),
        ("", 1, "Please correct its form."),
        ("1Z", "many", "Please correct the errors below."),
    ],
)
def test_a_failed_event_saves_nothing_and_keeps_what_was_typed(
    admin_client, packing, tracking, items, why
):
    edits = {"note": "fragile", "items": items, "line_set-0-product": "Tea"}
    typed = {"payload-tracking": tracking, "reason": "urgent"}
    page = press(admin_client, packing, "ship", typed, site="custom", edits=edits)
    assert said(page) == f"“Ship” was not applied. {why}"
    assert "Note, Lines." in text(page)
    assert (events(packing), packing.note, Line.objects.count()) == ([], "", 0)
    assert not LogEntry.objects.exists()

    mended = {"_statekit": "state:ship:", "state:ship:-payload-tracking": "1Z", "items": 1}
    admin_client.post(url(packing, "custom"), inputs(page) | mended)
    assert (events(packing), packing.note, Line.objects.count()) == (
        ["ship"],
        "fragile",
        1,
    )
    assert packing.state_machine.history().last().reason == "urgent"


def test_a_guard_that_refuses_the_edits_undoes_them(admin_client):
    order = Order.objects.create()
    page = press(admin_client, order, "checkout", edits={"items": 0})
    assert said(page) == "“Checkout” was not applied. The cart is empty."
    assert (state(order), order.items, inputs(page)["items"]) == ("cart", 1, ["0"])


def test_a_row_that_was_already_invalid_takes_an_event(admin_client):
    order = Order.objects.create(customer="")
    press(admin_client, order, "checkout")
    assert state(order) == "awaiting_payment"


def test_a_double_click_makes_one_transition_and_one_save(admin_client, packing):
    data = filled(admin_client, packing, "ship", {"payload-tracking": "1Z"})
    admin_client.post(url(packing), data, follow=True)
    second = admin_client.post(url(packing), data, follow=True)
    assert said(second) == "“Ship” was applied. It led to “Shipped”."
    # Saving the form again would blank the field that the action filled in.
    assert (events(packing), packing.tracking) == (["ship"], "1Z")


@pytest.mark.parametrize("event", ["hold", "statekit.force"])
def test_a_stale_page_gives_a_message(admin_client, packing, event):
    typed = {"state": "cart", "reason": "why"}
    data = filled(admin_client, packing, event, typed, edits={"note": "mine"})
    packing.send("hold")
    packing.send("release")
    page = admin_client.post(url(packing), data)
    assert "This order has changed since the page was loaded." in said(page)
    assert (events(packing), packing.note) == (["hold", "release"], "")
    assert inputs(page)["note"] == ["mine"]


@pytest.mark.parametrize("atomic_requests", [False, True])
def test_an_overdue_timer_stays_fired_when_it_refuses_the_event(
    admin_client, lag, monkeypatch, atomic_requests
):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", atomic_requests)
    order = Order.objects.create(state="awaiting_payment")
    data = filled(admin_client, order, "pay", edits={"note": "mine"})
    lag(timedelta(hours=1))
    page = admin_client.post(url(order), data)
    assert "has changed" in said(page)
    assert (state(order), order.note, inputs(page)["note"]) == ("expired", "", ["mine"])


def test_view_only_staff_cannot_send_or_force(staff, packing):
    client = staff("view_order")
    for event in ("hold", "ship", "statekit.force"):
        typed = {"payload-tracking": "1Z", "state": "cart", "reason": "why"}
        assert press(client, packing, event, typed).status_code == 403
    assert events(packing) == []


def test_an_events_own_permission_sends_it_but_saves_no_edit(staff, packing):
    client = staff("view_order", "ship_order")
    assert "required" in text(press(client, packing, "ship"), "statekit-state")
    typed = {"payload-tracking": "1Z"}
    claimed = {"_statekit_editable": 1, "note": "x", "items": 1, "customer": "x"}
    assert press(client, packing, "ship", typed, edits=claimed).status_code == 403
    press(client, packing, "ship", typed, edits={"note": "x"})
    assert (events(packing), packing.note) == (["ship"], "")


def test_a_permission_function_is_given_the_row(staff):
    client = staff("view_document")
    mine, theirs = (Document.objects.create(owner=owner) for owner in ("sam", "kim"))
    assert "was applied" in said(press(client, mine, "claim"))
    assert press(client, theirs, "claim").status_code == 403


@pytest.mark.parametrize("event", ["bank_confirmed", "statekit.after.awaiting_payment.30m", "x"])
def test_private_and_unknown_events_cannot_be_sent(admin_client, event):
    order = Order.objects.create(state="awaiting_payment")
    assert press(admin_client, order, event).status_code == 403
    assert events(order) == []


@pytest.mark.parametrize("customer", ["hidden", "frozen"])
def test_the_admins_own_rules_hold(admin_client, customer):
    order = Order.objects.create(customer=customer)
    admin_client.post(url(order, "custom"), {"_statekit": "state:checkout:", "state:version": 1})
    assert events(order) == []


def test_forcing_needs_its_permission_and_a_reason_and_is_recorded(staff, packing):
    typed = {"state": "on_hold", "reason": "ticket 7"}
    editor = staff("change_order", name="kim")
    assert press(editor, packing, "statekit.force", typed).status_code == 403
    client = staff("view_order", "force_state")
    press(client, packing, "statekit.force", typed | {"reason": " "})
    assert events(packing) == []
    page = press(client, packing, "statekit.force", typed)
    assert "Forced Packing → On hold ticket 7 sam" in text(page)


def test_a_plain_save_sends_nothing(admin_client, packing):
    data = inputs(admin_client.get(url(packing))) | {"note": "x", "_save": "enter"}
    assert "changed successfully" in said(admin_client.post(url(packing), data, follow=True))
    assert (events(packing), packing.note) == ([], "x")


def test_a_button_on_an_unedited_form_saves_only_its_step(admin_client, packing):
    saved = []

    def receiver(instance, **kwargs):
        saved.append(instance.state)

    post_save.connect(receiver, Order)
    press(admin_client, packing, "hold", site="custom")
    post_save.disconnect(receiver, Order)
    assert saved == ["on_hold"]


@pytest.mark.parametrize(
    ("event", "target", "entry"),
    [
        ("hold", "", "Sent “Hold”."),
        ("statekit.force", "cart", "Forced to “Cart”."),
        ("statekit.force", "fulfilment.delivered", "Forced to “Delivered”."),
    ],
)
def test_a_double_click_says_one_thing_once(admin_client, packing, event, target, entry):
    data = filled(admin_client, packing, event, {"state": target, "reason": "why"})
    admin_client.post(url(packing), data)
    page = admin_client.post(url(packing), data, follow=True)
    assert (said(page).count("applied"), said(page).count("was applied")) == (1, 1)
    assert (events(packing), logged()) == ([event], [entry])


@pytest.mark.parametrize("other", [{"state": "on_hold"}, {"reason": "another"}])
def test_another_force_from_the_same_page_is_no_double_click(admin_client, packing, other):
    typed = {"state": "cart", "reason": "why"}
    first, second = (
        filled(admin_client, packing, "statekit.force", t) for t in (typed, typed | other)
    )
    admin_client.post(url(packing), first, follow=True)
    assert "was not applied" in said(admin_client.post(url(packing), second))
    assert state(packing) == "cart"


def test_the_lists_filters_are_kept(admin_client, packing):
    address = url(packing) + "?_changelist_filters=state__matches%3Dcart"
    assert admin_client.post(address, filled(admin_client, packing, "hold")).url == address


def sent(document):
    document.refresh_from_db()
    return document.review_machine.history().last().payload


def test_a_payloads_fields_keep_their_types(admin_client):
    document = Document.objects.create()
    typed = {
        "price": "12.50",
        "speed": "fast",
        "copies": "0",
        "insured": "",
        "day": "2030-01-02",
        "at": "2030-01-02T03:04",
        "reason": "",
        "tags": "[1, 2]",
        "apiToken": "hunter2",
    }
    page = press(admin_client, document, "quote", {f"payload-{k}": v for k, v in typed.items()})
    assert sent(document) == {
        "price": Decimal("12.50"),
        "speed": Speed.FAST.value,
        "copies": 0,
        "insured": False,
        "day": date(2030, 1, 2),
        "at": datetime(2030, 1, 2, 3, 4, tzinfo=UTC),
        "reason": "",
        "tags": [1, 2],
        "token": "**********",
    }
    assert "hunter2" not in page.text
    assert "<i>Net</i>" in text(page)


def test_untouched_fields_keep_their_defaults(admin_client):
    document = Document.objects.create()
    press(admin_client, document, "quote", {"payload-price": "1"})
    expected = {"speed": "slow", "copies": 1, "insured": True, "day": None, "reason": "none given"}
    assert expected.items() <= sent(document).items()


def test_the_types_own_errors_appear_by_their_fields(admin_client):
    typed = {"payload-price": "-1", "payload-tags": '["x"]'}
    panel = text(press(admin_client, Document.objects.create(), "quote", typed), "statekit-review")
    assert "Price: Input should be greater than 0" in panel
    assert "Tags: 0: Input should be a valid integer" in panel


def test_a_payload_that_is_one_value(admin_client):
    document = Document.objects.create()
    press(admin_client, document, "rate", {"payload": "0"})
    assert sent(document) == 0


def test_a_page_that_lost_its_permission_by_going_stale_gives_a_message(admin_client, packing):
    data = filled(admin_client, packing, "hold", site="custom")
    packing.send("hold")
    Order.objects.update(customer="frozen")
    assert "has changed" in said(admin_client.post(url(packing, "custom"), data))


def test_correcting_a_form_does_not_hide_that_the_page_was_stale(admin_client, packing):
    data = filled(admin_client, packing, "ship")
    packing.send("hold")
    assert "has changed" in said(admin_client.post(url(packing), data))


def test_a_row_that_is_deleted_just_before_the_lock(admin_client, packing, monkeypatch):
    data = filled(admin_client, packing, "hold")

    def delete(*args):
        return Order.objects.all().delete()

    monkeypatch.setattr("django_statekit.admin.buttons.admin_allows", delete)
    assert "Perhaps it was deleted" in said(admin_client.post(url(packing), data, follow=True))


def test_an_upload_that_was_not_saved_is_mentioned(admin_client, packing):
    upload = {"scan": SimpleUploadedFile("scan.txt", b"text")}
    page = press(admin_client, packing, "ship", {"payload-tracking": "broken"}, edits=upload)
    assert "Choose the files again." in said(page)


@pytest.mark.django_db(transaction=True)
def test_two_requests_at_once_make_one_transition_and_one_inline(admin_client, packing):
    typed, edits = {"payload-tracking": "1Z"}, {"line_set-0-product": "Tea"}
    data = filled(admin_client, packing, "ship", typed, site="custom", edits=edits)
    together = Barrier(4)

    def click(_):
        client = Client()
        client.cookies = copy(admin_client.cookies)
        together.wait()
        try:
            return client.post(url(packing, "custom"), data).status_code
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(click, range(4))) == [302] * 4
    assert (events(packing), Line.objects.count()) == (["ship"], 1)


def test_a_second_try_from_a_stale_page_keeps_what_a_step_wrote(admin_client, packing):
    data = filled(admin_client, packing, "hold", edits={"note": "mine"})
    packing.send("ship", {"tracking": "1Z"}, actor=SYSTEM)
    page = admin_client.post(url(packing), data)
    assert "Not saved: your edits to Note." in text(page)
    admin_client.post(url(packing), inputs(page) | {"_statekit": "state:hold:"})
    assert (events(packing), packing.tracking, packing.note) == (["ship", "hold"], "1Z", "mine")


def test_a_row_that_a_failed_event_started_can_be_tried_again(admin_client, packing):
    Order.objects.update(state_data=None)
    page = press(admin_client, packing, "ship", {"payload-tracking": "broken"}, edits={"note": "x"})
    assert "state:ship:" in buttons(page)


def test_a_step_of_another_machine_does_not_stop_an_event(admin_client):
    document = Document.objects.create()
    data = filled(admin_client, document, "pay", field="billing")
    document.send("rate", 1)
    admin_client.post(url(document), data)
    assert state(document, "billing") == "paid"
