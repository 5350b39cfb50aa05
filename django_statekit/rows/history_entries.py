"""The history entry of a step."""

from dataclasses import dataclass
from typing import Any

from django_statekit.charts.codecs import ANY_PAYLOAD
from django_statekit.charts.snapshot import Result
from django_statekit.charts.values import conceal, decode
from django_statekit.columns import new_id
from django_statekit.db.clock import history_time
from django_statekit.tables import Actor, Entry

from .bound_machine import BoundMachine
from .locked_row import LockedRow
from .state_data import StateData


@dataclass(slots=True)
class Cause:
    """What history says about a step."""

    event: str
    actor: Actor
    stored_payload: Any = None
    reason: str = ""
    key_hash: str | None = None
    request_hash: str = ""
    attempts: int | None = None


def new_entry(
    row: LockedRow,
    bound: BoundMachine,
    before: StateData,
    after: StateData,
    result: Result,
    cause: Cause,
) -> Entry:
    stayed = outputs = None
    if result.entered and before.entered:
        stayed = max(row.now.timestamp() - max(before.entered.values()), 0.0)
    if result.outputs:
        outputs = [[name, decode(conceal(ANY_PAYLOAD.store(p)))] for name, p in result.outputs]
    values = {
        "id": new_id(),
        "machine": bound.label,
        "object_id": after.object_id,
        "run": after.run,
        "version": after.version,
        "event": cause.event,
        "source": before.value,
        "target": after.value,
        "payload": cause.stored_payload and decode(conceal(cause.stored_payload)),
        "outputs": outputs,
        "reason": cause.reason,
        "key_hash": cause.key_hash,
        "request_hash": cause.request_hash,
        "stayed": stayed,
        "attempts": cause.attempts,
        "deferred": result.deferred,
        "created_at": history_time(row.now),
    }
    values["actor_kind"], values["actor_key"], values["actor_label"] = cause.actor
    return Entry.build(row.db, values)
