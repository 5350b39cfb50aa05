import subprocess
import sys
from base64 import b64decode
from datetime import datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from rest_framework import filters, pagination, serializers
from rest_framework.utils import model_meta

from django_statekit.models import Entry
from django_statekit.testing import place
from tests.app.models import Order
from tests.rest.models import Comment, Ticket
from tests.rest.urls import Tickets


def test_state_shows_what_is_open_and_what_is_due(api, clock, order):
    order.send("checkout")
    body = api.get("/orders/1/state/").json()
    [deadline] = body.pop("deadlines")
    assert body == {
        "state": "awaiting_payment",
        "label": "Awaiting payment",
        "version": 2,
        "events": ["pay", "cancel"],
        "done": False,
    }
    assert datetime.fromisoformat(deadline.pop("due_at")) == clock.now() + timedelta(minutes=30)
    assert deadline == {"state": "awaiting_payment", "name": "30m"}


def test_the_etag_changes_when_a_guard_does(api, order):
    headers = {"If-None-Match": api.get("/orders/1/state/")["ETag"]}
    assert api.get("/orders/1/state/", headers=headers).status_code == 304
    Order._base_manager.update(items=0)
    assert api.get("/orders/1/state/", headers=headers).json()["events"] == []


def test_a_row_that_has_not_started(api, order):
    Order._base_manager.update(state="", state_data=None)
    state = api.get("/orders/1/state/").json()
    assert (state["state"], state["version"]) == ("cart", 0)
    assert api.get("/orders/1/history/").json() == {"results": [], "next": None, "pruned": 0}
    assert api.post("/orders/1/events/checkout/", headers={"If-Match": "0"}).status_code == 200


def test_a_stranded_row_shows_but_does_not_describe_its_context(api, ticket):
    Ticket.objects.update(state_data=ticket.state_data | {"context": {"token": 5}})
    assert api.get("/tickets/t/state/").json()["events"] == []
    one = api.post("/tickets/t/events/close/")
    many = api.post("/tickets/events/close/", {"ids": ["t"]})
    assert one.status_code == 409
    assert many.json()["refused"] == {"t": one.json() | {"id": "t"}}
    assert "token" not in one.text


def test_history_pages_by_version(api, ticket):
    for _ in range(4):
        ticket.state_machine.send("note add")
    pages, url = [], "/tickets/t/history/?limit=2"
    while url:
        body = api.get(url).json()
        pages.append([entry["version"] for entry in body["results"]])
        url = body["next"]
    assert pages == [[1, 2], [3, 4], [5]]
    assert api.get("/tickets/t/history/?after=5").json()["results"] == []


def test_history_says_how_much_was_pruned(api, ticket):
    for _ in range(4):
        ticket.state_machine.send("note add")
    Entry.objects.filter(version__lte=3).delete()
    body = api.get("/tickets/t/history/?after=1").json()
    assert (body["pruned"], body["results"][0]["version"]) == (2, 4)


def test_a_history_page_is_one_bounded_range_of_the_index(api, ticket):
    with CaptureQueriesContext(connection) as queries:
        api.get("/tickets/t/history/?limit=99999")
    [sql] = [query["sql"] for query in queries if "statekit_entry" in query["sql"]]
    assert sql.endswith("LIMIT 500")
    if connection.vendor == "sqlite":
        plan = str(connection.cursor().execute(f"EXPLAIN QUERY PLAN {sql}").fetchall())
        assert "object_id=? AND run=? AND version>?" in plan
        assert "TEMP B-TREE" not in plan


@pytest.mark.parametrize(
    "path",
    [
        *(f"t/history/?after={v}" for v in ["-1", "x", "", "%00", "²", "9" * 30]),
        "t/history/?limit=0",
        "chart/?field=%00",
        "?state=opn",
        "?state=%00%ff",
        "?" + "state=open&" * 51,
    ],
    ids=lambda path: path[:24],
)
def test_a_bad_query_value_is_refused(api, ticket, path):
    response = api.get(f"/tickets/{path}")
    assert (response.status_code, response.json()["code"]) == (400, "invalid_request")


def test_the_filter_understands_nesting_regions_and_several_machines(api, ticket):
    place(Ticket.objects.create(pk="a"), "active")
    place(Ticket.objects.create(pk="b", billing="paid"), "active.fix.ok")

    def found(query):
        return "".join(row["code"] for row in api.get(f"/tickets/?{query}").json())

    assert found("state=active") == "ab"
    assert found("state=active.fix.todo|active.test.todo") == "a"
    assert found("state=active.fix.ok&state=open") == "bt"
    assert found("state=active&billing=unpaid") == "a"
    assert found("state=") == "abt"


def test_the_chart_lists_public_transitions(api, db):
    chart = api.get("/orders/chart/").json()
    leaving = [t for t in chart["transitions"] if t["source"] == "awaiting_payment"]
    assert [(t["trigger"], t["event"], t["targets"]) for t in leaving] == [
        ("event", "pay", ["fulfilment"]),
        ("event", "cancel", ["cancelled"]),
        ("timer", None, ["expired"]),
    ]
    [ship] = [event for event in chart["events"] if event["name"] == "ship"]
    assert ship["payload"]["required"] == ["tracking"]
    assert "fulfilment.packing" in [state["path"] for state in chart["states"]]


@pytest.fixture
def eventful(clock, ticket):
    ticket.state_machine.send("note.add", "payload-secret")
    ticket.state_machine.send("notify")
    clock.advance(timedelta(hours=5))
    assert ticket.state_machine.history().last().event.startswith("statekit.error")


@pytest.mark.parametrize("accept", ["application/json", "text/html"])
def test_nothing_private_shows_by_default(api, eventful, accept):
    for path in ("", "t/", "t/state/", "t/history/", "chart/", "t/events/pay/", "t/events/fixed/"):
        for call in (api.get, api.options, api.post):
            text = call(f"/tickets/{path}", headers={"Accept": accept}).text
            for private in ("-secret", "hidden_hook", "state_data", "billing_data"):
                assert private not in text


def test_ordering_by_any_field_keeps_the_context_out_of_the_cursor(api, ticket, monkeypatch):
    class OneByOne(pagination.CursorPagination):
        page_size, ordering = 1, "code"

    Ticket.objects.create(pk="u", owner="bob")
    monkeypatch.setattr(Tickets, "filter_backends", [filters.OrderingFilter])
    monkeypatch.setattr(Tickets, "ordering_fields", "__all__", raising=False)
    monkeypatch.setattr(Tickets, "pagination_class", OneByOne)

    def cursor(ordering):
        following = api.get("/tickets/", {"ordering": ordering}).json()["next"]
        return b64decode(parse_qs(urlsplit(following).query)["cursor"][0])

    assert (cursor("-state_data"), cursor("-owner")) == (b"p=t", b"p=bob")


@pytest.mark.parametrize("shared", [True, ["note.add"]])
def test_payloads_in_history_are_opt_in_and_leave_errors_out(api, eventful, monkeypatch, shared):
    monkeypatch.setattr(Tickets, "history_payloads", shared)
    response = api.get("/tickets/t/history/")
    assert response.json()["results"][1]["payload"] == "payload-secret"
    assert "payload" not in response.json()["results"][-1]


def test_markup_stays_text_on_the_browsable_page(api, ticket):
    ticket.state_machine.send("note add", reason="<i>why</i>", actor="<u>who</u>")
    text = api.get("/tickets/t/history/", headers={"Accept": "text/html"}).text
    for markup in ("b>Open", "i>why", "u>who"):
        assert f"<{markup}" not in text
        assert f"&lt;{markup.replace('>', '&gt;')}" in text


def serializer(model, declared=None, **options):
    meta = type("Meta", (), {"model": model, **options})
    return type("S", (serializers.ModelSerializer,), {"Meta": meta, **(declared or {})})


@pytest.mark.parametrize(
    "options",
    [{"fields": "__all__"}, {"exclude": ["state_data"]}, {"fields": ["state", "state_data"]}],
)
def test_no_model_serializer_has_the_data_column(ticket, options):
    shown = serializer(Ticket, **options)(ticket).data
    assert shown["state"] == "open"
    assert not {"state_data", "billing_data"} & shown.keys()


def test_nor_does_a_nested_one(ticket):
    shown = serializer(Comment, fields="__all__", depth=1)(Comment(ticket=ticket)).data
    assert shown["ticket"].keys() == {"code", "state", "billing", "owner", "title"}


def test_declaring_the_column_opts_in(ticket):
    declared = {"state_data": serializers.JSONField(read_only=True)}
    shown = serializer(Ticket, declared, fields="__all__")(ticket).data
    assert shown["state_data"]["context"]["token"] == "context-secret"


def test_an_update_cannot_write_either_column(api, order):
    api.patch("/orders/1/", {"state": "expired", "state_data": {}, "note": "n"}, "application/json")
    row = Order.objects.get()
    assert (row.note, row.state, row.state_data) == ("n", "cart", order.state_data)


def test_query_counts(api, order, count_queries):
    Order.objects.bulk_create(Order(pk=pk) for pk in range(2, 30))
    summary = {"state": "cart", "label": "Cart", "version": 1, "events": ["checkout"]}
    assert api.get("/orders/").json()[-1]["machine"] == summary
    for path, expected in {"": 1, "1/state/": 1, "1/history/": 2, "chart/": 0}.items():
        assert count_queries(lambda path=path: api.get(f"/orders/{path}")) == expected
    assert count_queries(lambda: api.post("/orders/1/events/checkout/")) <= 6


def test_start_up_loads_little_of_drf_and_the_mixin_needs_no_spectacular():
    script = """
import sys, django
sys.modules["drf_spectacular"] = None
django.setup()
assert not {"rest_framework.views", "rest_framework.serializers"} & sys.modules.keys()
from django_statekit.rest import MachineField, StateMachineViewSetMixin
from tests.rest.urls import OrderSerializer
assert "state_data" not in OrderSerializer().fields
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_hook_that_waits_for_drf_removes_itself(ticket):
    assert "state_data" not in serializer(Ticket, fields="__all__")().fields
    assert model_meta.get_field_info.__module__ == model_meta.__name__
