"""The wording of the refusals that a chart gives."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from . import limits
from .codecs import describe, errors_by_field
from .compiler import listed
from .definition import Event
from .errors import EventRefused, Unstorable, suggestion
from .snapshot import DeferredEvent, Snapshot
from .step import Refuse
from .values import scrub


def subject(machine: str, instance: Any) -> str:
    """Names a row by class and key alone: its `__str__` may query or reveal private data."""
    if hasattr(instance, "pk"):
        return f"{type(instance).__name__} {instance.pk}"
    return f'Machine "{machine}"'


def unknown_event(machine: str, event: Any, known: Iterable[str]) -> EventRefused:
    name = scrub(str(event)[: limits.NAME_LENGTH])
    message = f'Machine "{machine}" has no event "{name}".{suggestion(name, known)}'
    return EventRefused(message, "unknown_event")


def invalid_payload(event: str, error: ValidationError | Unstorable) -> EventRefused:
    errors = errors_by_field(error) if isinstance(error, ValidationError) else {"": [str(error)]}
    message = f'The payload of "{event}" is not valid: {describe(errors)}'
    return EventRefused(message, "invalid_payload", errors=errors)


def no_room(
    machine: str, waiting: Sequence[DeferredEvent], event: str, stored: Any, instance: Any
) -> EventRefused | None:
    """Why one more event cannot be deferred, if it cannot."""
    if len(waiting) >= limits.DEFERRED_EVENTS:
        problem = f"{limits.DEFERRED_EVENTS} events already wait, which is the limit"
    elif len(json.dumps([stored, *(each.payload for each in waiting)])) > limits.DEFERRED_SIZE:
        problem = f"the waiting payloads would pass the limit of {limits.DEFERRED_SIZE >> 20} MiB"
    else:
        return None
    return EventRefused(
        f'{subject(machine, instance)} cannot defer "{event}": {problem}. Send it again once the '
        "state has changed.",
        "too_many_deferred",
    )


def not_taken(
    events: Mapping[str, Event],
    snapshot: Snapshot,
    event: str,
    instance: Any,
    refusal: Refuse | None,
) -> EventRefused:
    machine = snapshot.configuration.chart.name
    opening = f'{subject(machine, instance)} cannot "{event}" in state "{snapshot.value}"'
    if snapshot.configuration.choices_for(event):
        reason = "" if refusal is None else str(refusal.reason)
        message = f"{opening}: {reason or 'a guard refused it.'}"
        given = {} if refusal is None else refusal.errors or {}
        errors = {name: [str(text) for text in listed(texts)] for name, texts in given.items()}
        return EventRefused(message, "guard_failed", reason, errors)
    if snapshot.done:
        return EventRefused(f"{opening}. It has finished and accepts no events.", "wrong_state")
    # This message reaches outside callers, who must not learn of private events.
    accepted = dict.fromkeys(
        name
        for node in reversed(snapshot.configuration.nodes)
        for name, transitions in node.on.items()
        if transitions and name in events and events[name].public
    )
    advice = f" From here it accepts: {', '.join(accepted)}." if accepted else ""
    return EventRefused(f"{opening}.{advice}", "wrong_state")
