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
    stored: dict[str, Any] = {"value": snapshot.configuration.value, "format": FORMAT}
    if context := machine.context_shape.store_checked(snapshot.context):
        stored["context"] = context
    if snapshot.history:
        stored["history"] = dict(snapshot.history)
    if snapshot.timers:
        stored["timers"] = {
            name: [alarm.due and alarm.due.isoformat(), alarm.fired]
            for name, alarm in snapshot.timers.items()
        }
    if snapshot.invocations:
        stored["invocations"] = {name: list(asked) for name, asked in snapshot.invocations.items()}
    return stored


def load(machine: Machine, value: str, stored: Mapping[str, Any], instance: Any = None) -> Snapshot:
    if stored.get("format", FORMAT) > FORMAT:
        raise _stranded(
            machine, instance, "was stored by a newer django-statekit. Upgrade this process."
        )
    configuration = machine.configurations.parse(value)
    if configuration is None:
        raise _stranded(
            machine,
            instance,
            f'is in state "{value}", which no longer exists. Move such rows with a RenameState '
            "migration, or move this one with force().",
        )
    try:
        context = machine.context_shape.load(stored.get("context"))
    except ValidationError as error:
        raise _stranded(
            machine,
            instance,
            f"has a context that no longer fits its type ({describe(errors_by_field(error))}). "
            "Make the type accept it, or migrate the data.",
        ) from None
    timers, invocations = {}, {}
    for name, (due, fired) in stored.get("timers", {}).items():
        timers[name] = Alarm(due and datetime.fromisoformat(due), fired)
    for name, parts in stored.get("invocations", {}).items():
        invocations[name] = Request(*parts)
    return Snapshot(configuration, context, stored.get("history", {}), timers, invocations)


def _stranded(machine: Machine, instance: Any, problem: str) -> Stranded:
    return Stranded(f"{subject(machine.name, instance)} {problem}", "wrong_state")
