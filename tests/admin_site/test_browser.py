"""Walks through the admin in Chromium, if STATEKIT_CHROMIUM names it."""

import os

import pytest

from django_statekit.models import Job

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


def expect(element):
    from playwright.sync_api import expect

    return expect(element)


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


with_scripts = pytest.mark.parametrize("scripts", [True])


def is_focused(element):
    return element.evaluate("element => element === document.activeElement")


@with_scripts
def test_the_page_follows_its_row_and_leaves_typing_alone(page, clock):
    order = Order.objects.create(state="awaiting_payment", note="declined")
    page.goto(url(order))
    page.get_by_label("Customer").fill("Bo")
    reason = open_form(page, "Cancel").get_by_label("Reason")
    reason.fill("half a sen")

    order.send("pay")
    clock.advance(0)
    page.get_by_text("Retrying, attempt 2 of 3: The gateway answered 503.").wait_for()
    assert page.locator("summary", has_text="Pay").count() == 0
    assert page.get_by_role("img", name="Now in: Charging").is_visible()
    assert "Awaiting payment → Charging" in page.locator(".statekit-history").inner_text()
    page.keyboard.type("tence")
    assert reason.input_value() == "half a sentence"

    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert (state(order), order.customer) == ("cancelled", "Bo")
    assert order.state_machine.history().get(event="cancel").reason == "half a sentence"


@with_scripts
def test_a_form_whose_event_has_gone_keeps_its_text_and_cannot_be_sent(page, clock):
    order = Order.objects.create(state="awaiting_payment")
    clock.advance(1799)
    page.goto(url(order))
    form = open_form(page, "Pay")
    form.get_by_label("Reason").fill("by phone")
    clock.advance(1)
    form.get_by_text("It is not possible in this state.").wait_for()
    assert is_focused(form.get_by_label("Reason"))
    assert form.get_by_label("Reason").input_value() == "by phone"
    assert form.get_by_role("button").is_disabled()


@with_scripts
def test_polling_rests_in_a_hidden_tab_and_owns_up_to_failing(page):
    order, polls = Order.objects.create(), []
    page.clock.install()
    page.goto(url(order))

    def set_hidden(is_hidden):
        page.evaluate(
            """value => {
                Object.defineProperty(document, "hidden", {value, configurable: true});
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )

    set_hidden(True)
    page.on("request", polls.append)
    order.send("checkout")
    page.clock.run_for(60_000)
    page.evaluate("fetch('/static/statekit/row.js')")  # Any poll has been seen once this has.
    assert not [request for request in polls if "_statekit_poll" in request.url]
    set_hidden(False)
    page.locator("summary", has_text="Pay").wait_for()

    page.context.clear_cookies()
    set_hidden(False)
    page.get_by_text("cannot be kept up to date").wait_for()


@pytest.mark.parametrize("scripts", [False, True])
def test_enter_saves_in_the_rows_fields_and_sends_in_an_events(page):
    order = Order.objects.create(state="fulfilment.packing")
    page.goto(url(order))
    page.get_by_label("Note").fill("first")
    page.get_by_label("Note").press("Enter")
    assert "changed successfully" in message(page)

    page.goto(url(order))
    open_form(page, "Ship").get_by_label("Tracking").fill("1Z")
    page.get_by_role("button", name="Save and continue editing").click()
    assert "“Ship” was not sent" in message(page)
    with page.expect_navigation():
        page.locator("details[open]").get_by_label("Tracking").press("Enter")
    assert (state(order), order.note, order.tracking) == ("fulfilment.shipped", "first", "1Z")


@pytest.mark.parametrize("scripts", [False, True])
def test_older_steps_hide_neither_typing_nor_the_next_error(page, scripts):
    order = Order.objects.create(state="fulfilment.packing")
    for event in ["hold", "release"] * 6:
        order.send(event)
    page.set_viewport_size({"width": 390, "height": 600})
    page.goto(url(order))
    page.get_by_label("Note").fill("typed")
    page.get_by_role("link", name="Older").click()
    expect(page.locator(".statekit-history").get_by_text("Created")).to_be_in_viewport()
    assert page.get_by_label("Note").input_value() == ("typed" if scripts else "")
    open_form(page, "Ship").get_by_role("button", name="Ship").click()
    expect(page.get_by_text("Please correct its form.")).to_be_in_viewport()


@pytest.mark.parametrize("scripts", [False, True])
def test_force_shows_its_consequences_and_takes_a_double_click(page, scripts):
    order = Order.objects.create()
    page.goto(url(order))
    form = open_form(page, "Force")
    form.get_by_label("State").select_option("charging")
    shown = form.locator(".statekit-consequences").inner_text()
    assert "Starts these calls: Charge card." in shown
    assert ("Record tracking" in shown) == (not scripts)
    form.get_by_label("Reason").fill("why")
    form.get_by_role("button").dblclick()
    assert message(page) == "“Force a state” was applied. It led to “Charging”."
    assert (state(order), order.state_machine.version) == ("charging", 2)


@pytest.mark.parametrize("width", [390, 1280])
def test_the_diagram_and_pending_work_can_be_read(page, failed_job, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(url(Order.objects.get()))
    diagram = page.get_by_role("img", name="Diagram of the states of “order”")
    smallest = diagram.locator("text", has_text="invoke charge_card")
    before = smallest.bounding_box()["height"]
    assert before >= 11
    page.get_by_text("Technical details").click()
    for selector in ("html", ".statekit-panel"):
        assert page.locator(selector).evaluate("box => box.scrollWidth <= box.clientWidth")
    page.get_by_role("button", name="Enlarge").click()
    assert smallest.bounding_box()["height"] > before
    assert page.locator(".statekit-canvas").bounding_box()["width"] == width


def test_buttons_look_like_buttons_in_a_theme_without_the_admins_colours(page):
    page.route("**/admin/css/*", lambda route: route.abort())
    page.goto(url(Order.objects.create()))
    button = page.locator("summary", has_text="Checkout")
    expect(button).to_have_css("background-color", "rgb(65, 118, 144)")


def choose_action(page, label):
    for box in page.locator(".action-select").all():
        box.check()
    page.locator("select[name=action]").select_option(label=label)
    page.locator("button[name=index]").click()


def test_enter_confirms_a_bulk_action_and_its_result_leads_to_the_rest(page):
    empty, ready, moved = orders = [Order.objects.create(items=items) for items in (0, 1, 1)]
    page.goto(f"{ORDERS}?state__matches=cart")
    choose_action(page, "Send “Checkout”")
    page.get_by_label("Reason").fill("sale")
    moved.send("checkout")
    page.get_by_label("Reason").press("Enter")
    assert "applied to 1 order. 1 refused: The cart is empty. 1 refused" in message(page)
    assert [state(order) for order in orders] == ["cart", "awaiting_payment", "awaiting_payment"]
    assert ready.state_machine.history().last().reason == "sale"
    page.get_by_role("link", name=str(empty)).click()
    assert url(empty) in page.url


def test_a_double_click_on_a_confirmation_reports_every_row(page):
    Order.objects.bulk_create([Order() for _ in range(3)])
    page.goto(f"{ORDERS}?state__matches=cart")
    choose_action(page, "Send “Checkout”")
    page.get_by_role("button", name="Checkout").dblclick()
    assert set(message(page).splitlines()) == {"“Checkout” was applied to 3 orders."}


def test_from_the_overview_to_the_longest_waiting_and_its_counts(page, clock):
    first = Order.objects.create(state="fulfilment.shipped")
    clock.advance(3600)
    Order.objects.create(state="fulfilment.packing")
    clock.advance(60)
    page.goto(f"{ORDERS}overview/state/")
    page.get_by_role("link", name="Fulfilment", exact=True).click()
    top = page.locator("#result_list tbody tr").first
    expect(top).to_contain_text(str(first))
    expect(top).to_contain_text("1 h 1 min")
    page.get_by_role("link", name="Time in “Fulfilment”").click()
    expect(top).not_to_contain_text(str(first))
    page.get_by_role("link", name="Hide counts").click()
    expect(page.locator("#changelist-filter")).not_to_contain_text("(2)")
    page.get_by_role("link", name="Show counts").click()
    expect(page.locator("#changelist-filter")).to_contain_text("Fulfilment (2)")


def test_a_job_is_found_read_and_retried(page, failed_job, clock):
    Job.objects.update(last_error=f"ConnectionError: No route to {'gateway' * 25}")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(JOBS)
    page.locator("#searchbar").fill(f"Order {failed_job.object_id}")
    page.locator("#searchbar").press("Enter")
    page.wait_for_url("**/?q=*")
    assert page.locator(".results").evaluate("table => table.scrollWidth <= table.clientWidth")
    page.get_by_role("link", name="Charge card").click()
    page.get_by_role("button", name="Retry").click()
    page.get_by_label("Reason").fill("gateway is back")
    page.get_by_role("button", name="Retry").click()
    assert message(page) == "1 job will be retried."
    Order.objects.update(note="")
    clock.advance(1)
    page.reload()
    expect(page.locator(".field-condition")).to_contain_text("Succeeded")
    expect(page.locator(".field-by_hand")).to_contain_text("gateway is back")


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
