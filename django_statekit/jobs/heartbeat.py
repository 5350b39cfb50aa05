"""When a database's jobs were last looked through, so that a stopped sweep shows early."""

from datetime import datetime

from django_statekit.tables import Heartbeat


def beat(db: str, now: datetime) -> None:
    beats = Heartbeat.objects.using(db)
    if not beats.update(at=now):
        beats.get_or_create(pk=1, defaults={"at": now})


def last_beat(db: str) -> datetime | None:
    return Heartbeat.objects.using(db).values_list("at", flat=True).first()
