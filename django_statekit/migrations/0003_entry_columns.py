"""One table to a migration: holding the locks of two could deadlock with a step."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_statekit", "0002_upgrade")]

    operations = [
        migrations.AddField(
            model_name="entry",
            name="attempts",
            field=models.IntegerField(blank=True, null=True, verbose_name="attempts"),
        ),
        migrations.AddField(
            model_name="entry",
            name="deferred",
            field=models.BooleanField(
                db_default=models.Value(False), null=True, verbose_name="deferred"
            ),
        ),
        # For a default in Python, SQLite's schema editor would copy the table.
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    model_name="entry",
                    name="deferred",
                    field=models.BooleanField(
                        db_default=models.Value(False),
                        default=False,
                        null=True,
                        verbose_name="deferred",
                    ),
                ),
            ],
        ),
    ]
