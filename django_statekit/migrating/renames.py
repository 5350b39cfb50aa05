"""Carrying a machine's history and jobs along when Django renames its field or model."""

from django.db.migrations import Migration, RenameField, RenameModel, SeparateDatabaseAndState
from django.db.migrations.operations.base import Operation
from django.db.migrations.state import ProjectState

from django_statekit.models import StateField
from django_statekit.operations import RenameMachine, StatekitOperation


def follow_renames(migration: Migration) -> None:
    """Add an operation after each rename, as contenttypes does."""
    operations: list[Operation] = []
    for operation in migration.operations:
        operations.append(operation)
        is_split = isinstance(operation, SeparateDatabaseAndState)
        for each in operation.state_operations if is_split else [operation]:  # type: ignore[attr-defined]
            if isinstance(each, RenameModel | RenameField):
                operations.append(_FollowRename(each))
    migration.operations = operations


class _FollowRename(StatekitOperation):
    description = "Move history and jobs to the new name"

    def __init__(self, rename: RenameModel | RenameField) -> None:
        self.rename = rename

    def run(self, app_label: str, db: str, state: ProjectState, *, backwards: bool) -> None:
        rename = self.rename
        is_field = isinstance(rename, RenameField)
        name = rename.model_name if isinstance(rename, RenameField) else rename.new_name
        if (app_label, name.lower()) not in state.models:
            return
        meta = state.apps.get_model(app_label, name)._meta
        for field in meta.fields:
            if not isinstance(field, StateField) or (is_field and field.name != rename.new_name):
                continue
            old = (name, rename.old_name) if is_field else (rename.old_name, field.name)
            follow = RenameMachine(".".join([app_label, *old]), f"{meta.label}.{field.name}")
            follow.progress = self.progress
            follow.run(app_label, db, state, backwards=backwards)
