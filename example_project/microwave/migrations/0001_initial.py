from django.db import migrations, models

import django_statekit.models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Microwave",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "state",
                    django_statekit.models.StateField(
                        blank=True, db_index=True, editable=False, max_length=255
                    ),
                ),
                (
                    "state_data",
                    django_statekit.models.StateDataField(blank=True, editable=False, null=True),
                ),
                ("name", models.CharField(max_length=50, unique=True)),
            ],
            options={
                "abstract": False,
            },
        ),
    ]
