from typing import Any

from django.db import migrations, models, transaction

from django_statekit.lifecycle.phases import JobState
from django_statekit.lifecycle.redaction import without_secrets


def remove_secrets_from_finished_jobs(apps: Any, schema_editor: Any) -> None:
    """Locks one page of finished jobs at a time, so that senders and workers carry on."""
    db = schema_editor.connection.alias
    jobs = apps.get_model("django_statekit", "Job")._base_manager.using(db).order_by("id")
    finished = jobs.filter(status__in=["applied", "abandoned"])
    holds_secret = models.Q(data__icontains="$secret") | models.Q(result__icontains="$secret")
    rest = finished
    while ids := list(rest.filter(holds_secret).values_list("id", flat=True)[:500]):
        with transaction.atomic(using=db):
            page = list(finished.filter(id__in=ids).select_for_update())
            for job in page:
                state = JobState(job.kind, job.status, job.lane, None, job.data, job.result)
                state = without_secrets(state._replace(last_error=job.last_error))
                job.data, job.result, job.last_error = state.data, state.result, state.last_error
            jobs.bulk_update(page, ["data", "result", "last_error"])
        rest = finished.filter(id__gt=ids[-1])


class Migration(migrations.Migration):
    # The slow part comes first and can be repeated, so an interrupted run can be started again.
    atomic = False

    dependencies = [("django_statekit", "0001_initial")]

    operations = [
        migrations.RunPython(
            remove_secrets_from_finished_jobs,
            migrations.RunPython.noop,
            hints={"model_name": "job"},
        ),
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
