from django.db import migrations, models

import django_statekit.columns


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Circuit",
            fields=[
                ("key_hash", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("failures", models.PositiveIntegerField(default=0)),
                ("open_until", django_statekit.columns.UTCField(blank=True, null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Heartbeat",
            fields=[
                ("id", models.PositiveSmallIntegerField(primary_key=True, serialize=False)),
                ("at", django_statekit.columns.UTCField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Entry",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=django_statekit.columns.new_id,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("machine", models.CharField(max_length=255, verbose_name="machine")),
                ("object_id", models.CharField(max_length=255, verbose_name="row")),
                ("run", models.CharField(max_length=16)),
                ("version", models.PositiveBigIntegerField(verbose_name="version")),
                ("event", models.TextField(verbose_name="event")),
                ("source", models.TextField(blank=True, verbose_name="from")),
                ("target", models.TextField(blank=True, verbose_name="to")),
                (
                    "payload",
                    django_statekit.columns.ValueField(
                        blank=True, null=True, verbose_name="payload"
                    ),
                ),
                (
                    "outputs",
                    django_statekit.columns.ValueField(
                        blank=True, null=True, verbose_name="outputs"
                    ),
                ),
                ("actor_kind", models.CharField(blank=True, max_length=255)),
                ("actor_key", models.CharField(blank=True, max_length=255)),
                ("actor_label", models.CharField(blank=True, max_length=255)),
                ("reason", models.TextField(blank=True, verbose_name="reason")),
                ("key_hash", models.CharField(blank=True, max_length=64, null=True)),
                ("request_hash", models.CharField(blank=True, max_length=64)),
                ("stayed", models.FloatField(blank=True, null=True)),
                ("created_at", models.DateTimeField(verbose_name="time")),
            ],
            options={
                "verbose_name": "history entry",
                "verbose_name_plural": "history entries",
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["machine", "created_at"], name="statekit_entry_period")
                ],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("object_id", "run", "version"), name="statekit_entry_version"
                    ),
                    models.UniqueConstraint(fields=("key_hash",), name="statekit_entry_key"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=django_statekit.columns.new_id,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("machine", models.CharField(max_length=255, verbose_name="machine")),
                ("object_id", models.CharField(max_length=255, verbose_name="row")),
                ("run", models.CharField(max_length=16)),
                ("model", models.CharField(blank=True, max_length=255)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("timer", "timer"),
                            ("invocation", "invocation"),
                            ("compensation", "compensation"),
                            ("output", "output"),
                            ("message", "message"),
                        ],
                        max_length=16,
                        verbose_name="kind",
                    ),
                ),
                ("name", models.TextField(verbose_name="name")),
                ("position", models.PositiveBigIntegerField(default=0)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "pending"),
                            ("running", "running"),
                            ("waiting", "waiting its turn"),
                            ("parked", "parked"),
                            ("failed", "failed"),
                            ("applied", "applied"),
                            ("abandoned", "abandoned"),
                        ],
                        default="pending",
                        max_length=16,
                        verbose_name="status",
                    ),
                ),
                (
                    "lane",
                    models.CharField(
                        blank=True, choices=[("steps", "Steps"), ("calls", "Calls")], max_length=8
                    ),
                ),
                ("queue", models.CharField(blank=True, max_length=255, verbose_name="queue")),
                (
                    "due_at",
                    django_statekit.columns.UTCField(blank=True, null=True, verbose_name="due"),
                ),
                ("attempts", models.PositiveIntegerField(default=0, verbose_name="attempts")),
                ("step_failures", models.PositiveIntegerField(default=0)),
                ("token", models.CharField(blank=True, max_length=16)),
                (
                    "effect",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("", "None"),
                            ("unknown", "Unknown"),
                            ("late", "Late"),
                            ("done", "Done"),
                            ("refused", "Refused"),
                        ],
                        max_length=8,
                    ),
                ),
                ("abandoned", models.BooleanField(default=False)),
                ("unique_key", models.CharField(blank=True, max_length=64, null=True)),
                ("data", models.JSONField(blank=True, default=dict)),
                ("result", models.JSONField(blank=True, default=dict)),
                ("last_error", models.TextField(blank=True, verbose_name="last error")),
                ("created_at", django_statekit.columns.UTCField(verbose_name="created")),
                ("started_at", django_statekit.columns.UTCField(blank=True, null=True)),
            ],
            options={
                "verbose_name": "job",
                "verbose_name_plural": "jobs",
                "permissions": (("force_state", "Can force a row into a state"),),
                "default_permissions": ("view", "change"),
                "indexes": [
                    models.Index(fields=["lane", "due_at", "id"], name="statekit_job_due"),
                    models.Index(fields=["object_id", "run", "position"], name="statekit_job_row"),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("unique_key",), name="statekit_job_unique")
                ],
            },
        ),
    ]
