import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import django_statekit.models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Purchase",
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
                ("title", models.CharField(max_length=100)),
                ("amount", models.PositiveIntegerField()),
                (
                    "approvers",
                    models.ManyToManyField(related_name="+", to=settings.AUTH_USER_MODEL),
                ),
                (
                    "author",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="purchases",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "votes",
                    models.ManyToManyField(
                        editable=False, related_name="+", to=settings.AUTH_USER_MODEL
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
    ]
