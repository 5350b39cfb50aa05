from typing import Any

from django.db import migrations, models
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from django_statekit.changes.states import MoveState
from django_statekit.columns import UTCField, new_id
from django_statekit.maintenance.history_names import note_rename
from django_statekit.models import StateField
from django_statekit.operations import RenameMachine, RenameState


def note_earlier_renames(apps: Any, schema_editor: Any) -> None:
    """The project's `RenameState` migrations that ran before there was a table to note them in."""
    loader, db = MigrationLoader(schema_editor.connection), schema_editor.connection.alias
    entries, names = (
        apps.get_model("django_statekit", name)._base_manager.using(db)
        for name in ("Entry", "RenamedState")
    )
    applied = _applied_times(loader)
    renames: list[tuple[str, MoveState, Any]] = []
    for key in sorted(applied, key=applied.__getitem__):
        for operation in loader.graph.nodes[key].operations:
            if isinstance(operation, RenameState):
                model = f"{key[0]}.{operation.model_name.lower()}"
                label = f"{model}.{operation.field or _only_machine(loader, key, model)}"
                renames.append((label, MoveState(operation.old, operation.new), applied[key]))
            elif isinstance(operation, RenameMachine):
                moved = {operation.old: operation.new}
                renames = [(moved.get(label, label), *rest) for label, *rest in renames]  # type: ignore[misc]
    for label, rename, before in renames:
        note_rename(entries, names, label, rename, before)


def _applied_times(loader: Any) -> dict[tuple[str, str], Any]:
    """A squashed migration may have no record of its own, or one from long after it ran."""
    records = MigrationRecorder(loader.connection).applied_migrations()
    times = {}
    for key, migration in loader.graph.nodes.items():
        parts = [records[part] for part in migration.replaces or [key] if part in records]
        if parts and key in loader.applied_migrations:
            times[key] = max(record.applied for record in parts)
    return times


def _only_machine(loader: MigrationLoader, key: tuple[str, str], label: str) -> str:
    """The model's `StateField`, as it was called before the migration or else after it."""
    app, _, name = label.partition(".")
    for at_end in (False, True):
        model = loader.project_state(key, at_end).models.get((app, name))
        for field_name, field in model.fields.items() if model else ():
            if isinstance(field, StateField):
                return str(field_name)
    return ""


class Migration(migrations.Migration):
    dependencies = [("django_statekit", "0001_initial")]

    operations = [
        migrations.CreateModel(
            name="FittedChart",
            fields=[
                ("machine", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("details", models.JSONField(default=dict)),
                ("listeners", models.JSONField(default=list)),
                ("retired", models.JSONField(default=list)),
                ("watched", models.JSONField(default=list)),
                ("watch_from", UTCField(blank=True, null=True)),
                ("watch_until", UTCField(blank=True, null=True)),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="RenamedState",
            fields=[
                ("id", models.AutoField(primary_key=True, serialize=False)),
                ("machine", models.CharField(max_length=255)),
                ("stored", models.TextField()),
                ("until", models.DateTimeField()),
                ("today", models.TextField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="SelectionChunk",
            fields=[
                ("id", models.UUIDField(default=new_id, primary_key=True, serialize=False)),
                ("selection", models.CharField(max_length=64)),
                ("number", models.PositiveIntegerField()),
                ("action", models.TextField()),
                ("click", models.CharField(blank=True, max_length=64)),
                ("outcomes", models.JSONField()),
                ("created_at", UTCField(db_index=True)),
                ("updated_at", UTCField()),
            ],
            options={
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("selection", "number"), name="statekit_selection"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="LimitBucket",
            fields=[
                ("key_hash", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("name", models.CharField(max_length=100)),
                ("concurrency", models.IntegerField(blank=True, null=True)),
                ("rate", models.JSONField(blank=True, null=True)),
                ("holders", models.JSONField(blank=True, default=dict)),
                ("starts", models.JSONField(blank=True, default=list)),
                ("release_at", UTCField(blank=True, db_index=True, null=True)),
                ("checked_at", UTCField(db_index=True)),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="PausedLimit",
            fields=[
                ("name_hash", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("name", models.CharField(max_length=100)),
                ("since", UTCField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.RunPython(
            note_earlier_renames,
            migrations.RunPython.noop,
            hints={"model_name": "renamedstate"},
        ),
    ]
