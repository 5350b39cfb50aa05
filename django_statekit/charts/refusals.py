"""The wording of the refusals that a chart gives."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from . import limits
from .codecs import describe, errors_by_field
from .errors import EventRefused, Unstorable, suggestion
from .snapshot import Snapshot
from .step import Refuse
from .values import scrub

if TYPE_CHECKING:
    from .machine import BaseMachine


def subject(machine: str, instance: Any) -> str:
    """Names a row by class and key alone: its `__str__` may query, or tell too much."""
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
    machine: BaseMachine, snapshot: Snapshot, event: str, instance: Any, refusal: Refuse | None
) -> EventRefused:
    opening = f'{subject(machine.name, instance)} cannot "{event}" in state "{snapshot.value}"'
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
        if transitions and name in machine.events and machine.events[name].public
    )
    advice = f" From here it accepts: {', '.join(accepted)}." if accepted else ""
    return EventRefused(f"{opening}.{advice}", "wrong_state")
