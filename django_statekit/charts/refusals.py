"""The wording of the refusals that a chart gives."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from . import limits
from .codecs import describe, errors_by_field
from .definition import Event
from .errors import EventRefused, Unstorable, suggestion
from .snapshot import Snapshot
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
        return EventRefused(f"{opening}: {reason or 'a guard refused it.'}", "guard_failed", reason)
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
