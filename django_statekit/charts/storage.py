"""A snapshot as JSON values. Empty parts are left out."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from .codecs import describe, errors_by_field
from .errors import Stranded
from .refusals import subject
from .snapshot import InvocationState, Snapshot, TimerState

if TYPE_CHECKING:
    from .machine import BaseMachine

FORMAT = 1


def dump(machine: BaseMachine, snapshot: Snapshot) -> dict[str, Any]:
    stored: dict[str, Any] = {"value": snapshot.configuration.value, "format": FORMAT}
    if context := machine.context_codec.store_checked(snapshot.context):
        stored["context"] = context
    if snapshot.history:
        stored["history"] = dict(snapshot.history)
    if snapshot.timers:
        stored["timers"] = {
            name: [timer_state.due and timer_state.due.isoformat(), timer_state.fired]
            for name, timer_state in snapshot.timers.items()
        }
    if snapshot.invocations:
        stored["invocations"] = {name: list(asked) for name, asked in snapshot.invocations.items()}
    return stored


def load(
    machine: BaseMachine, value: str, stored: Mapping[str, Any], instance: Any = None
) -> Snapshot:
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
        context = machine.context_codec.load(stored.get("context"))
    except ValidationError as error:
        raise _stranded(
            machine,
            instance,
            f"has a context that no longer fits its type ({describe(errors_by_field(error))}). "
            "Make the type accept it, or migrate the data.",
        ) from None
    timers, invocations = {}, {}
    for name, (due, fired) in stored.get("timers", {}).items():
        timers[name] = TimerState(due and datetime.fromisoformat(due), fired)
    for name, parts in stored.get("invocations", {}).items():
        invocations[name] = InvocationState(*parts)
    return Snapshot(configuration, context, stored.get("history", {}), timers, invocations)


def _stranded(machine: BaseMachine, instance: Any, problem: str) -> Stranded:
    return Stranded(f"{subject(machine.name, instance)} {problem}", "wrong_state")
