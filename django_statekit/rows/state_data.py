"""The `<name>_data` column: a snapshot, and what only a row needs beside it."""

import os
from dataclasses import dataclass
from typing import Any

from django.db.models import Model

from django_statekit.changes.log import APPLIED
from django_statekit.changes.paths import entered_key
from django_statekit.charts import storage
from django_statekit.charts.errors import Stranded
from django_statekit.charts.refusals import subject
from django_statekit.charts.snapshot import Snapshot

from .bound_machine import BoundMachine

# A number that is new with each write. Unlike the version, it is not used again after a rollback.
STAMP = "stamp"
# What `to_data` writes beside the snapshot. Any other key is kept as it is stored.
_ROW_KEYS = frozenset({"run", "row", "version", "entered", "model", "jobs", STAMP, APPLIED})


@dataclass(slots=True)
class StateData:
    run: str
    object_id: str
    model: str  # the label of the class that the row was created as, if that is a subclass
    version: int  # 0 until the row has started
    inserted: bool  # Django inserted the row, rather than finding it there
    value: str  # as the last step left it, whatever the state column says now
    entered: dict[str, float]  # when each active state was entered, by `entered_key`
    jobs: dict[str, str]  # the job of each pending timer and invocation, by name
    snapshot: Snapshot


def new_stamp() -> int:
    return int.from_bytes(os.urandom(6))


def fresh_data(model: str = "") -> dict[str, Any]:
    """What an INSERT writes. Whichever locked step comes first starts the row."""
    run = os.urandom(8).hex()
    return {"format": storage.FIRST_FORMAT, "run": run, "version": 0, "model": model}


def subclass_label(bound: BoundMachine, instance: Model) -> str:
    return "" if type(instance) is bound.model else instance._meta.label_lower


def own_data(bound: BoundMachine, instance: Model) -> dict[str, Any]:
    """The row's data. A copy of another row's, made by SQL or a fixture, keeps only its context."""
    data: dict[str, Any] = getattr(instance, bound.data_field.attname) or {}
    if "row" in data and data["row"] != bound.object_id(instance):
        return {key: data[key] for key in data.keys() & {"format", "context", APPLIED}}
    return data


def run_of(bound: BoundMachine, instance: Model) -> str:
    """Tells a row's history and jobs from those of an earlier row with the same key."""
    return str(own_data(bound, instance).get("run", ""))


def entry_time(bound: BoundMachine, instance: Model, path: str) -> float | None:
    """When the row entered an active state, in seconds since the epoch."""
    entered: dict[str, float] = own_data(bound, instance).get("entered", {})
    return entered.get(entered_key(path))


def read(bound: BoundMachine, instance: Model, value: str | None = None) -> StateData:
    """Raises `Stranded` if the chart cannot take the row."""
    data = own_data(bound, instance)
    stored = getattr(instance, bound.field.attname) or ""
    if data.get(APPLIED, "") != bound.changes.mark:
        stored, data = _converted(bound, instance, stored, data)
    value = stored if value is None else value
    identity = data if "run" in data else fresh_data(subclass_label(bound, instance))
    return StateData(
        identity["run"],
        data.get("row") or bound.object_id(instance),
        identity.get("model", ""),
        identity["version"],
        "run" in data,
        data.get("value", ""),
        data.get("entered", {}),
        data.get("jobs", {}),
        storage.load(bound.machine, value, data, instance, _ROW_KEYS),
    )


def _converted(
    bound: BoundMachine, instance: Model, value: str, data: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """For a row that was last written by code from before or after a migration."""
    if bound.changes.would_misread(data):
        problem = "was converted by a migration that this process lacks. Finish the deploy."
    else:
        try:
            return bound.changes.row(value, data)
        except Exception as error:
            problem = f"needs a migration, which raised {type(error).__name__}. Run migrate."
    raise Stranded(f"{subject(bound.machine.name, instance)} {problem}", "wrong_state")


def to_data(bound: BoundMachine, state: StateData) -> dict[str, Any]:
    data = storage.dump(state.snapshot)
    data["run"], data["row"] = state.run, state.object_id
    data["version"], data["entered"] = state.version, state.entered
    data[STAMP] = new_stamp()
    if bound.changes.mark:
        data[APPLIED] = bound.changes.mark
    if state.model:
        data["model"] = state.model
    if state.jobs:
        data["jobs"] = state.jobs
    return data
