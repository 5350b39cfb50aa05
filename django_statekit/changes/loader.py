"""Reading a machine's changes from its app's migration files.

Django's loader would import every app's migrations, and a process needs this for its first step.
"""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from django.db import migrations
from django.db.migrations.graph import MigrationGraph
from django.db.migrations.loader import MigrationLoader

from .log import ChangeLog


def load_changes(app_label: str, model: str, field: str) -> ChangeLog:
    """Those since the first `AlterChart`. Rows keep no record of earlier ones."""
    found: list[Any] = []
    column = f"{field}_data"
    for operation in reversed(list(_operations(app_label))):
        if isinstance(operation, migrations.RenameModel):
            model = operation.old_name_lower if operation.new_name_lower == model else model
        elif isinstance(operation, migrations.CreateModel) and operation.name_lower == model:
            break
        elif getattr(operation, "model_name", "").lower() != model:
            continue
        elif isinstance(operation, migrations.RenameField):
            column = operation.old_name if operation.new_name == column else column
        elif isinstance(operation, migrations.AddField) and operation.name == column:
            break
        elif hasattr(operation, "change") and operation.field in (None, column[: -len("_data")]):
            found.insert(0, operation.change)
    since_outline = found[found.index(None) :] if None in found else []
    return ChangeLog(filter(None, since_outline))


def _operations(app_label: str) -> Iterator[Any]:
    for migration in _in_order(app_label, _migrations(app_label)):
        for operation in migration.operations:
            is_split = isinstance(operation, migrations.SeparateDatabaseAndState)
            yield from operation.state_operations if is_split else [operation]


def _migrations(app_label: str) -> dict[str, Any]:
    package, _ = MigrationLoader.migrations_module(app_label)
    try:
        spec = find_spec(package) if package else None
    except ModuleNotFoundError:
        return {}
    modules = pkgutil.iter_modules((spec and spec.submodule_search_locations) or ())
    names = [name for _, name, is_package in modules if not is_package and name[0] not in "_~"]
    return {name: import_module(f"{package}.{name}").Migration for name in names}


def _in_order(app_label: str, by_name: dict[str, Any]) -> list[Any]:
    squashed = {old: name for name, each in by_name.items() for _, old in each.replaces}
    graph = MigrationGraph()
    for name in by_name.keys() - squashed.keys():
        graph.add_node((app_label, name), by_name[name])
    for key in graph.nodes:
        migration = by_name[key[1]]
        for app, parent in migration.dependencies:
            while parent in squashed:
                parent = squashed[parent]
            if (app, parent) in graph.nodes and parent != key[1]:
                graph.add_dependency(migration, key, (app, parent))
    plan = (key for leaf in graph.leaf_nodes() for key in graph.forwards_plan(leaf))
    return [graph.nodes[key] for key in dict.fromkeys(plan)]
