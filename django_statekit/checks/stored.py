"""Whether what is stored still fits the code. These run only when a database is named."""

import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from django.core.checks import CheckMessage
from django.core.management.commands import migrate
from django.db import connections
from django.db.migrations.executor import MigrationExecutor

from django_statekit.maintenance.renaming import has_table
from django_statekit.maintenance.state_rename import Rename
from django_statekit.maintenance.stranded import stranded_jobs, stranded_rows
from django_statekit.maintenance.unserved import unserved_schemas
from django_statekit.operations import RenameMachine, RenameState
from django_statekit.rows.bound_machine import BoundMachine
from django_statekit.tables import Job

from .messages import Apps, machines_in, message


def check_stored(
    app_configs: Apps = None, databases: Sequence[str] | None = None, **kwargs: Any
) -> list[CheckMessage]:
    return [found for db in databases or () for found in _check(db, machines_in(app_configs))]


def _check(db: str, machines: list[BoundMachine]) -> Iterator[CheckMessage]:
    is_migrating = _is_migrating()
    code = "W008" if is_migrating else "E009"
    if not is_migrating:
        yield from (message("E010", *problem) for problem in unserved_schemas(db))
    for bound in machines:
        # Migrations are slow to load, so load them only if some rows are stranded.
        if _has_column(db, bound) and any(stranded_rows(db, bound)):
            for problem in stranded_rows(db, bound, _pending_renames(db, bound)):
                yield message(code, *problem, bound.field)
    if (
        has_table(db, Job)
        and (problems := list(stranded_jobs(db)))
        and not any(isinstance(operation, RenameMachine) for _, operation in _pending(db))
    ):
        yield from (message("W009", *problem) for problem in problems)


def _is_migrating() -> bool:
    """An error would stop the migration that fixes it. Django does not tell a check who runs it."""
    frames = traceback.walk_stack(None)
    commands = (f.f_locals.get("self") for f, _ in frames if f.f_code.co_name == "execute")
    return any(isinstance(command, migrate.Command) for command in commands)


def _has_column(db: str, bound: BoundMachine) -> bool:
    if not has_table(db, bound.model):
        return False
    meta, connection = bound.model._meta, connections[db]
    with connection.cursor() as cursor:
        columns = connection.introspection.get_table_description(cursor, meta.db_table)
    return bound.field.column in {column.name for column in columns}


def _pending(db: str) -> Iterator[tuple[str, object]]:
    executor = MigrationExecutor(connections[db])
    for migration, _ in executor.migration_plan(executor.loader.graph.leaf_nodes()):
        yield from ((migration.app_label, operation) for operation in migration.operations)


def _pending_renames(db: str, bound: BoundMachine) -> list[Rename]:
    return [
        Rename(operation.old, operation.new)
        for app_label, operation in _pending(db)
        if isinstance(operation, RenameState)
        and f"{app_label}.{operation.model_name.lower()}" == bound.model._meta.label_lower
        and operation.field in (None, bound.name)
    ]
