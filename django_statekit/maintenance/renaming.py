"""Moving stored rows, jobs and history to a new name, a chunk to a transaction.

Names are compared here and not in SQL, because MySQL ignores case, accents and trailing spaces.
"""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any

from django.db import connections, router, transaction
from django.db.models import Field, Model
from django.db.models.fields.json import KeyTransform

from django_statekit.db import select_sql
from django_statekit.db.querysets import all_rows, chunks, pages
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.tables import Entry, Job, RenamedState

from .history_names import note_rename
from .state_rename import Rename

_KINDS_NAMED_BY_STATE = (Job.Kind.TIMER, Job.Kind.INVOCATION, Job.Kind.COMPENSATION, Job.Kind.JOIN)


def has_table(db: str, model: type[Model]) -> bool:
    tables = connections[db].introspection.table_names(include_views=True)
    return router.allow_migrate_model(db, model) and model._meta.db_table in tables


def _in_chunks(db: str, items: Sequence[Any], work: Callable[[PendingWrites, Any], None]) -> None:
    for chunk in chunks(items):
        with transaction.atomic(using=db):
            writes = PendingWrites(db)
            work(writes, chunk)
            writes.flush()


def _change_job(writes: PendingWrites, job: Job, now: datetime, **changes: Any) -> None:
    """A parked job becomes runnable. The sweep finds it: a migration leaves the broker alone."""
    if job.status == Job.Status.PARKED:
        changes.update(status=Job.Status.PENDING, due_at=now, last_error="")
    if changes:
        writes.change(Job, job.id, changes)


def _lock_jobs(db: str, ids: Sequence[Any]) -> tuple[list[Job], datetime]:
    return select_sql.select(db, Job, Job._meta.pk, ids, "wait")


class MachineRenamer:
    """Applies renames to one `StateField` of a migration's model, on one database."""

    def __init__(self, db: str, field: "Field[Any, Any]") -> None:
        self.db, self.field, self.model = db, field, field.model
        self.data: Any = self.model._meta.get_field(f"{field.name}_data")
        self.pk = self.model._meta.pk
        self.label = f"{self.model._meta.label_lower}.{field.name}"
        self.has_rows = has_table(db, self.model)
        # On a new database, the project's migrations may run before the library's.
        self.has_jobs = has_table(db, Job)

    def _lock_rows(self, keys: Iterable[Any]) -> list[Model]:
        """Rows are locked before their jobs, as in a send, so that the two cannot deadlock."""
        keys = list(dict.fromkeys(map(self.pk.to_python, keys)))
        if not self.has_rows:
            return []
        return select_sql.select(self.db, self.model, self.pk, keys, "wait")[0]

    def _scan(self, *parts: str) -> Iterable[list[Any]]:
        """Each row's key, state and some parts of its data."""
        columns = self.field.attname, *(KeyTransform(part, self.data.name) for part in parts)
        return pages(all_rows(self.model, self.db), [self.pk.attname], *columns)

    def rename_state(self, rename: Rename) -> None:
        def move(writes: PendingWrites, keys: Sequence[Any]) -> None:
            for row in self._lock_rows(keys):
                value, data = getattr(row, self.field.attname), getattr(row, self.data.attname)
                moved = {self.field.name: value and rename.value(value)}
                if data:
                    moved[self.data.name] = rename.data(data)
                writes.change(self.model, row.pk, moved)
            if self.has_jobs:
                self._move_jobs(writes, {str(self.pk.to_python(key)) for key in keys}, rename)

        def is_affected(value: str | None, history: Any, ticks: Any) -> bool:
            if value and rename.value(value) != value:
                return True
            if any(rename.job_name(name) != name for name in ticks or ()):
                return True
            return bool(history) and rename.history(history) != history

        for page in self._scan("history", "ticks"):
            _in_chunks(self.db, [key for key, *stored in page if is_affected(*stored)], move)
        if self.has_jobs:
            # An abandoned call or a compensation can outlast its state, and even its row.
            jobs = all_rows(Job, self.db).filter(machine=self.label, kind__in=_KINDS_NAMED_BY_STATE)
            for page in pages(jobs, ["id"], "object_id", "name"):
                left = [key for _, key, name in page if rename.job_name(name) != name]
                _in_chunks(self.db, left, move)
        if has_table(self.db, RenamedState):  # If not, the migration that makes it catches up.
            tables = all_rows(Entry, self.db), all_rows(RenamedState, self.db)
            note_rename(*tables, self.label, rename)

    def _move_jobs(self, writes: PendingWrites, object_ids: set[str], rename: Rename) -> None:
        found = all_rows(Job, self.db).filter(object_id__in=object_ids)
        ids = [
            job_id
            for job_id, machine, object_id in found.values_list("id", "machine", "object_id")
            if machine == self.label and object_id in object_ids
        ]
        for chunk in chunks(ids):
            jobs, now = _lock_jobs(self.db, chunk)
            for job in jobs:
                name = rename.job_name(job.name) if job.kind in _KINDS_NAMED_BY_STATE else job.name
                _change_job(writes, job, now, **({} if name == job.name else {"name": name}))

    def rename_machine(self, old: str, new: str) -> None:
        """Messages are stored with their senders, so this runs even where the rows are not."""

        def move(writes: PendingWrites, found: Sequence[Any]) -> None:
            self._lock_rows(row for _, row, machine, *_ in found if machine == old)
            jobs, now = _lock_jobs(self.db, [job_id for job_id, *_ in found])
            for job in jobs:
                if changes := _relabelled(job, old, new):
                    _change_job(writes, job, now, **changes)

        if not self.has_jobs:
            return
        columns = "object_id", "machine", "model", "kind"
        for page in pages(all_rows(Job, self.db), ["id"], *columns):
            found = [
                (job_id, row, machine)
                for job_id, row, machine, model, kind in page
                if machine == old or model == _model_of(old) or kind == Job.Kind.MESSAGE
            ]
            _in_chunks(self.db, found, move)
        entries = all_rows(Entry, self.db)
        for page in pages(entries, ["id"], "machine"):
            ids = [entry_id for entry_id, machine in page if machine == old]
            entries.filter(id__in=ids).update(machine=new)
        if has_table(self.db, RenamedState):
            all_rows(RenamedState, self.db).filter(machine=old).update(machine=new)

    def rename_subclass(self, old: str, new: str) -> None:
        """A row remembers the proxy or child model that it was created as."""

        def move(writes: PendingWrites, keys: Sequence[Any]) -> None:
            for row in self._lock_rows(keys):
                data = getattr(row, self.data.attname) | {"model": _model_of(new)}
                writes.change(self.model, row.pk, {self.data.name: data})

        for page in self._scan("model") if self.has_rows else ():
            _in_chunks(self.db, [key for key, _, model in page if model == _model_of(old)], move)


def _model_of(label: str) -> str:
    return label.rpartition(".")[0]


def _relabelled(job: Job, old: str, new: str) -> dict[str, Any]:
    def renamed(stored: dict[str, Any]) -> dict[str, Any]:
        names = {"machine": (old, new), "model": (_model_of(old), _model_of(new))}
        return {key: to for key, (was, to) in names.items() if stored[key] == was}

    changes = renamed(vars(job))
    if job.kind == Job.Kind.MESSAGE and (address := renamed(job.data)):
        data = job.data | address
        changes.update(data=data, name=f"{data['machine']} {data['row']}")
    return changes
