from datetime import timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_statekit import ChartError, Machine

from .models import MARKUP, Document, Order, Voucher
from .pages import buttons, press, state, text, url

pytestmark = pytest.mark.django_db


def test_it_offers_the_public_events_of_the_active_state(admin_client):
    order = Order.objects.create(state="awaiting_payment")
    offered = buttons(admin_client.get(url(order)))
    assert offered == ["state:pay:", "state:cancel:", "state:statekit.force:"]


@pytest.mark.parametrize(
    ("permissions", "offered"),
    [
        (["view_order"], []),
        (["change_order"], ["state:hold:"]),
        (["view_order", "ship_order"], ["state:ship:"]),
        (["view_order", "force_state"], ["state:statekit.force:"]),
    ],
)
def test_it_offers_only_what_the_user_may_send(staff, permissions, offered):
    order = Order.objects.create(state="fulfilment.packing")
    assert buttons(staff(*permissions).get(url(order))) == offered


def test_a_blocked_event_shows_the_guards_reason(admin_client):
    page = admin_client.get(url(Order.objects.create(items=0)))
    assert "Checkout The cart is empty." in text(page)
    assert "state:checkout:" not in buttons(page)


def test_a_guard_that_raises_does_not_break_the_page(admin_client):
    page = admin_client.get(url(Document.objects.create()))
    assert "Risky Its guard raised KeyError: 'missing'" in text(page)


def test_it_shows_timers_and_how_long_the_row_has_waited(admin_client, clock):
    order = Order.objects.create(state="awaiting_payment")
    clock.advance(timedelta(minutes=10))
    panel = text(admin_client.get(url(order)), "statekit-state")
    assert "Awaiting payment for 10 min" in panel
    assert "Moves to “Expired” in 20 min" in panel


def test_it_shows_a_failed_invocation(staff, failed_job):
    panel = text(staff("view_order").get(url(Order.objects.get())), "statekit-state")
    assert "Charge card Failed after 3 attempts: The gateway answered 503." in panel


def test_the_timeline_is_paged_newest_first(admin_client):
    document = Document.objects.create()
    for score in range(101, 113):
        document.send("rate", score, actor="Kim", reason=f"why {score}")

    def timeline(query=""):
        return text(admin_client.get(url(document) + query), "statekit-review-timeline")

    assert "Rate why 112 112 Kim" in timeline()
    assert (timeline().count("Rate"), timeline()[-5:]) == (10, "Older")
    assert '"?review-until=3"' in admin_client.get(url(document)).text
    older = timeline("?review-until=3")
    assert older.index("why 102") < older.index("why 101") < older.index("Created")
    assert "why 103" not in older
    assert timeline("?review-until=x") == timeline("?review-until=" + "9" * 5000) == timeline()


def test_the_diagram_lights_the_active_states(admin_client):
    pytest.importorskip("pygraphviz")
    page = admin_client.get(url(Order.objects.create(state="fulfilment.packing"))).text
    assert page.count(' active">\n<') == 2


@pytest.mark.parametrize("error", [ImportError, ChartError])
def test_without_a_diagram_it_lists_the_states(admin_client, monkeypatch, error):
    def refuse(*args):
        raise error

    monkeypatch.setattr(Machine, "to_svg", refuse)
    page = admin_client.get(url(Order.objects.create(state="fulfilment.packing"))).text
    assert '<li aria-current="step">Fulfilment</li>' in page
    assert '<li aria-current="step">\N{EM SPACE}Packing</li>' in page
    assert "<li>Cart</li>" in page


def test_a_stranded_row_says_so_and_can_be_forced(admin_client):
    order = Order.objects.create()
    Order.objects.update(state="gone")
    page = admin_client.get(url(order))
    assert 'is in state "gone", which no longer exists' in text(page)
    assert buttons(page) == ["state:statekit.force:"]
    press(admin_client, order, "statekit.force", {"state": "on_hold", "reason": "repair"})
    assert state(order) == "on_hold"


@pytest.mark.parametrize("value", ["", "cart"])
def test_a_row_that_never_started_takes_an_event(admin_client, value):
    order = Order.objects.create()
    Order._base_manager.update(state=value, state_data=None)
    assert "has not started" in text(admin_client.get(url(order)))
    press(admin_client, order, "checkout")
    assert state(order) == "awaiting_payment"


def test_no_get_writes(admin_client, clock, lag):
    order = Order.objects.create(state="awaiting_payment")
    lag(timedelta(hours=1))
    with CaptureQueriesContext(connection) as queries:
        page = admin_client.get(url(order), {"_statekit": "state:pay:", "state:version": 1})
        admin_client.get("/bare/admin_site/order/overview/state/")
    assert "30 min overdue" in text(page)
    assert {query["sql"].split()[0] for query in queries} <= {"SELECT", "SAVEPOINT", "RELEASE"}
    assert not LogEntry.objects.exists()


def test_each_machine_of_a_model_has_its_own_panel(admin_client):
    document = Document.objects.create()
    press(admin_client, document, "pay", field="billing")
    page = press(admin_client, document, "send off.now", field="review")
    assert (state(document, "billing"), document.review) == (
        "paid",
        "checks.legal.open|checks.style.open",
    )
    assert "Pay Unpaid → Paid" in text(page, "statekit-billing-timeline")
    assert "Pay" not in text(page, "statekit-review-timeline")


@pytest.mark.parametrize("code", ["a/b_2F ?#%é", "overview"])
def test_a_text_key_survives_the_url(admin_client, code):
    voucher = Voucher.objects.create(code=code)
    page = press(admin_client, voucher, "pay")
    assert (state(voucher), page.context["original"]) == ("paid", voucher)


def test_markup_stays_text(admin_client):
    document = Document.objects.create()
    actor = User.objects.create_user(MARKUP)
    pages = [admin_client.get(url(document))]
    document.send("claim", {MARKUP: MARKUP}, actor=_owner(document, actor), reason=MARKUP)
    listing = "/bare/admin_site/document/"
    pages += [press(admin_client, document, MARKUP), admin_client.get(listing)]
    pages += [admin_client.get(f"{listing}overview/review/")]
    for page in pages:
        assert MARKUP in text(page)
        assert "<img src=x" not in page.text
    assert text(pages[1], "statekit-review-timeline").count(MARKUP) == 6


def _owner(document, user):
    Document.objects.filter(pk=document.pk).update(owner=user.username)
    return user


def test_adding_and_popups_have_no_panel(admin_client):
    assert "statekit-panel" not in admin_client.get("/custom/admin_site/order/add/").text
    admin_client.post("/bare/admin_site/order/add/", {"customer": "Bo", "items": 1})
    order = Order.objects.get(state="cart")
    assert "statekit-panel" not in admin_client.get(url(order), {"_popup": 1}).text


def test_a_projects_own_template_is_kept(admin_client, settings, tmp_path):
    (tmp_path / "admin").mkdir()
    (tmp_path / "admin/change_form.html").write_text(
        '{% extends "admin/change_form.html" %}{% block form_top %}Ours{% endblock %}'
    )
    settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}]
    page = admin_client.get(url(Order.objects.create()))
    assert "Ours" in text(page)
    assert "state:checkout:" in buttons(page)
