from django.db import migrations, models

from django_statekit.columns import UTCField


class Migration(migrations.Migration):
    dependencies = [("django_statekit", "0003_entry_columns")]

    operations = [
        migrations.AlterField(
            model_name="job",
            name="kind",
            field=models.CharField(
                choices=[
                    ("timer", "timer"),
                    ("invocation", "invocation"),
                    ("compensation", "compensation"),
                    ("output", "output"),
                    ("message", "message"),
                    ("join", "join"),
                    ("notice", "notice"),
                    ("event", "deferred event"),
                ],
                max_length=16,
                verbose_name="kind",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="status",
            field=models.CharField(
                choices=[
                    ("pending", "pending"),
                    ("running", "running"),
                    ("waiting", "waiting its turn"),
                    ("limited", "waiting on a limit"),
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
        migrations.AddField(
            model_name="job", name="ready_at", field=UTCField(blank=True, null=True)
        ),
        migrations.AddField(
            model_name="job", name="strikes", field=models.IntegerField(blank=True, null=True)
        ),
        migrations.AddField(
            model_name="job",
            name="limit_key",
            field=models.CharField(blank=True, max_length=64, null=True),
        ),
    ]
