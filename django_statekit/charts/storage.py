"""A snapshot as JSON values. Empty parts are left out."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from .actors import Actor, identify
from .codecs import describe, errors_by_field
from .errors import Stranded
from .machine import BaseMachine
from .refusals import subject
from .snapshot import DeferredEvent, InvocationState, Snapshot, TickState, TimerState, Unknown

FORMAT = 2
# Older code refuses a newer format, so a snapshot is written in the oldest one that holds it.
FIRST_FORMAT = 1
_KEYS = frozenset(
    {
        "value",
        "format",
        "context",
        "history",
        "timers",
        "roles",
        "invocations",
        "call_keys",
        "ticks",
        "deferred",
    }
)


def dump(snapshot: Snapshot) -> dict[str, Any]:
    stored: dict[str, Any] = {"value": snapshot.configuration.value, "format": FIRST_FORMAT}
    if snapshot.unknown:
        stored.update(snapshot.unknown.keys)
    if context := dump_context(snapshot):
        stored["context"] = context
    if snapshot.history:
        stored["history"] = dict(snapshot.history)
    if snapshot.timers:
        stored["timers"] = {
            name: [timer_state.due and timer_state.due.isoformat(), timer_state.fired]
            for name, timer_state in snapshot.timers.items()
        }
        if roles := {name: timer.role for name, timer in snapshot.timers.items() if timer.role}:
            stored["roles"] = roles
    if snapshot.invocations:
        stored["invocations"] = {
            name: list(started[:3]) for name, started in snapshot.invocations.items()
        }
        # Kept apart, since 0.1.0 reads exactly three parts.
        if keys := {name: each.key for name, each in snapshot.invocations.items() if each.key}:
            stored["call_keys"] = keys
    if snapshot.ticks:
        stored["format"] = FORMAT
        stored["ticks"] = {
            name: [entered and entered.isoformat(), after.isoformat(), series, number]
            for name, (entered, after, series, number) in snapshot.ticks.items()
        }
    if snapshot.deferred:
        stored["format"] = FORMAT
        stored["deferred"] = [dump_deferred(each) for each in snapshot.deferred]
    return stored


def dump_deferred(deferred: DeferredEvent) -> dict[str, Any]:
    actor, created_at = list(identify(deferred.actor)), deferred.created_at.isoformat()
    stored = deferred._asdict() | {"actor": actor, "created_at": created_at}
    if not deferred.is_raised:
        del stored["is_raised"]
    return stored


def load_deferred(stored: Mapping[str, Any]) -> DeferredEvent:
    actor, created_at = Actor(*stored["actor"]), datetime.fromisoformat(stored["created_at"])
    event, payload, reason = stored["event"], stored["payload"], stored["reason"]
    return DeferredEvent(event, payload, actor, reason, created_at, "is_raised" in stored)


def dump_context(snapshot: Snapshot) -> Any:
    loaded = snapshot.unknown.records if snapshot.unknown else ()
    # By its own chart: a snapshot may be given to a machine whose context has fewer fields.
    return snapshot.configuration.chart.context_codec.dump(snapshot.context, loaded)


def with_stored_context(snapshot: Snapshot) -> Snapshot:
    """The snapshot with its context as it would be read back. Raises `Unstorable`."""
    codec, stored = snapshot.configuration.chart.context_codec, dump_context(snapshot)
    if codec.surely_loads_unchanged(snapshot.context):
        return snapshot
    context, unknown = codec.load(stored), snapshot.unknown
    if unknown:
        unknown = unknown._replace(records=codec.unknown_records(context, stored))
    return snapshot.replace(context=context, unknown=unknown)


def load(
    machine: BaseMachine,
    value: str,
    stored: Mapping[str, Any],
    instance: Any = None,
    own_keys: Collection[str] = (),
) -> Snapshot:
    """`own_keys` are the keys of `stored` that the caller reads and writes itself."""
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
    timers, invocations, ticks = {}, {}, {}
    for name, (due, fired) in stored.get("timers", {}).items():
        role = stored.get("roles", {}).get(name, "") if fired else ""
        timers[name] = TimerState(due and datetime.fromisoformat(due), fired, role)
    for name, (event, payload, given) in stored.get("invocations", {}).items():
        key = stored.get("call_keys", {}).get(name, "")
        invocations[name] = InvocationState(event, payload, given, key)
    for name, (entered, after, *rest) in stored.get("ticks", {}).items():
        entered = entered and datetime.fromisoformat(entered)
        ticks[name] = TickState(entered, datetime.fromisoformat(after), *rest)
    keys = {key: stored[key] for key in stored if key not in _KEYS and key not in own_keys}
    records = machine.context_codec.unknown_records(context, stored.get("context"))
    unknown = Unknown(keys, records) if keys or records else None
    history = stored.get("history", {})
    deferred = tuple(map(load_deferred, stored["deferred"])) if "deferred" in stored else ()
    return Snapshot(configuration, context, history, timers, invocations, unknown, ticks, deferred)


def _stranded(machine: BaseMachine, instance: Any, problem: str) -> Stranded:
    return Stranded(f"{subject(machine.name, instance)} {problem}", "wrong_state")
