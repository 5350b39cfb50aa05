"""The rows that someone was asked to confirm an action for, and what became of each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple
from uuid import UUID

from django.contrib.admin import ModelAdmin
from django.http import HttpRequest

from django_statekit.charts.values import scrub
from django_statekit.columns import digest
from django_statekit.facade import clock, for_writing
from django_statekit.tables import SelectionChunk

_KEPT = timedelta(days=7)
_SILENCE = timedelta(minutes=1)  # after which the request that does the work may have died


class Outcome(NamedTuple):
    kind: str  # "applied", "deferred", "refused", "failed" or "waiting"
    cause: str = ""


APPLIED, DEFERRED, WAITING = Outcome("applied"), Outcome("deferred"), Outcome("waiting")


class Selection:
    """Only the person who made it finds it, and only through the same admin. Keys are text."""

    def __init__(self, admin: "ModelAdmin[Any]", request: HttpRequest, token: UUID) -> None:
        self.token = token
        self._db = for_writing(admin.get_queryset(request)).db
        self._id = digest(token.hex, str(request.user.pk), admin.admin_site.name, admin.opts.label)
        self._table = SelectionChunk.objects.using(self._db)
        self._chunks = self._table.filter(selection=self._id).order_by("number")

    def store(self, action: str, chunks: Iterable[Mapping[str, str]]) -> None:
        """A chunk maps keys to marks. A mark stands in for the cause while its row waits."""
        now = clock.estimate(self._db)
        shared = {"selection": self._id, "action": action, "created_at": now, "updated_at": now}
        made = []
        for number, marks in enumerate(chunks):
            waiting = _grouped({key: Outcome("waiting", mark) for key, mark in marks.items()})
            made.append(SelectionChunk(number=number, outcomes=waiting, **shared))
        self._table.filter(created_at__lt=now - _KEPT).delete()
        self._table.bulk_create(made, batch_size=50)

    @cached_property
    def _stored(self) -> list[SelectionChunk]:
        return list(self._chunks.all())

    @property
    def action(self) -> str | None:
        """None if there is no such selection."""
        return self._stored[0].action if self._stored else None

    @property
    def is_confirmed(self) -> bool:
        return bool(self._stored and self._stored[0].click)

    @property
    def is_under_way(self) -> bool:
        latest = max(chunk.updated_at for chunk in self._stored)
        return WAITING in self.keys and clock.estimate(self._db) - latest < _SILENCE

    @cached_property
    def keys(self) -> dict[Outcome, list[str]]:
        found: dict[Outcome, list[str]] = defaultdict(list)
        for chunk in self._stored:
            for kind, cause, keys in chunk.outcomes:
                found[WAITING if kind == "waiting" else Outcome(kind, cause)] += keys
        return dict(found)

    def count(self, *kinds: str) -> int:
        """Of the rows with these kinds of outcome, or else of all."""
        return sum(len(keys) for how, keys in self.keys.items() if how.kind in kinds or not kinds)

    def confirm(self, click: str) -> bool:
        """True for one request only, however many race."""
        first = self._chunks.filter(number=0, click="")
        return bool(first.update(click=click, updated_at=clock.estimate(self._db)))

    def was_confirmed_by(self, click: str) -> bool:
        return self._chunks.filter(number=0, click=click).exists()

    def work_through(self, work: Callable[[dict[str, str]], Mapping[str, Outcome]]) -> None:
        """Each chunk's outcomes are stored at once, so that a request which dies leaves them."""
        for chunk in self._stored:
            marks = {key: mark for _kind, mark, keys in chunk.outcomes for key in keys}
            outcomes = work(marks)
            self._table.filter(pk=chunk.pk).update(
                outcomes=_grouped({key: outcomes[key] for key in marks}),
                updated_at=clock.estimate(self._db),
            )


def _grouped(outcomes: Mapping[str, Outcome]) -> list[list[Any]]:
    groups = defaultdict(list)
    for key, outcome in outcomes.items():
        groups[outcome].append(key)
    return [[how.kind, scrub(how.cause), keys] for how, keys in groups.items()]
