"""The poll, and which changes make a button stale."""

import html
import re
from datetime import timedelta
from urllib.parse import urlencode

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_statekit import Every, State, To
from django_statekit.models import retry_job
from tests.charts.helpers import chart

from .models import Document, Order
from .pages import buttons, filled, inputs, said, state, text, url

pytestmark = pytest.mark.django_db

PART = re.compile(r'id="([^"]+)" data-statekit-key="([^"]*)"')


def poll(client, row, page=None, site="bare", **more):
    held = [(name, html.unescape(key)) for name, key in PART.findall(page.text if page else "")]
    return client.get(url(row, site), {"_statekit_poll": urlencode([*held, *more.items()])})


def parts(response):
    return {name.rpartition("-")[2] for name, _ in PART.findall(response.text)}


@pytest.fixture
def ticking(mount, clock):
    def ticking(action=()):
        on = {"stop": "stopped", "nudge": To()}
        states = {"running": State(on=on, after={Every(10): To(do=action)}), "stopped": State()}
        return mount(chart(states), Order).objects.create()

    return ticking


def add_item(step):
    step.instance.items += 1


def test_a_poll_sends_only_what_has_changed(admin_client, clock):
    order = Order.objects.create(state="awaiting_payment")
    page = admin_client.get(url(order))
    clock.advance(60)
    quiet = poll(admin_client, order, page)
    assert (parts(quiet), "in 29 min" in text(quiet)) == (set(), True)
    assert len(quiet.content) < 2000
    order.send("cancel")
    moved = poll(admin_client, order, page)
    assert parts(moved) == {"seen", "offers", "chart", "timeline"}
    assert (buttons(moved), inputs(moved)["state:version"]) == (["state:statekit.force:"], ["2"])
    assert "older values" not in text(moved)


def test_a_poll_says_what_came_of_a_retry(admin_client, failed_job, clock):
    retry_job(failed_job)
    order = Order.objects.get()
    page = admin_client.get(url(order))
    clock.advance(600)
    assert "It failed again." in text(poll(admin_client, order, page))


def test_a_poll_follows_a_guard_without_a_step(admin_client):
    order = Order.objects.create()
    page = admin_client.get(url(order))
    Order.objects.update(items=0)
    assert "The cart is empty." in text(poll(admin_client, order, page))


def test_a_poll_keeps_a_form_that_is_in_use(admin_client):
    order = Order.objects.create(state="cancelled")
    answer = poll(admin_client, order, in_use="state:pay:")
    assert "Pay It is not possible in this state." in text(answer)
    assert "state:pay:" not in buttons(answer)


def test_a_poll_writes_nothing_and_leaves_messages(admin_client):
    order = Order.objects.create()
    admin_client.post(url(order), filled(admin_client, order, "checkout"))
    with CaptureQueriesContext(connection) as queries:
        answer = poll(admin_client, order)
    assert {query["sql"].split()[0] for query in queries} == {"SELECT"}
    assert "no-store" in answer["Cache-Control"]
    assert "was applied" in said(admin_client.get(url(order)))


def test_a_poll_needs_what_the_page_needs(client, staff, admin_client):
    order, hidden = Order.objects.create(), Order.objects.create(customer="hidden")
    assert "/login/" in poll(client, order).url
    assert poll(staff(), order).status_code == 403
    assert poll(admin_client, hidden, site="custom").status_code == 404
    viewer = staff("view_order", "view_document", name="kim")
    assert buttons(poll(viewer, order, in_use="state:checkout:")) == []
    mine, theirs = (Document.objects.create(owner=owner) for owner in ("kim", "sam"))
    assert [poll(viewer, row, site="custom").status_code for row in (mine, theirs)] == [200, 404]


def test_a_poll_asks_about_the_row_itself(admin_client, monkeypatch):
    def only_adas(self, request, row=None):
        return row is None or row.customer == "Ada"

    monkeypatch.setattr("tests.admin_site.urls.BareAdmin.has_view_or_change_permission", only_adas)
    rows = [Order.objects.create(customer=name) for name in ("Ada", "Bo")]
    assert [poll(admin_client, row).status_code for row in rows] == [200, 403]


@pytest.mark.parametrize(
    "held", ["", "%", "statekit-state-seen=9999", "statekit-state-seen=\0&a=1"]
)
def test_a_poll_that_makes_no_sense_gets_everything(admin_client, held):
    answer = admin_client.get(url(Order.objects.create()), {"_statekit_poll": held})
    assert parts(answer) == {"seen", "offers", "chart", "timeline"}


def test_query_counts_are_flat_as_history_grows(admin_client, ticking, clock):
    order = ticking()

    def count(ask, *args):
        with CaptureQueriesContext(connection) as queries:
            ask(*args)
        return len(queries)

    def counts():
        page = admin_client.get(url(order))
        found = [count(admin_client.get, url(order)), count(poll, admin_client, order, page)]
        clock.advance(10)
        return [*found, count(poll, admin_client, order, page)]

    counts()
    short = counts()
    clock.advance(600)
    assert counts() == short
    assert short[1] == 4  # the session, the user, the row and its jobs


@pytest.mark.parametrize("has_worker", [True, False])
@pytest.mark.parametrize("event", ["stop", "statekit.force"])
def test_a_tick_does_not_make_a_button_stale(admin_client, ticking, clock, lag, has_worker, event):
    order = ticking()
    data = filled(admin_client, order, event, {"state": "stopped", "reason": "why"})
    clock.advance(35) if has_worker else lag(timedelta(seconds=35))
    admin_client.post(url(order), data)
    assert state(order) == "stopped"


@pytest.mark.parametrize("has_worker", [True, False])
def test_a_tick_that_changes_a_shown_field_does(admin_client, ticking, clock, lag, has_worker):
    order = ticking(add_item)
    data = filled(admin_client, order, "stop")
    clock.advance(15) if has_worker else lag(timedelta(seconds=15))
    page = admin_client.post(url(order), data)
    assert ("has changed" in said(page), state(order)) == (True, "running")
    admin_client.post(url(order), inputs(page) | {"_statekit": "state:stop:"})
    assert state(order) == "stopped"


def test_a_poll_does_not_pass_off_such_a_tick_as_seen(admin_client, ticking, clock):
    order = ticking(add_item)
    page = admin_client.get(url(order))
    clock.advance(15)
    answer = poll(admin_client, order, page)
    assert (parts(answer), "older values" in text(answer)) == ({"timeline"}, True)


def test_a_field_that_the_page_does_not_show_is_free_to_change(admin_client, ticking, clock):
    order = ticking(lambda step: setattr(step.instance, "tracking", "1Z"))
    data = filled(admin_client, order, "stop", site="custom")
    clock.advance(15)
    admin_client.post(url(order, "custom"), data)
    assert state(order) == "stopped"


@pytest.mark.parametrize("is_pruned", [False, True])
def test_an_event_among_the_ticks_makes_it_stale(admin_client, ticking, clock, is_pruned):
    order = ticking()
    data = filled(admin_client, order, "nudge")
    clock.advance(15)
    entry = order.send("nudge")
    if is_pruned:
        order.state_machine.history().filter(version=entry.version).delete()
    clock.advance(15)
    assert "has changed" in said(admin_client.post(url(order), data))


def test_a_poll_tells_of_another_persons_edit(admin_client):
    order = Order.objects.create()
    page = admin_client.get(url(order))
    Order.objects.update(items=100)
    assert "older values" in text(poll(admin_client, order, page))
