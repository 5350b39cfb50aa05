from django.db import migrations

import django_statekit.models


class Migration(migrations.Migration):
    dependencies = [
        ("tasks", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="task",
            name="state_data",
            field=django_statekit.models.StateDataField(blank=True, editable=False, null=True),
        ),
        migrations.AlterField(
            model_name="task",
            name="state",
            field=django_statekit.models.StateField(
                blank=True, db_index=True, editable=False, max_length=32
            ),
        ),
    ]
