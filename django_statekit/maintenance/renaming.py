"""Moving jobs and history to a machine's new label."""

from datetime import datetime
from typing import Any

from django.db.models import Q

from django_statekit.changes.base import Data
from django_statekit.db.querysets import all_rows, pages
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.tables import Entry, FittedChart, Job, RenamedState

from .rewriting import StoredMachine, change_job, has_table, unfinished_jobs


def rename_machine(stored: StoredMachine, old: str, new: str) -> None:
    """Messages are stored with their senders, so this runs even where the rows are not."""

    def move(writes: PendingWrites, job: Job, now: datetime) -> None:
        if changes := _relabelled(job, old, new):
            change_job(writes, job, now, **changes)

    db = stored.db
    related = Q(machine=old) | Q(model=_model_of(old)) | Q(kind=Job.Kind.MESSAGE)
    stored.rewrite_jobs(all_rows(Job, db).filter(related), move)
    entries = [all_rows(Entry, db).filter(machine=old)] if stored.has_jobs else []
    for page in stored.read("moving history", entries, "machine"):
        ids = [entry_id for entry_id, machine in page if machine == old]
        all_rows(Entry, db).filter(id__in=ids).update(machine=new)
    if has_table(db, RenamedState):
        all_rows(RenamedState, db).filter(machine=old).update(machine=new)
    if has_table(db, FittedChart) and (fitted := all_rows(FittedChart, db).filter(pk=old)).exists():
        all_rows(FittedChart, db).filter(pk=new).exclude(pk=old).delete()
        fitted.update(machine=new)


def rename_subclass(stored: StoredMachine, old: str, new: str) -> None:
    """A row remembers the proxy or child model that it was created as."""

    def move(value: str, data: Data) -> tuple[str, Data]:
        is_old = data.get("model") == _model_of(old)
        return value, data | {"model": _model_of(new)} if is_old else data

    rows = stored.rows.filter(**{f"{stored.data.name}__model": _model_of(old)})
    for page in stored.read("converting rows", [rows] if stored.has_rows else []):
        stored.rewrite_rows([key for (key,) in page], move)


def remove_machine(db: str, label: str) -> None:
    if has_table(db, Job):
        for page in pages(unfinished_jobs(db).filter(machine=label), ["id"], "machine"):
            all_rows(Job, db).filter(id__in=[key for key, name in page if name == label]).delete()
    if has_table(db, FittedChart):
        all_rows(FittedChart, db).filter(pk=label).delete()


def _model_of(label: str) -> str:
    return label.rpartition(".")[0]


def _relabelled(job: Job, old: str, new: str) -> dict[str, Any]:
    def renamed(stored: dict[str, Any]) -> dict[str, Any]:
        names = {"machine": (old, new), "model": (_model_of(old), _model_of(new))}
        return {key: to for key, (was, to) in names.items() if stored[key] == was != to}

    changes = renamed(vars(job))
    if job.kind == Job.Kind.MESSAGE and (address := renamed(job.data)):
        data = job.data | address
        changes.update(data=data, name=f"{data['machine']} {data['row']}")
    return changes
