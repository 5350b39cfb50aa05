"""Walks through the admin in Chromium, if STATEKIT_CHROMIUM names it."""

import os

import pytest

from .models import MARKUP, Contract, Document, Order, Party
from .pages import JOBS, ORDERS, state, url

CHROMIUM = os.environ.get("STATEKIT_CHROMIUM")
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="STATEKIT_CHROMIUM is not set"),
    pytest.mark.django_db(transaction=True),
]


@pytest.fixture(scope="module")
def browser(django_db_setup):
    from playwright.sync_api import sync_playwright

    # Playwright runs an event loop in this thread, in which Django would refuse to query.
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def scripts():
    return False


@pytest.fixture
def page(browser, live_server, admin_client, scripts):
    with browser.new_context(base_url=live_server.url, java_script_enabled=scripts) as context:
        session = admin_client.cookies["sessionid"].value
        context.add_cookies([{"name": "sessionid", "value": session, "url": live_server.url}])
        context.set_default_timeout(20_000)
        yield context.new_page()


def open_form(page, label):
    page.locator("summary", has_text=label).click()
    return page.locator("details[name=statekit-offer][open]")


def message(page):
    return page.locator(".messagelist").inner_text()


@pytest.mark.parametrize("scripts", [False, True])
def test_from_the_list_to_a_sent_event(page):
    order = Order.objects.create(state="fulfilment.packing")
    page.goto(ORDERS)
    page.get_by_role("link", name="Fulfilment (1)").click()
    page.get_by_role("link", name=str(order)).click()
    assert not page.get_by_label("Tracking").first.is_visible()
    page.get_by_label("Note").fill("fragile")
    form = open_form(page, "Ship")
    form.get_by_label("Tracking").fill("broken")
    form.get_by_role("button", name="Ship").click()
    assert "The carrier is down." in message(page)
    form.get_by_label("Tracking").fill("1Z")
    form.get_by_role("button", name="Ship").dblclick()
    page.locator(".messagelist .success").first.wait_for()
    assert (state(order), order.tracking, order.note) == ("fulfilment.shipped", "1Z", "fragile")
    assert order.state_machine.version == 2


def test_a_bulk_action(page):
    orders = [Order.objects.create(items=items) for items in (0, 1)]
    page.goto(ORDERS)
    for box in page.locator(".action-select").all():
        box.check()
    page.locator("select[name=action]").select_option(label="Send “Checkout”")
    page.locator("button[name=index]").click()
    page.get_by_label("Reason").press("Enter")
    assert state(orders[1]) == "cart"
    page.get_by_role("button", name="Checkout").click()
    assert "1 refused: The cart is empty." in message(page)
    assert [state(order) for order in orders] == ["cart", "awaiting_payment"]


def test_from_the_overview_to_a_retried_job(page, failed_job):
    page.goto(ORDERS)
    page.get_by_role("link", name="Overview").click()
    page.locator(".statekit-oldest a").click()
    page.get_by_role("link", name="Charge card").click()
    page.get_by_role("button", name="Retry").click()
    page.get_by_label("Reason").fill("gateway is back")
    page.get_by_role("button", name="Retry").click()
    assert message(page) == "1 job will be retried."
    assert JOBS in page.url
    failed_job.refresh_from_db()
    assert failed_job.status == "pending"


def test_markup_makes_no_element(page):
    document = Document.objects.create()
    page.goto(url(document))
    form = open_form(page, MARKUP)
    form.get_by_label("Reason").fill(MARKUP)
    form.get_by_role("button").click()
    assert MARKUP in message(page)
    assert page.locator("img[src=x]").count() == 0


@pytest.mark.parametrize("scripts", [False, True])
def test_a_conflict_is_shown_and_the_second_save_wins(page):
    ada = Party.objects.create(name="Ada")
    exact = {"title": " two\nlines ", "body": "\n one\ntwo ", "terms": {"a": "é"}, "pin": "1"}
    contract = Contract.objects.create(party=ada, **exact)
    page.goto(url(contract))
    later = {name: value * 2 for name, value in exact.items() if name != "terms"} | {"terms": [1]}
    Contract.objects.update(limit=8, party=None, **later)
    page.get_by_label("Limit").fill("3")
    page.get_by_role("button", name="Save", exact=True).click()
    (conflict,) = page.locator("#statekit-conflicts tbody tr").all()
    assert conflict.inner_text().split()[:3] == ["Limit", "8", "3"]
    page.get_by_role("button", name="Save", exact=True).click()
    assert "changed successfully" in message(page)
    assert Contract.objects.values("limit", "party", *later).get() == later | {
        "limit": 3,
        "party": None,
    }
