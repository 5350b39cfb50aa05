import asyncio
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

pytest.importorskip("httpx")

import httpx

from django_statekit.retry import Retry
from django_statekit.retry.http import AsyncRetryTransport, RetryTransport


class Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    closed = False

    def __iter__(self):
        yield b"body"

    async def __aiter__(self):
        yield b"body"

    def close(self):
        self.closed = True

    async def aclose(self):
        self.closed = True


class Server:
    """Plays back statuses, (status, Retry-After) pairs and errors, then answers 200."""

    def __init__(self, *script):
        self.script = list(script)
        self.received = []
        self.bodies = []

    def __call__(self, request):
        assert all(body.closed for body in self.bodies)
        self.received.append(request.content)
        step = self.script.pop(0) if self.script else 200
        if isinstance(step, Exception):
            raise step
        status, after = step if isinstance(step, tuple) else (step, None)
        self.bodies.append(Body())
        headers = {"Retry-After": after.encode()} if after else {}
        return httpx.Response(status, headers=headers, stream=self.bodies[-1])


def send_sync(server, method="GET", headers=None, streamed=False, **options):
    with httpx.Client(transport=RetryTransport(httpx.MockTransport(server), **options)) as client:
        content = iter([b"sent"]) if streamed else b"sent"
        return client.request(method, "http://shop.test/", headers=headers, content=content)


def send_async(server, method="GET", headers=None, streamed=False, **options):
    async def chunks():
        yield b"sent"

    async def main():
        transport = AsyncRetryTransport(httpx.MockTransport(server), **options)
        async with httpx.AsyncClient(transport=transport) as client:
            content = chunks() if streamed else b"sent"
            return await client.request(
                method, "http://shop.test/", headers=headers, content=content
            )

    return asyncio.run(main())


@pytest.fixture(params=[send_sync, send_async])
def send(request, waits):
    return request.param


@pytest.mark.parametrize("failure", [408, 429, 500, 502, 503, 504, httpx.ReadError("reset")])
def test_passing_failures_are_retried_with_the_same_body(send, waits, failure):
    server = Server(failure, failure)
    assert send(server, "PUT").status_code == 200
    assert server.received == [b"sent"] * 3
    assert waits == [1, 2]


def test_statuses_may_be_a_function(send):
    assert send(Server(529, 503), statuses=lambda status: status > 520).status_code == 503


def test_statuses_are_configurable(send):
    assert send(Server(409)).status_code == 409
    assert send(Server(409, 503), statuses={409}).status_code == 503


def test_the_last_response_is_returned_readable(send):
    response = send(Server(500, 502, 503))
    assert (response.status_code, response.content) == (503, b"body")


def test_the_last_error_is_raised_as_httpx_raised_it(send):
    last = httpx.ConnectError("refused")
    with pytest.raises(httpx.ConnectError) as caught:
        send(Server(503, 503, last))
    assert caught.value is last


@pytest.mark.parametrize(
    "options", [{"method": "POST"}, {"method": "PATCH"}, {"method": "PUT", "streamed": True}]
)
def test_unsafe_requests_are_repeated_only_if_never_sent(send, options):
    assert send(Server(503), **options).status_code == 503
    assert send(Server((429, "1")), **options).status_code == 429
    with pytest.raises(httpx.ReadTimeout):
        send(Server(httpx.ReadTimeout("slow")), **options)
    assert send(Server(httpx.ConnectError("refused")), **options).status_code == 200


@pytest.mark.parametrize("options", [{"headers": {"Idempotency-Key": "k"}}, {"methods": ["post"]}])
def test_a_post_can_be_made_repeatable(send, options):
    assert send(Server(503), "POST", **options).status_code == 200


@pytest.mark.parametrize(
    ("header", "wait"),
    [
        ("7", 7),
        ("0.5", 0.5),
        ("Wed, 21 Oct 2015 07:28:00 GMT", 0),
        ("Sun Nov  6 08:49:37 1994", 0),
        ("soon", 1),
        ("-3", 1),
        ("nan", 1),
        ("²", 1),
    ],
)
def test_retry_after(send, waits, header, wait):
    assert send(Server((429, header))).status_code == 200
    assert waits == [wait]


def test_retry_after_a_future_date(send, waits):
    header = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    send(Server((503, header)), max_retry_after=7200)
    assert waits == [pytest.approx(3600, abs=60)]


@pytest.mark.parametrize(
    ("header", "options"), [("61", {}), ("9" * 400, {}), ("9", {"retry": Retry(deadline=5)})]
)
def test_a_wait_that_is_too_long_returns_the_response(send, waits, header, options):
    assert send(Server((429, header)), **options).status_code == 429
    assert waits == []
