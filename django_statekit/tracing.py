"""OpenTelemetry spans, and the trace context that a job carries. Spans hold names, never data."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from time import time_ns
from typing import Any

from .error_reports import without_data

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    _IS_INSTALLED = False
else:
    _IS_INSTALLED = True

JOB_KEY = "trace"  # in a job's data
FAR = 60  # seconds from a trace's first job, after which a timer starts a trace of its own

_first_job_at: ContextVar[float | None] = ContextVar("statekit_first_job_at", default=None)
_uncommitted: ContextVar[list[Span] | None] = ContextVar("statekit_uncommitted", default=None)


def is_on() -> bool:
    """Whether the project has set up a tracer provider."""
    if not _IS_INSTALLED:
        return False
    provider = type(trace.get_tracer_provider())
    return provider is not trace.ProxyTracerProvider and provider is not trace.NoOpTracerProvider


@lru_cache(maxsize=1)
def _tracer(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("django_statekit")


def job_context(now: datetime, state: str) -> dict[str, Any]:
    """What a job stores. Not baggage, which may be private and would outlive its request."""
    stored: dict[str, Any] = {"since": _first_job_at.get() or now.timestamp(), "state": state}
    TraceContextTextMapPropagator().inject(stored)
    return stored


def is_far(stored: Mapping[str, Any] | None, due: datetime) -> bool:
    """Counted from the first job, so that a timer which repeats does not make an endless trace."""
    return stored is not None and due.timestamp() - stored["since"] > FAR


class Span:
    def __init__(self, inner: trace.Span) -> None:
        self.inner = inner
        self.outcome: str | None = None
        self.has_written = False
        self.ended_at: int | None = None

    def set(self, **attributes: Any) -> None:
        self.inner.set_attributes(_prefixed(attributes))

    def fail(self, outcome: str, error: BaseException) -> None:
        self.outcome, kind = outcome, type(error).__qualname__
        if self.inner.is_recording():
            lines = "".join(traceback.format_exception(without_data(error)))
            details = {"exception.type": kind, "exception.stacktrace": lines}
            self.inner.add_event("exception", details)
            self.inner.set_attribute("error.type", kind)
            self.inner.set_status(trace.StatusCode.ERROR)

    def end(self) -> None:
        self.set(outcome=self.outcome)
        self.inner.end(self.ended_at)


def _prefixed(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {f"statekit.{name}": value for name, value in attributes.items() if value is not None}


@contextmanager
def span(
    name: str,
    attributes: Mapping[str, Any],
    stored: Mapping[str, Any] | None = None,
    *,
    linked: bool = False,
) -> Iterator[Span]:
    """A child of the span that `stored` its context, or else of the current one."""
    parent, links, since = None, [], _first_job_at.get()
    if stored and "traceparent" in stored:
        parent, since = TraceContextTextMapPropagator().extract(stored), stored["since"]
        if linked:
            links = [trace.Link(trace.get_current_span(parent).get_span_context())]
            parent, since = Context(), None
    tracer = _tracer(trace.get_tracer_provider())
    started = Span(tracer.start_span(name, parent, attributes=_prefixed(attributes), links=links))
    token = _first_job_at.set(since)
    try:
        # OpenTelemetry's own record of an error has its text.
        with trace.use_span(started.inner, record_exception=False, set_status_on_exception=False):
            yield started
    except BaseException as error:
        if started.outcome is None:
            started.fail("failed", error)
        raise
    finally:
        _first_job_at.reset(token)
        started.ended_at = time_ns()
        if started.has_written and (held := _uncommitted.get()) is not None:
            held.append(started)
        else:
            started.end()


def holding_spans(
    block: AbstractContextManager[Any], on_commit: Callable[[Callable[[], None]], object]
) -> AbstractContextManager[Any]:
    """A transaction whose steps' spans wait for its end, to say if they were rolled back."""
    return _holding_spans(block, on_commit) if is_on() else block


@contextmanager
def _holding_spans(
    block: AbstractContextManager[Any], on_commit: Callable[[Callable[[], None]], object]
) -> Iterator[None]:
    held: list[Span] = []
    is_committed = False

    def note_commit() -> None:
        nonlocal is_committed
        is_committed = True

    token = _uncommitted.set(held)
    try:
        with block:
            on_commit(note_commit)
            yield
    except BaseException:
        for each in () if is_committed else held:
            each.outcome = "rolled_back"
        raise
    finally:
        _uncommitted.reset(token)
        if not is_committed and (outer := _uncommitted.get()) is not None:
            outer += held
        else:
            for each in held:
                each.end()
