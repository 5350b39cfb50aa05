from django.db import migrations, models


class Migration(migrations.Migration):
    # So that no table stays locked from one operation to the next.
    atomic = False

    dependencies = [("django_statekit", "0001_initial")]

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
                ],
                max_length=16,
                verbose_name="kind",
            ),
        ),
        migrations.AddField(
            model_name="entry",
            name="attempts",
            field=models.IntegerField(blank=True, null=True, verbose_name="attempts"),
        ),
    ]
