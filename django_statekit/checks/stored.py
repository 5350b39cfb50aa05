"""Whether what is stored still fits the code. These run only when a database is named."""

import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from django.core.checks import CheckMessage
from django.core.management.commands import migrate
from django.db import connections
from django.db.migrations.executor import MigrationExecutor

from django_statekit.operations import RenameMachine, RenameState
from django_statekit.runtime.binding import Binding
from django_statekit.runtime.upkeep.paths import Rename
from django_statekit.runtime.upkeep.renaming import has_table
from django_statekit.runtime.upkeep.stranded import stranded_jobs, stranded_rows
from django_statekit.tables import Job

from .messages import Apps, bindings_in, message


def check_stored(
    app_configs: Apps = None, databases: Sequence[str] | None = None, **kwargs: Any
) -> list[CheckMessage]:
    return [found for db in databases or () for found in _check(db, bindings_in(app_configs))]


def _check(db: str, bindings: list[Binding]) -> Iterator[CheckMessage]:
    code = "W008" if _is_migrating() else "E009"
    for binding in bindings:
        # Migrations are slow to load, so only once there is something for them to mend.
        if _has_column(db, binding) and any(stranded_rows(db, binding)):
            for problem in stranded_rows(db, binding, _pending_renames(db, binding)):
                yield message(code, *problem, binding.field)
    if (
        has_table(db, Job)
        and (problems := list(stranded_jobs(db)))
        and not any(isinstance(operation, RenameMachine) for _, operation in _pending(db))
    ):
        yield from (message("W009", *problem) for problem in problems)


def _is_migrating() -> bool:
    """An error would stop `migrate`, which is the cure. Django does not tell a check who asks."""
    frames = traceback.walk_stack(None)
    commands = (f.f_locals.get("self") for f, _ in frames if f.f_code.co_name == "execute")
    return any(isinstance(command, migrate.Command) for command in commands)


def _has_column(db: str, binding: Binding) -> bool:
    if not has_table(db, binding.model):
        return False
    meta, connection = binding.model._meta, connections[db]
    with connection.cursor() as cursor:
        columns = connection.introspection.get_table_description(cursor, meta.db_table)
    return binding.field.column in {column.name for column in columns}


def _pending(db: str) -> Iterator[tuple[str, object]]:
    executor = MigrationExecutor(connections[db])
    for migration, _ in executor.migration_plan(executor.loader.graph.leaf_nodes()):
        yield from ((migration.app_label, operation) for operation in migration.operations)


def _pending_renames(db: str, binding: Binding) -> list[Rename]:
    return [
        Rename(operation.old, operation.new)
        for app_label, operation in _pending(db)
        if isinstance(operation, RenameState)
        and f"{app_label}.{operation.model_name.lower()}" == binding.model._meta.label_lower
        and operation.field in (None, binding.name)
    ]
