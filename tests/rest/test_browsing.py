import html
import re

import pytest
from django.test.client import MULTIPART_CONTENT
from rest_framework.permissions import DjangoModelPermissions

from django_statekit import Event, Machine, State, To
from tests.admin_site.models import Quote
from tests.admin_site.pages import inputs
from tests.app.models import Order

from .urls import Tickets

HTML = {"Accept": "text/html"}
SHIP = "/orders/1/events/ship/"


@pytest.fixture
def packing(db):
    return Order.objects.create(pk=1, state="fulfilment.packing")


@pytest.fixture
def quoting(mount):
    events = {"quote": Event(payload=Quote), "rate": Event(payload=int)}
    states = {"open": State(on={"quote": To(), "rate": To()})}
    return mount(Machine("order", initial="open", events=events, states=states), Order)


def event_links(client, address):
    found = re.findall(r'href="http://testserver([^"]*)">(Send [^<]*)', page(client, address).text)
    return {html.unescape(label): url for url, label in found}


def page(client, address):
    response = client.get(address, headers=HTML)
    assert response.status_code == 200
    return response


def form_of(client, address):
    return {name: v for name, v in inputs(page(client, address)).items() if "_content" not in name}


def submit(client, address, data):
    return client.post(address, data, MULTIPART_CONTENT, headers=HTML)


def test_a_rows_pages_link_to_the_events_that_are_open(api, caller, packing):
    for address in ("/orders/1/", "/orders/1/state/", SHIP):
        links = event_links(api, address)
        assert links == {"Send “Ship”": SHIP, "Send “Hold”": "/orders/1/events/hold/"}
    assert event_links(caller(), "/orders/1/") == {}
    assert event_links(api, "/orders/")["Send “Hold”"] == "/orders/events/hold/"


def test_every_link_opens_whichever_base_comes_first(api, ticket, monkeypatch):
    monkeypatch.setattr(Tickets, "permission_classes", [DjangoModelPermissions])
    links = event_links(api, "/tickets/t/")
    assert links
    for label, address in links.items():
        assert label in html.unescape(page(api, address).text)


def test_an_events_address_describes_it_to_those_who_may_send_it(api, caller, packing):
    described = api.get(SHIP).json()
    assert (described["label"], described["refusal"]) == ("Ship", None)
    assert "tracking" in described["payload"]["properties"]
    assert api.get("/orders/1/events/pay/").json()["refusal"]["code"] == "wrong_state"
    assert caller().get(SHIP).status_code == 403
    for headers in ({}, HTML):
        assert api.get("/orders/1/events/nope/", headers=headers).status_code == 404
        assert api.get(f"{SHIP}?field=nope", headers=headers).status_code == 400
    assert api.head("/orders/1/events/hold/").status_code == 200
    assert Order.objects.get().state == "fulfilment.packing"


def test_the_form_shows_its_errors_and_sends_once(api, packing):
    data = form_of(api, SHIP) | {"_reason": "left the depot"}
    refused = submit(api, SHIP, data)
    assert refused.status_code == 400
    assert 'help-block">This field is required.' in refused.text
    assert inputs(refused)["_reason"] == ["left the depot"]
    for _ in range(2):
        assert submit(api, SHIP, data | {"tracking": "1Z"}).status_code == 200
    entry = packing.state_machine.history().get(event="ship")
    assert (entry.payload, entry.reason) == ({"tracking": "1Z"}, "left the depot")


def test_the_form_reads_blanks_boxes_lists_and_single_values(api, quoting):
    order, address = quoting.objects.create(pk=1), "/orders/1/events/quote/"
    data = form_of(api, address) | {"price": "2.50", "tags": "[1, 2]", "reason": "the payload's"}
    del data["insured"]
    assert submit(api, address, data).status_code == 200
    entry = order.state_machine.history().last()
    assert [entry.payload[name] for name in ("insured", "day", "tags")] == [False, None, [1, 2]]
    assert (entry.payload["reason"], entry.reason) == ("the payload's", "")
    address = "/orders/1/events/rate/"
    submit(api, address, form_of(api, address) | {"_payload": "4"})
    assert order.state_machine.history().last().payload == 4


def test_the_bulk_form_takes_ids(api, packing):
    address = "/orders/events/ship/"
    answer = submit(api, address, form_of(api, address) | {"_ids": "1, 2", "tracking": "1Z"})
    assert (answer.data["applied"], list(answer.data["refused"])) == (1, ["2"])


def test_options_lists_the_payloads_fields(api, quoting):
    quoting.objects.create(pk=1)
    fields = api.options("/orders/1/events/quote/").json()["actions"]["POST"]
    types = [fields[name]["type"] for name in ("price", "copies", "insured", "day", "speed")]
    assert types == ["decimal", "integer", "boolean", "date", "choice"]
    assert [name for name, field in fields.items() if field["required"]] == ["price"]
    bulk = api.options("/orders/events/quote/").json()["actions"]["POST"]
    assert list(bulk) == ["ids", "payload", "reason"]
    assert bulk["payload"]["children"] == fields
    page(api, "/orders/events/quote/")


@pytest.mark.parametrize(
    "changed", ["*", 'W/"{}"', '"{}-gzip"', 'W/"{};br"', '"{}"-gzip', '"0-0", "{}:agent"']
)
def test_a_tag_that_a_proxy_changed_still_matches(api, order, changed):
    tag = changed.format(api.get("/orders/1/state/")["ETag"].strip('"'))
    assert api.get("/orders/1/state/", headers={"If-None-Match": tag}).status_code == 304
    assert api.post("/orders/1/events/checkout/", headers={"If-Match": tag}).status_code == 200
    if tag != "*":
        assert api.get("/orders/1/state/", headers={"If-None-Match": tag}).status_code == 200
        assert api.post("/orders/1/events/cancel/", headers={"If-Match": tag}).status_code == 412
