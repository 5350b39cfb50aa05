"""Loading a fixture over a row that has moved on since it was dumped."""

from typing import Any

from django.db.models import Model

from django_statekit.tables import Entry

from .binding import bindings_of
from .record import fresh_data, own_data


def set_aside_later_history(instance: Model, raw: bool, using: str, **kwargs: Any) -> None:
    """Entries past the restored version move to a run of their own, where they block no step."""
    for binding in bindings_of(type(instance)) if raw else ():
        if "run" in (data := own_data(binding, instance)):
            entries = Entry.objects.using(using).filter(object_id=binding.object_id(instance))
            later = entries.filter(run=data["run"], version__gt=data["version"])
            later.update(run=fresh_data()["run"], key_hash=None)
