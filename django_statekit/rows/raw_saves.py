"""Loading a fixture over a row that has moved on since it was dumped."""

from typing import Any

from django.db.models import Model

from django_statekit.tables import Entry

from .bound_machine import machines_of
from .state_data import fresh_data, own_data


def set_aside_later_history(instance: Model, raw: bool, using: str, **kwargs: Any) -> None:
    """Entries past the restored version move to a run of their own, where they block no step."""
    for bound in machines_of(type(instance)) if raw else ():
        if "run" in (data := own_data(bound, instance)):
            entries = Entry.objects.using(using).filter(object_id=bound.object_id(instance))
            later = entries.filter(run=data["run"], version__gt=data["version"])
            later.update(run=fresh_data()["run"], key_hash=None)
