"""Removing old history and finished jobs, a page to a transaction."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db.models import CharField, Model, Q, QuerySet
from django.db.models.fields.json import KeyTextTransform
from django.db.models.functions import Cast

from django_statekit.db.clock import history_time
from django_statekit.db.querysets import all_rows, pages
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label
from django_statekit.tables import Entry, Job


class _OldEntry(NamedTuple):
    id: UUID
    machine: str
    object_id: str
    run: str


@dataclass
class Pruning:
    """Each method yields how many it removed from each page. None means no limit."""

    db: str
    before: datetime | None = None
    machines: set[str] | None = None
    object_id: str | None = None
    dry_run: bool = False

    def entries(self) -> Iterator[int]:
        """Removes a row's oldest entries only, so an interruption or a clock jump leaves no gap.

        A row that still exists keeps its last old entry, which says where it was at the cut.
        """
        before = self.before and history_time(self.before)
        columns = ["object_id", "run", "version"], "id", "machine", "created_at"
        kept = None
        last: _OldEntry | None = None  # its row may have more old entries on the next page
        for page in pages(self._rows(Entry), *columns):
            ids, lasts = [], []
            for object_id, run, _, entry_id, machine, created_at in page:
                if (before and created_at >= before) or not self._covers(machine, object_id):
                    kept = (object_id, run)
                elif kept != (object_id, run):
                    if last and (last.object_id, last.run) == (object_id, run):
                        ids.append(last.id)
                    elif last:
                        lasts.append(last)
                    last = _OldEntry(entry_id, machine, object_id, run)
            yield self._remove(all_rows(Entry, self.db), [*ids, *self._unneeded(lasts)])
        if last and (ids := list(self._unneeded([last]))):
            yield self._remove(all_rows(Entry, self.db), ids)

    def _unneeded(self, lasts: list[_OldEntry]) -> Iterator[UUID]:
        """Those of deleted rows, and all of them if there is no cut."""
        by_machine = defaultdict(list)
        for entry in lasts:
            by_machine[entry.machine].append(entry)
        for label, entries in by_machine.items():
            bound = machine_by_label(label) if self.before else None
            live = self._live_runs(bound, entries) if bound else ()
            yield from (entry.id for entry in entries if entry.run not in live)

    def _live_runs(self, bound: BoundMachine, entries: list[_OldEntry]) -> set[str]:
        keys = []
        for entry in entries:
            with suppress(ValidationError):  # The model has had another type of key since.
                keys.append(bound.key_from(entry.object_id))
        rows = all_rows(bound.model, self.db).filter(pk__in=keys)
        # Cast, or a run that is all digits would come back as a number.
        run = Cast(KeyTextTransform("run", bound.data_field.name), CharField())
        return set(rows.values_list(run, flat=True))

    def jobs(self) -> Iterator[int]:
        # Filtered again as they are removed: a late success can revive an abandoned job.
        jobs = self._rows(Job).filter(status__in=Job.FINISHED)
        if self.before:
            not_lately = Q(started_at__lt=self.before) | Q(started_at=None)
            jobs = jobs.filter(not_lately, created_at__lt=self.before)
        for page in pages(jobs, ["id"], "machine", "object_id"):
            yield self._remove(jobs, [job_id for job_id, *row in page if self._covers(*row)])

    def _rows(self, table: type[Model]) -> QuerySet[Any]:
        rows = all_rows(table, self.db)
        return rows if self.object_id is None else rows.filter(object_id=self.object_id)

    def _covers(self, machine: str, object_id: str) -> bool:
        # Not left to SQL, since MySQL ignores case.
        is_chosen = self.machines is None or machine in self.machines
        return is_chosen and self.object_id in (None, object_id)

    def _remove(self, rows: QuerySet[Any], ids: list[Any]) -> int:
        return len(ids) if self.dry_run or not ids else rows.filter(id__in=ids).delete()[0]
