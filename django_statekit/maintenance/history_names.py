"""Noting what the states in history are called today. Entries keep the names that they had."""

from datetime import datetime
from typing import Any

from django.db.models import Max, QuerySet

from django_statekit.changes.states import MoveState


def note_rename(
    entries: QuerySet[Any],
    names: QuerySet[Any],
    label: str,
    rename: MoveState,
    before: datetime | None = None,
) -> None:
    """`entries` and `names` are the tables `Entry` and `RenamedState` on one database."""
    for name in names.filter(machine=label):
        if (today := rename.value(name.today)) != name.today:
            names.filter(id=name.id).update(today=today)
    entries = entries.filter(machine=label).order_by()
    if before:
        entries = entries.filter(created_at__lte=before)
    # An old name may be given to another state later, so each note ends at its last entry.
    for stored, until in entries.values_list("target").annotate(Max("created_at")):
        if (today := rename.value(stored)) != stored:
            names.create(machine=label, stored=stored, until=until, today=today)
