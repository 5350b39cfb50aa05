"""A span for each attempt at a call, in the trace of the step that made its job."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from django_statekit import tracing
from django_statekit.middleware import Call, Failed, Outcome, Retrying

Ended = Callable[[Outcome], Outcome]  # notes the outcome on the span, and returns it

_UNTRACED: nullcontext[Ended] = nullcontext(lambda outcome: outcome)


def attempt_span(kind: str, call: Call) -> AbstractContextManager[Ended]:
    return _attempt_span(kind, call) if tracing.is_on() else _UNTRACED


@contextmanager
def _attempt_span(kind: str, call: Call) -> Iterator[Ended]:
    key = getattr(call.instance, "pk", None)
    attributes = {
        "machine": call.machine,
        "row": None if key is None else str(key),
        "event": call.event,
        "state": call._trace and call._trace["state"],
        "job.kind": str(kind),
        "job.id": call.key,
        "attempt": call.attempt,
    }
    with tracing.span(f"{call.machine} {kind} {call.name}", attributes, call._trace) as span:
        yield partial(_ended, span)


def _ended(span: tracing.Span, outcome: Outcome) -> Outcome:
    span.outcome = type(outcome).__name__.lower()
    if isinstance(outcome, Retrying | Failed):
        span.fail(span.outcome, outcome.error)
    return outcome
