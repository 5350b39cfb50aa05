"""Bodies that come with no Content-Length."""

import asyncio
import json
from io import BytesIO

import pytest
from asgiref.sync import async_to_sync
from django.core.handlers.asgi import ASGIHandler
from rest_framework.parsers import JSONParser

from django_statekit.rest.parsing import BODY_SIZE
from tests.rest.urls import Tickets

ONE, MANY = "/tickets/t/events/note.add/", "/tickets/events/note.add/"
JSON, MULTIPART = "application/json", "multipart/form-data; boundary=b"
FORM = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n--b--\r\n'


def payloads(ticket):
    return [entry.payload for entry in ticket.state_machine.history()][1:]


@pytest.fixture
def post(transactional_db, api):
    """Posts through Django's ASGI handler in two pieces, as an HTTP/2 server does."""

    async def post(path, body, content_type=JSON, **extra):
        token = "a" * 32
        headers = {
            "host": "testserver",
            "cookie": f"sessionid={api.cookies['sessionid'].value}; csrftoken={token}",
            "x-csrftoken": token,
            "content-type": content_type,
        } | {name.replace("_", "-"): value for name, value in extra.items()}
        scope = {"type": "http", "http_version": "2", "method": "POST", "path": path}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
        incoming, outgoing = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body[:3], "more_body": True})
        incoming.put_nowait({"type": "http.request", "body": body[3:]})
        await ASGIHandler()(scope, incoming.get, outgoing.put)
        return outgoing.get_nowait()["status"], json.loads(outgoing.get_nowait()["body"])

    return async_to_sync(post)


def test_asgi_delivers_the_payload(post, ticket):
    for headers in ({}, {"transfer_encoding": "chunked"}, {"content_length": "3, 3"}):
        assert post(ONE, b"[1]", **headers)[0] == 200
    assert post(ONE, b"a=1", "application/x-www-form-urlencoded")[0] == 200
    assert post(ONE, FORM, MULTIPART)[0] == 200
    assert post(MANY, b'{"ids": ["t"], "payload": 2}')[1]["applied"] == 1
    assert post(ONE, b"")[0] == 200
    assert payloads(ticket) == [[1], [1], [1], {"a": "1"}, {"a": "1"}, 2, None]


def test_asgi_keeps_the_size_limit(post, ticket):
    for path, size in ((ONE, BODY_SIZE), (MANY, BODY_SIZE), (ONE, 2 * BODY_SIZE)):
        status, body = post(path, b" " * size + b"1")
        assert (status, body["detail"]) == (400, "The body is larger than the limit of 2048 KiB.")
    assert payloads(ticket) == []


def wsgi_post(api, path, body, **environ):
    return api.post(path, CONTENT_TYPE=JSON, **{"wsgi.input": BytesIO(body), **environ})


def test_wsgi_delivers_the_payload_if_the_server_marks_its_end(api, ticket):
    environ = {"wsgi.input_terminated": True, "HTTP_TRANSFER_ENCODING": "chunked"}
    wsgi_post(api, ONE, b"[1]", **environ)
    wsgi_post(api, MANY, b'{"ids": ["t"], "payload": 2}', **environ)
    assert payloads(ticket) == [[1], 2]


@pytest.mark.parametrize(
    "environ",
    [{"HTTP_TRANSFER_ENCODING": "chunked"}, {"SERVER_PROTOCOL": "HTTP/2"}, {"CONTENT_LENGTH": "x"}],
)
def test_otherwise_wsgi_asks_for_the_length(api, ticket, environ):
    for path in (ONE, MANY):
        response = wsgi_post(api, path, b"[1]", **environ)
        assert (response.status_code, response.json()["code"]) == (411, "length_required")
    assert payloads(ticket) == []


def test_a_form_that_cannot_be_parsed_is_not_an_empty_one(api, ticket):
    assert api.generic("POST", ONE, b'{"tracking": "1Z"}', MULTIPART).status_code == 400
    assert api.generic("POST", ONE, b"--b--\r\n", MULTIPART).status_code == 200
    assert payloads(ticket) == [None]


def read_form(get_response):
    return lambda request: (request.POST, get_response(request))[1]


def test_nor_is_one_that_middleware_has_consumed(api, ticket, settings, monkeypatch):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.read_form"]
    monkeypatch.setattr(Tickets, "parser_classes", [JSONParser])
    assert api.generic("POST", ONE, FORM, MULTIPART).status_code == 400
    assert payloads(ticket) == []
