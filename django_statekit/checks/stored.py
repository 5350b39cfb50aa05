"""Whether what is stored still fits the code. These run only when a database is named."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.core.checks import CheckMessage
from django.core.management.commands import migrate

from django_statekit.changes.history import NO_HISTORY
from django_statekit.maintenance.rewriting import StoredMachine, has_table
from django_statekit.maintenance.stranded import stranded_jobs
from django_statekit.maintenance.unserved import unserved_schemas
from django_statekit.migrating.plan import MachinePlan, MigrationPlan
from django_statekit.migrating.problems import Trial, stored_before
from django_statekit.rows.bound_machine import BoundMachine
from django_statekit.running_command import running_options
from django_statekit.tables import Job

from .messages import Apps, machines_in, message


def check_stored(
    app_configs: Apps = None, databases: Sequence[str] | None = None, **kwargs: Any
) -> list[CheckMessage]:
    # `migrate` looks for itself, and only at the charts that its plan changes.
    if not databases or running_options(migrate.Command) is not None:
        return []
    return [found for db in databases for found in _check(db, machines_in(app_configs))]


def _check(db: str, machines: list[BoundMachine]) -> Iterator[CheckMessage]:
    yield from (message("E010", *problem) for problem in unserved_schemas(db))
    plan = MigrationPlan(db)
    planned = {machine.new_label: machine for machine in plan.machines()}
    for bound in machines:
        unplanned = MachinePlan(bound.label, bound.label, NO_HISTORY, NO_HISTORY, bound)
        machine = planned.get(bound.label, unplanned)
        is_renamed = machine.label != bound.label
        stored = (
            stored_before(plan, machine.label) if is_renamed else StoredMachine(db, bound.field)
        )
        for problem in Trial(stored, machine).problems():
            yield message("E009", *problem, bound.field)
    if has_table(db, Job):
        renamed = {machine.label for machine in planned.values() if machine.new_label}
        problems = stranded_jobs(db, lambda label: label in renamed or plan.accounts_for(label))
        yield from (message("W009", *problem) for problem in problems)
