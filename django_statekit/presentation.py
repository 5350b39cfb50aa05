"""What outside callers may see of a row and its history. Admin, REST and sockets ask here."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple, NotRequired

from django.db.models import Model
from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from .facade import access
from .machine import Machine
from .models import Entry, Handle


class StateSummary(TypedDict):
    state: str
    label: str
    version: int


class Sender(TypedDict):
    kind: str
    key: str
    label: str


class HistoryEntry(TypedDict):
    version: int
    event: str
    source: str
    target: str
    label: str
    actor: Sender | None
    reason: str
    created_at: str
    attempts: NotRequired[int]
    outcome: NotRequired[str]
    deferred: NotRequired[bool]
    payload: NotRequired[Any]


class EntryPage(NamedTuple):
    entries: list[Entry]
    pruned: int  # how many of the requested entries before these have been deleted
    last: int  # the version after which the next page starts


def may_view(user: Any, model: type[Model], instance: Model | None = None) -> bool:
    """As in Django's admin, whoever may change a row may also view it."""
    return any(
        access.has_permission(user, access.model_permission(model, action), instance)
        for action in ("view", "change")
    )


def may_repeat(handle: Handle, event: str, user: Any) -> bool:
    """Whether the user has sent this event before, so that `send` may replay their key."""
    declared = handle.machine.events[event]
    if not (declared.assigned or callable(declared.permission)):
        return False  # Only a rule that reads the row can be ended by the event itself.
    kind, key, _label = access.identify(user)
    return handle.history().filter(event=event, actor_kind=kind, actor_key=key).exists()


def whole_number(text: str) -> int | None:
    """None unless the text is a non-negative integer that fits a 64-bit column."""
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else None


def read_history(handle: Handle, after: int, limit: int) -> EntryPage:
    """The entries that follow a version, up to the version at which the row was read."""
    if after >= handle.version:
        return EntryPage([], 0, after)
    entries = list(handle.history().filter(version__gt=after, version__lte=handle.version)[:limit])
    if not entries:
        return EntryPage([], handle.version - after, handle.version)
    return EntryPage(entries, entries[0].version - after - 1, entries[-1].version)


def as_json(value: Any) -> Any:
    return to_jsonable_python(value, bytes_mode="base64")


def show_state(handle: Handle) -> StateSummary:
    value = handle.value or handle.machine.configurations.initial.value
    return {"state": value, "label": handle.machine.label(value), "version": handle.version}


def show_entry(machine: Machine, entry: Entry, payloads: bool | Collection[str]) -> HistoryEntry:
    """`payloads` names the events whose payload is shown. True stands for the public ones."""
    actor = entry.actor
    shown: HistoryEntry = {
        "version": entry.version,
        "event": entry.event,
        "source": entry.source,
        "target": entry.target,
        "label": machine.label(entry.target),
        "actor": {"kind": actor.kind, "key": actor.key, "label": actor.label} if actor else None,
        "reason": entry.reason,
        "created_at": as_json(entry.created_at),
    }
    if entry.attempts is not None:
        shown["attempts"] = entry.attempts
    if entry.deferred:
        shown["deferred"] = True
    if entry.outcome:
        shown["outcome"] = entry.outcome
    if is_listed(
        entry.event, access.public_events(machine) if payloads is True else payloads or ()
    ):
        shown["payload"] = as_json(entry.payload)
    return shown


@lru_cache(maxsize=1024)
def payload_schema(machine: Machine, event: str) -> dict[str, Any]:
    """JSON Schema. It is empty if any value will do, or if the type cannot be described."""
    declared = machine.events[event].payload
    try:
        return {} if declared is None else TypeAdapter(declared).json_schema()
    except PydanticUserError:
        return {}


def is_listed(name: str, shared: Collection[str]) -> bool:
    # With a comma forgotten, `("paid_in_full")` must not also share "paid".
    return name == shared if isinstance(shared, str) else name in shared
