"""Starting a test from any state."""

from functools import partial
from typing import Any, TypeVar

from django.db.models import Model

from django_statekit.charts.definition import SYSTEM
from django_statekit.db.querysets import write_database
from django_statekit.rows.bound_machine import machine_of
from django_statekit.rows.force import force
from django_statekit.rows.locked_row import run_or_queue

M = TypeVar("M", bound=Model)


def place(instance: M, state: str, *, context: Any = None, field: str | None = None) -> M:
    """Put a stored row in a state with its timers and invocations, running no guard or action."""
    bound = machine_of(type(instance), field)
    work = partial(
        force,
        bound=bound,
        state=state,
        actor=SYSTEM,
        reason="Placed by a test.",
        settle=False,
        context=context,
    )
    run_or_queue(write_database(instance), bound, instance, work)
    return instance
