"""Removing old history and finished jobs, a page to a transaction."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.conf import settings
from django.db.models import Model, Q, QuerySet
from django.utils import timezone

from django_statekit.db.querysets import all_rows, pages
from django_statekit.tables import Entry, Job


@dataclass
class Pruning:
    """Each method yields how many it removed from each page. None means no limit."""

    db: str
    before: datetime | None = None
    machines: set[str] | None = None
    object_id: str | None = None
    dry_run: bool = False

    def entries(self) -> Iterator[int]:
        """Removes a row's oldest entries only, so an interruption or a clock jump leaves no gap."""
        before = self.before
        if before and not settings.USE_TZ:
            before = timezone.make_naive(before, timezone.get_default_timezone())
        entries, kept = self._rows(Entry), None
        for page in pages(entries, ["object_id", "run", "version"], "id", "machine", "created_at"):
            ids = []
            for object_id, run, _, entry_id, machine, created_at in page:
                if (before and created_at >= before) or not self._covers(machine, object_id):
                    kept = (object_id, run)
                elif kept != (object_id, run):
                    ids.append(entry_id)
            yield self._remove(all_rows(Entry, self.db), ids)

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
