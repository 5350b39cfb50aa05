"""Raw saves, which put a row back as it once was. Its history stays whole.

Only `loaddata` moves a row's state that way. An undo button, such as django-reversion's Revert,
restores the other fields.
"""

from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from django.core.exceptions import ObjectDoesNotExist
from django.core.management.commands import loaddata
from django.db import transaction
from django.db.models import Model

from django_statekit.charts.adopt_and_force import ADOPTED
from django_statekit.charts.errors import Stranded
from django_statekit.charts.snapshot import Result
from django_statekit.db import select_sql
from django_statekit.db.save_hooks import Names, Save
from django_statekit.lifecycle.functions import invocation_data
from django_statekit.running_command import running_options
from django_statekit.tables import Entry, Job

from .access import NOBODY
from .baseline import set_baseline
from .bound_machine import BoundMachine, machines_of
from .history_entries import Cause
from .joins import join_jobs
from .locked_row import LockedRow, run_or_queue
from .new_jobs import restore_job
from .state_data import own_data
from .timers_and_results import restore_timer_jobs
from .write_step import fit_to_chart, write_step


def save_table(instance: Model, save: Save, table: type[Model], db: str, names: Names) -> bool:
    set_baseline(instance, None)
    machines = [bound for bound in machines_of(type(instance)) if bound.model is table]
    if not machines:
        return save(names)
    is_fixture = running_options(loaddata.Command) is not None
    with transaction.atomic(using=db, savepoint=False):
        found = select_sql.select(db, table, table._meta.pk, [machines[0].key_of(instance)], "wait")
        stored = next(iter(found[0]), None)
        rewound = [b for b in machines if _join_history(b, instance, stored, db, is_fixture)]
        updated = save(names)
        instance._state.adding, instance._state.db = False, db
        for bound in machines:
            work = partial(_carry_on, bound=bound, is_rewound=bound in rewound)
            if bound in rewound or not is_fixture:
                _try(db, bound, instance, work)
            elif "run" not in (data := own_data(bound, instance)):
                # A delay may need rows that come later in the fixture.
                transaction.on_commit(partial(_try, db, bound, instance, work), db)
            elif data.get("jobs"):
                # If the fixture has these jobs too, they take the place of those made here.
                _try(db, bound, instance, partial(_restore_jobs, bound=bound))
    return updated


def _join_history(
    bound: BoundMachine, instance: Model, stored: Model | None, db: str, is_fixture: bool
) -> bool:
    """Set the columns so that the row goes on from its last step. True if it is set back."""
    attributes, data = vars(instance), own_data(bound, instance)
    state_name, data_name = bound.field.attname, bound.data_field.attname
    attributes.pop(bound.loaded_key, None)
    current = own_data(bound, stored) if stored else {}
    if stored and not is_fixture:
        attributes.update({name: getattr(stored, name) for name in (state_name, data_name)})
        return False
    if "run" not in data:
        if current.get("version"):
            attributes[data_name] = current | {key: data[key] for key in data.keys() & {"context"}}
        return bool(current.get("version")) and attributes[state_name] != current["value"]
    last: Any = (current.get("version"), current.get("value"))
    if current.get("run") != data["run"]:
        entries = Entry.objects.using(db).filter(
            object_id=bound.object_id(instance), run=data["run"]
        )
        last = entries.order_by("version").values_list("version", "target").last() or (0, "")
    version, value = last
    if version <= data["version"]:
        return False
    attributes[data_name] = data | {"version": version, "value": value}
    if not is_fixture:
        attributes[state_name] = value
    return True


def _carry_on(row: LockedRow, bound: BoundMachine, is_rewound: bool) -> None:
    if is_rewound:
        write_step(row, bound, Result(row.state(bound).snapshot), Cause(ADOPTED, NOBODY))
    _restore_jobs(row, bound)
    fit_to_chart(row, bound, settle=False)


def _restore_jobs(row: LockedRow, bound: BoundMachine) -> None:
    restore_timer_jobs(row, bound)
    join_jobs(row, bound)
    state = row.state(bound)
    for name in state.jobs.keys() & bound.machine.chart.invocations:
        if row.job(UUID(state.jobs[name])) is None:
            snapshot = state.snapshot
            data = invocation_data(bound.machine, name, snapshot.invocations[name], snapshot)
            restore_job(row, bound, Job.Kind.INVOCATION, name, row.now, data=data)


def _try(db: str, bound: BoundMachine, instance: Model, work: Any) -> None:
    # A raw save writes one table, so the row's part in a parent's may be yet to come.
    with suppress(Stranded, ObjectDoesNotExist):
        run_or_queue(db, bound, instance, work)
