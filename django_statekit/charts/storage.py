"""A snapshot as JSON values. Empty parts are left out."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from .errors import Stranded
from .refusals import subject
from .shapes import describe, errors_by_field
from .snapshot import Alarm, Request, Snapshot

if TYPE_CHECKING:
    from .machine import Machine

FORMAT = 1


def dump(machine: Machine, snapshot: Snapshot) -> dict[str, Any]:
    context = machine.context_shape.store_checked(snapshot.context)
    stored = {"format": FORMAT}
    parts: dict[str, Any] = {
        "context": context,
        "history": dict(snapshot.history),
        "timers": {
            name: [alarm.due and alarm.due.isoformat(), alarm.fired]
            for name, alarm in snapshot.timers.items()
        },
        "invocations": {name: list(request) for name, request in snapshot.invocations.items()},
    }
    return stored | {name: part for name, part in parts.items() if part}


def load(machine: Machine, value: str, stored: Mapping[str, Any], instance: Any = None) -> Snapshot:
    def stranded(problem: str) -> Stranded:
        return Stranded(f"{subject(machine.name, instance)} {problem}", "wrong_state")

    if stored.get("format", FORMAT) > FORMAT:
        raise stranded("was stored by a newer django-statekit. Upgrade this process.")
    configuration = machine.configurations.parse(value)
    if configuration is None:
        raise stranded(
            f'is in state "{value}", which no longer exists. Move such rows with a RenameState '
            "migration, or move this one with force()."
        )
    try:
        context = machine.context_shape.load(stored.get("context"))
    except ValidationError as error:
        raise stranded(
            f"has a context that no longer fits its type ({describe(errors_by_field(error))}). "
            "Make the type accept it, or migrate the data."
        ) from None
    timers = {
        name: Alarm(due and datetime.fromisoformat(due), fired)
        for name, (due, fired) in stored.get("timers", {}).items()
    }
    invocations = {name: Request(*parts) for name, parts in stored.get("invocations", {}).items()}
    return Snapshot(configuration, context, stored.get("history", {}), timers, invocations)
