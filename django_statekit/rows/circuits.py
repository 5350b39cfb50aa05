"""The default store of `ThrottleErrors`: a table, so that all workers share each circuit."""

from datetime import datetime, timedelta

from django.db.models import F, QuerySet

from django_statekit.columns import digest
from django_statekit.tables import Circuit


class TableCircuitStore:
    def __init__(self, db: str) -> None:
        self.db = db

    def _circuit(self, key: str) -> QuerySet[Circuit]:
        return Circuit.objects.using(self.db).filter(key_hash=digest(key))

    def open_until(self, key: str, now: datetime) -> datetime | None:
        is_open = self._circuit(key).filter(open_until__gt=now)
        return is_open.values_list("open_until", flat=True).first()

    def record_failure(self, key: str, now: datetime, threshold: int, cooldown: timedelta) -> None:
        Circuit.objects.using(self.db).get_or_create(key_hash=digest(key))
        self._circuit(key).update(failures=F("failures") + 1)
        self._circuit(key).filter(failures__gte=threshold).update(open_until=now + cooldown)

    def record_success(self, key: str, now: datetime) -> None:
        self._circuit(key).exclude(open_until__gt=now).delete()
