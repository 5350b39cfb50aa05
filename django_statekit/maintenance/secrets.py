"""Removing the secrets that processes of release 0.1.0 leave in the jobs that they finish."""

from typing import Any

from django.db import router, transaction
from django.db.models import Q

from django_statekit.db.querysets import CHUNK, pages
from django_statekit.lifecycle.phases import JobState
from django_statekit.lifecycle.redaction import without_secrets
from django_statekit.tables import Job


def remove_secrets_after_migrate(using: str, apps: Any = None, **kwargs: Any) -> None:
    """After every `migrate`, since old workers may outlive the first. `flush` gives no `apps`."""
    is_migrated = apps is not None and "job" in apps.all_models[Job._meta.app_label]
    if not (is_migrated and router.allow_migrate_model(using, Job)):
        return
    jobs = apps.get_model(Job._meta.label)._base_manager.using(using).order_by("id")
    finished = jobs.filter(status__in=Job.FINISHED)
    holds_secret = Q(data__icontains="$secret") | Q(result__icontains="$secret")
    # One page is locked at a time, so that senders and workers carry on.
    for ids in pages(finished.filter(holds_secret), ["id"], size=CHUNK):
        with transaction.atomic(using=using):
            page = list(finished.filter(id__in=[job_id for (job_id,) in ids]).select_for_update())
            for job in page:
                state = JobState(job.kind, job.status, job.lane, None, job.data, job.result)
                state = without_secrets(state._replace(last_error=job.last_error))
                job.data, job.result, job.last_error = state.data, state.result, state.last_error
            jobs.bulk_update(page, ["data", "result", "last_error"])
