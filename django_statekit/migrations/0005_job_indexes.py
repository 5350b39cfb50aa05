from typing import Any

from django.db import migrations, models

from django_statekit.columns import LiveIndex


class AddIndexAfresh(migrations.AddIndex):
    """An interrupted run leaves its indexes behind, and on PostgreSQL the last may be unusable."""

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        model, connection = after.apps.get_model(app_label, self.model_name), editor.connection
        if not editor.collect_sql and self.allow_migrate_model(connection.alias, model):
            with connection.cursor() as cursor:
                found = connection.introspection.get_constraints(cursor, model._meta.db_table)
            if self.index.name in found:
                editor.remove_index(model, self.index)
        super().database_forwards(app_label, editor, before, after)


class Migration(migrations.Migration):
    atomic = False  # so that PostgreSQL builds them without blocking writes

    dependencies = [("django_statekit", "0004_job_columns")]

    operations = [
        AddIndexAfresh(
            model_name="job",
            index=LiveIndex(
                fields=["lane", "queue", "machine", "due_at", "created_at", "id"],
                name="statekit_job_share",
                where=models.Q(due_at__isnull=False, machine__gt=""),
            ),
        ),
        AddIndexAfresh(
            model_name="job",
            index=LiveIndex(
                fields=["limit_key", "id"],
                name="statekit_job_limit",
                where=models.Q(limit_key__isnull=False),
            ),
        ),
    ]
