"""Adding chart operations to what Django's autodetector finds.

Its own class is patched, since apps and projects subclass it and replace the commands in any order.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.db.migrations import Migration
from django.db.migrations.autodetector import MigrationAutodetector

from django_statekit.changes.history import NO_HISTORY, ChartHistory, all_histories, histories
from django_statekit.models.fields import StateDataField
from django_statekit.operations import AlterChart, ChartOperation
from django_statekit.rows.bound_machine import machine_by_label
from django_statekit.tables import Job

from .chart_diff import ChartDiff
from .questions import Questions


def patch_autodetector() -> None:
    for name, wrapper in [
        ("_detect_changes", _add_charts),
        ("create_renamed_fields", _pair_columns),
    ]:
        method = getattr(MigrationAutodetector, name)
        if not hasattr(method, "sees_charts"):
            patched = wraps(method)(wrapper(method))
            vars(patched)["sees_charts"] = True
            setattr(MigrationAutodetector, name, patched)


def _add_charts(detect: Callable[..., Any]) -> Callable[..., Any]:
    def _detect_changes(self: Any, convert_apps: Any = None, graph: Any = None) -> Any:
        # Django takes the options out of a new model's state, so look for machines first.
        machines = list(all_histories(self.to_state))
        migrations = detect(self, convert_apps, graph)
        found: dict[str, list[ChartOperation]] = {}
        for label, model, name, _ in machines:
            bound, history = machine_by_label(label), _old_history(self, model, name)
            if bound and history:
                field = name if len(histories(model)) > 1 else None
                diff = ChartDiff(bound, field, history.outline, Questions(self.questioner, label))
                found.setdefault(model.app_label, []).extend(diff.operations())
        for app_label, operations in found.items():
            if operations:
                _append(migrations.setdefault(app_label, []), app_label, operations, graph)
        return migrations

    return _detect_changes


def _old_history(detector: Any, model: Any, name: str) -> ChartHistory | None:
    """None if the model's migrations do not have the field, and will not get it."""
    key = model.app_label, model.name_lower
    old = detector.from_state.models.get((key[0], detector.renamed_models.get(key, key[1])))
    column = detector.renamed_fields.get((*key, f"{name}_data"), f"{name}_data")
    history = histories(old).get(column.removesuffix("_data")) if old else None
    if key in detector.new_unmanaged_keys:
        is_tracked = history or (not old and key[0] not in detector.from_state.real_apps)
    else:
        is_tracked = key in detector.new_model_keys
    return (history or NO_HISTORY) if is_tracked else None


def _append(
    migrations: list[Migration], app_label: str, operations: list[ChartOperation], graph: Any
) -> None:
    rewrites_rows = not all(isinstance(operation, AlterChart) for operation in operations)
    # Rows are rewritten in a migration of their own, which can then commit a batch at a time.
    if rewrites_rows or not migrations:
        migration = Migration(f"auto_{len(migrations) + 1}", app_label)
        migration.dependencies = [(app_label, last.name) for last in migrations[-1:]]
        if rewrites_rows and graph:
            migration.dependencies += graph.leaf_nodes(Job._meta.app_label)
        migrations.append(migration)
    migrations[-1].operations = [*migrations[-1].operations, *operations]


def _pair_columns(create: Callable[..., Any]) -> Callable[..., Any]:
    def create_renamed_fields(self: Any) -> Any:
        questioner, self.questioner = self.questioner, _PairingQuestioner(self, self.questioner)
        try:
            return create(self)
        finally:
            self.questioner = questioner

    return create_renamed_fields


class _PairingQuestioner:
    """Answers for a machine's data column, which goes wherever its state column goes."""

    def __init__(self, detector: Any, questioner: Any) -> None:
        self.detector, self.questioner = detector, questioner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.questioner, name)

    def ask_rename(self, model_name: str, old: str, new: str, field: Any) -> Any:
        if not isinstance(field, StateDataField):
            return self.questioner.ask_rename(model_name, old, new, field)
        old, new = old.removesuffix("_data"), new.removesuffix("_data")
        renamed = self.detector.renamed_fields.items()
        if any(key[1:] == (model_name, new) and was == old for key, was in renamed):
            return True
        # A migration that was written by hand may have renamed the state column alone.
        before = {name for _, model, name in self.detector.old_field_keys if model == model_name}
        return new in before and old not in before
