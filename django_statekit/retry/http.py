"""httpx transports that retry. They need the `http` extra."""

from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

import httpx

from .backoff import as_timedelta
from .errors import GaveUp, Permanent, RetryAfter
from .policy import Retry

Statuses = Collection[int] | Callable[[int], object]
"""The status codes to retry, or a function that says whether to retry one."""

STATUSES = frozenset({408, 429, 500, 502, 503, 504})
IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})

_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_MAYBE_SENT = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError)


class _BadStatus(Exception):
    pass


class _Rules:
    """What the sync and async transports share: everything but the I/O."""

    def __init__(
        self,
        retry: Retry | None,
        statuses: Statuses,
        methods: Collection[str],
        max_retry_after: timedelta | float,
    ) -> None:
        retry = retry or Retry(name="http")
        self._repeating = replace(retry, on=(*_MAYBE_SENT, _BadStatus))
        self._connecting = replace(retry, on=_NEVER_SENT)
        self._is_retried = statuses if callable(statuses) else frozenset(statuses).__contains__
        self._methods = frozenset(method.upper() for method in methods)
        self._max_retry_after = as_timedelta(max_retry_after)

    def policy(self, request: httpx.Request) -> Retry:
        idempotent = request.method in self._methods or request.headers.get("Idempotency-Key")
        # A streamed body is used up by the first attempt; a repeat would send it empty.
        replayable = isinstance(request.stream, httpx.ByteStream)
        return self._repeating if idempotent and replayable else self._connecting

    def check(self, response: httpx.Response, policy: Retry) -> None:
        if not self._is_retried(response.status_code):
            return
        asked = _retry_after(response)
        if policy is self._connecting or (asked or 0) > self._max_retry_after.total_seconds():
            raise Permanent
        raise _BadStatus if asked is None else RetryAfter(asked)


def _retry_after(response: httpx.Response) -> float | None:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    header = response.headers.get("Retry-After", "").strip()
    if header.replace(".", "", 1).isdecimal():
        return float(header)
    try:
        when = parsedate_to_datetime(header)
    except (ValueError, OverflowError):
        return None
    return max((when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds(), 0)


def _response_or_raise(response: httpx.Response | None, stop: Exception) -> httpx.Response:
    """End as a plain transport would, so that callers' httpx error handling still works."""
    if response is None:
        raise stop.__cause__ or stop
    return response


class RetryTransport(httpx.BaseTransport):
    """Repeats requests that are safe to repeat, after a connection error or one of `statuses`."""

    def __init__(
        self,
        transport: httpx.BaseTransport | None = None,
        *,
        retry: Retry | None = None,
        statuses: Statuses = STATUSES,
        methods: Collection[str] = IDEMPOTENT_METHODS,
        max_retry_after: timedelta | float = 60,
    ) -> None:
        self._rules = _Rules(retry, statuses, methods, max_retry_after)
        self._transport = transport or httpx.HTTPTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        policy = self._rules.policy(request)
        for attempt in policy:
            response = None
            try:
                with attempt:
                    response = self._transport.handle_request(request)
                    self._rules.check(response, policy)
                    return response
            except (GaveUp, Permanent) as error:
                stop = error
                break
            if response is not None:
                response.close()
        return _response_or_raise(response, stop)

    def close(self) -> None:
        self._transport.close()


class AsyncRetryTransport(httpx.AsyncBaseTransport):
    """`RetryTransport` for `httpx.AsyncClient`."""

    def __init__(
        self,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        retry: Retry | None = None,
        statuses: Statuses = STATUSES,
        methods: Collection[str] = IDEMPOTENT_METHODS,
        max_retry_after: timedelta | float = 60,
    ) -> None:
        self._rules = _Rules(retry, statuses, methods, max_retry_after)
        self._transport = transport or httpx.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        policy = self._rules.policy(request)
        async for attempt in policy:
            response = None
            try:
                with attempt:
                    response = await self._transport.handle_async_request(request)
                    self._rules.check(response, policy)
                    return response
            except (GaveUp, Permanent) as error:
                stop = error
                break
            if response is not None:
                await response.aclose()
        return _response_or_raise(response, stop)

    async def aclose(self) -> None:
        await self._transport.aclose()
