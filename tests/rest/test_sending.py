from datetime import timedelta

import pytest
from django.db import DataError, connection
from django.test.client import MULTIPART_CONTENT
from rest_framework.decorators import action
from rest_framework.routers import DefaultRouter

from django_statekit.rest import parsing
from django_statekit.testing import place
from tests.app.models import Order
from tests.rest.urls import Orders, Tickets


def outcome(response):
    return response.status_code, response.json()["code"]


def stored(row):
    return type(row).objects.get(pk=row.pk)


def test_an_event_moves_the_row_and_answers_with_its_new_state(api, order):
    response = api.post("/orders/1/events/checkout/?reason=by+phone")
    body = response.json()
    assert (body["state"], body["version"]) == ("awaiting_payment", 2)
    assert body["events"] == ["pay", "cancel"]
    assert (body["entry"]["actor"]["label"], body["entry"]["reason"]) == ("ann", "by phone")
    assert response["ETag"] == api.get("/orders/1/state/")["ETag"]


@pytest.mark.parametrize("content_type", ["application/json", MULTIPART_CONTENT])
def test_the_body_is_the_payload(api, order, content_type):
    place(order, "fulfilment")
    assert api.post("/orders/1/events/ship/", {"tracking": "1Z"}, content_type).status_code == 200
    assert stored(order).tracking == "1Z"


@pytest.mark.parametrize("event", ["note.add", "note add", "export.json", "in/out"])
def test_odd_event_names_survive_the_router(api, ticket, event):
    assert api.post(f"/tickets/t/events/{event}/").json()["entry"]["event"] == event
    assert api.post(f"/tickets/t/events/{event}.json").json()["entry"]["event"] == event
    assert api.post(f"/tickets/events/{event}/", {"ids": ["t"]}).json()["applied"] == 1


class TicketsByPath(Tickets):
    @action(["post"], detail=True, url_path="events/<path:event>", url_name="event")
    def machine_send(self, request, **kwargs):
        return super().machine_send(request, **kwargs)


@pytest.mark.parametrize(
    ("options", "viewset", "end"),
    [({"trailing_slash": False}, Tickets, ""), ({"use_regex_path": False}, TicketsByPath, "/")],
)
def test_other_kinds_of_router(api, ticket, settings, options, viewset, end):
    router = DefaultRouter(**options)
    router.register("tickets", viewset)
    settings.ROOT_URLCONF = tuple(router.urls)
    assert api.post(f"/tickets/t/events/export.json{end}").json()["entry"]["event"] == "export.json"


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        ("pay", (409, "wrong_state")),
        ("checkout", (409, "guard_failed")),
        ("ship", (400, "invalid_payload")),
        ("nothing", (404, "unknown_event")),
        ("bank_confirmed", (404, "unknown_event")),
        ("statekit.after.awaiting_payment.30m", (404, "unknown_event")),
    ],
)
def test_each_refusal_has_its_status(api, db, event, expected):
    order = Order.objects.create(pk=1, items=0)
    assert outcome(api.post(f"/orders/1/events/{event}/")) == expected
    assert stored(order).state_machine.version == 1


def test_payload_errors_come_by_field(api, ticket):
    body = api.post("/tickets/t/events/quote/", {"amount": 0, "lines": [{"kind": "x"}]}).json()
    assert body["errors"].keys() == {"amount", "lines.0.kind"}


def test_a_key_replays_and_is_bound_to_its_request(api, ticket):
    def send(payload):
        return api.post("/tickets/t/events/note.add/", payload, headers={"Idempotency-Key": "k"})

    first, second = send([1]).json(), send([1]).json()
    assert (first["replayed"], second["replayed"], second["version"]) == (False, True, 2)
    assert outcome(send([2])) == (422, "key_reused")


def test_if_match_takes_the_etag_once(api, ticket):
    headers = {"If-Match": api.get("/tickets/t/state/")["ETag"]}
    assert api.post("/tickets/t/events/note.add/", headers=headers).status_code == 200
    stale = api.post("/tickets/t/events/note.add/", headers=headers)
    assert outcome(stale) == (412, "version_conflict")


@pytest.mark.parametrize(
    ("header", "status"),
    [
        *((h, 200) for h in ["*", "1", '"1"', 'W/"1-abc"', '"7", "1"']),
        *((h, 412) for h in ["", '"0"', '"2"', "junk", '"-1"', '"²"', "9" * 5000]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_forms_of_if_match(api, order, header, status):
    response = api.post("/orders/1/events/checkout/", headers={"If-Match": header})
    assert response.status_code == status


def test_a_refusal_keeps_the_overdue_timer_under_atomic_requests(api, order, lag, monkeypatch):
    order.send("checkout")
    lag(timedelta(hours=1))
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    assert outcome(api.post("/orders/1/events/pay/")) == (409, "wrong_state")
    assert stored(order).state == "expired"


def test_an_event_goes_to_the_machine_that_has_it(api, ticket):
    assert api.post("/tickets/t/events/pay/").json()["state"] == "paid"
    assert api.post("/tickets/t/events/close/?field=billing").json()["state"] == "void"
    assert api.get("/tickets/t/state/").json()["state"] == "open"
    history = api.get("/tickets/t/history/?field=billing").json()["results"]
    assert [entry["target"] for entry in history] == ["unpaid", "paid", "void"]


def test_a_machine_can_be_left_out(api, ticket, monkeypatch):
    monkeypatch.setattr(Tickets, "state_fields", ["state"])
    assert outcome(api.post("/tickets/t/events/pay/")) == (404, "unknown_event")
    assert outcome(api.get("/tickets/t/state/?field=billing")) == (400, "invalid_request")


def test_a_row_deleted_during_the_request_is_not_found(api, order, monkeypatch):
    def delete(view, request, row):
        Order.objects.all().delete()

    monkeypatch.setattr(Orders, "check_object_permissions", delete)
    assert outcome(api.post("/orders/1/events/checkout/")) == (404, "not_found")


JSON, FORM = "application/json", "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=b"
FILE = b'--b\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\nx\r\n--b--\r\n'
BAD_BODIES = {
    "deep": (b"[" * 100_000 + b"]" * 100_000, JSON, 400),
    "past the depth limit": (b"[" * 200 + b"]" * 200, JSON, 400),
    "large": (b'"' + b"x" * 300_000 + b'"', JSON, 400),
    "huge": (b" " * 3_000_000 + b"1", JSON, 400),
    "nan": (b"NaN", JSON, 400),
    "infinite": (b"[1e999]", JSON, 400),
    "long number": (b"9" * 5000, JSON, 400),
    "nul": (rb'{"a": "\u0000"}', JSON, 400),
    "surrogate": (rb'{"ids": ["\ud800"]}', JSON, 400),
    "surrogate key": (rb'{"ids": ["t"], "\ud800": 1}', JSON, 400),
    "not utf-8": (b'"\xff"', JSON, 400),
    "cut short": (b'{"a":', JSON, 400),
    "odd charset": (b"{}", f"{JSON}; charset=hex", 400),
    "nul in a form": (b"a=%00", FORM, 400),
    "many fields": (b"a=1&" * 2000, FORM, 400),
    "file": (FILE, MULTIPART, 400),
    "no boundary": (b"x", "multipart/form-data", 400),
    "xml": (b"<a/>", "text/xml", 415),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_body_is_refused(api, ticket, case):
    body, content_type, status = BAD_BODIES[case]
    for path in ("t/events/note.add", "t/events/quote", "events/note.add"):
        for accept in (JSON, "text/html"):
            response = api.generic(
                "POST", f"/tickets/{path}/", body, content_type, headers={"Accept": accept}
            )
            assert (response.status_code, "code" in response.data) == (status, True)
    assert stored(ticket).state_machine.version == 1


def test_every_depth_is_applied_or_refused(api, ticket):
    statuses = [
        api.post("/tickets/t/events/note.add/", "[" * depth + "]" * depth).status_code
        for depth in range(1, 70)
    ]
    assert statuses == sorted(statuses)
    assert set(statuses) == {200, 400}


def test_a_body_is_guarded_when_the_csrf_check_reads_it(api, ticket):
    api.handler.enforce_csrf_checks = True
    api.cookies["csrftoken"] = token = "a" * 32
    for body, content_type in ((b"[" * 100_000, JSON), (b"a=1&" * 2000, FORM)):
        response = api.post(
            "/tickets/t/events/note.add/", body, content_type, headers={"X-CSRFToken": token}
        )
        assert response.status_code == 400


def test_a_value_that_its_column_cannot_hold_is_refused(api, ticket):
    response = api.post("/tickets/t/events/retitle/", f'"{"x" * 21}"')
    assert response.status_code == (200 if connection.vendor == "sqlite" else 400)


def test_a_bad_value_is_the_callers_only_if_they_sent_a_payload(api, ticket, monkeypatch):
    def save(*args, **kwargs):
        raise DataError("error-secret")

    monkeypatch.setattr("django_statekit.models.Handle.send", save)
    response = api.post("/tickets/t/events/retitle/", '"taken"')
    assert outcome(response) == (400, "invalid_payload")
    assert "error-secret" not in response.text
    with pytest.raises(DataError):
        api.post("/tickets/t/events/close/")


def test_bulk_is_forbidden_even_if_some_ids_are_unknown(anonymous, order):
    response = anonymous.post("/orders/events/checkout/", {"ids": [1, 2]})
    assert outcome(response) == (403, "not_permitted")


def test_bad_keys_and_reasons(api, ticket):
    url = "/tickets/t/events/note.add/"
    assert api.post(url, headers={"Idempotency-Key": "k" * 256}).status_code == 400
    assert api.post(f"{url}?reason={'r' * 10_001}").status_code == 400
    assert api.post(f"{url}?reason=%00%ff", headers={"Idempotency-Key": "\0é"}).status_code == 200
    assert outcome(api.post("/tickets/%00/events/close/")) == (404, "not_found")
    assert outcome(api.post("/tickets/t/events/%00%ff/")) == (404, "unknown_event")


def test_bulk_reports_each_row(api, db):
    Order.objects.create(pk=1)
    Order.objects.create(pk=2, items=0)
    hidden = Order.objects.create(pk=3, note="hidden")
    ids = [1, "1", 2, 3, 4, "x", "\0", 10**30]
    body = api.post("/orders/events/checkout/", {"ids": ids, "reason": "sale"}).json()
    codes = {key: refusal["code"] for key, refusal in body["refused"].items()}
    assert body["applied"] == 1
    assert codes == {"2": "guard_failed"} | dict.fromkeys(map(str, ids[3:]), "not_found")
    assert stored(hidden).state == "cart"
    assert Order.objects.get(pk=1).state_machine.history().last().reason == "sale"


@pytest.mark.parametrize("ids", [[], None, [None], [[1]], [True], [1] * (parsing.BULK_SIZE + 1)])
def test_bulk_needs_a_bounded_list(api, order, ids):
    assert outcome(api.post("/orders/events/checkout/", {"ids": ids})) == (400, "invalid_payload")


def test_bulk_takes_a_key_but_no_version(api, ticket):
    url, body = "/tickets/events/note.add/", {"ids": ["t"]}
    for _ in range(2):
        assert api.post(url, body, headers={"Idempotency-Key": "k"}).json()["applied"] == 1
    assert api.post(url, body, headers={"If-Match": "2"}).status_code == 400
    assert stored(ticket).state_machine.version == 2


def test_bulk_keeps_an_error_to_itself(api, ticket, caplog):
    response = api.post("/tickets/events/retitle/", {"ids": ["t"], "payload": "explode"})
    assert response.json() == {"applied": 0, "refused": {}, "failed": ["t"]}
    assert "RuntimeError" in caplog.text
    assert "error-secret" not in caplog.text
