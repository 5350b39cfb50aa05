"""When a database's jobs were last looked through, so that a stopped sweep shows early."""

from datetime import datetime

from django_statekit.tables import Circuit

# The circuits' table holds a time by key, and their own keys are digests.
_KEY = "sweep"


def beat(db: str, now: datetime) -> None:
    times = Circuit.objects.using(db)
    if not times.filter(pk=_KEY).update(open_until=now):
        times.get_or_create(pk=_KEY, defaults={"open_until": now})


def last_beat(db: str) -> datetime | None:
    return Circuit.objects.using(db).filter(pk=_KEY).values_list("open_until", flat=True).first()
