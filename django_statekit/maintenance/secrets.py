"""Removing the secrets that processes of release 0.1.0 leave in the jobs that they finish."""

from datetime import timedelta
from typing import Any

from django.db import connections, router, transaction
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Q

from django_statekit.db.querysets import CHUNK, pages
from django_statekit.lifecycle.phases import JobState
from django_statekit.lifecycle.redaction import without_secrets
from django_statekit.tables import Job

_UPGRADE = Job._meta.app_label, "0002_upgrade"
_LONGEST_DEPLOY = timedelta(days=7)


def _is_done(db: str, plan: Any) -> bool:
    """Whether an earlier `migrate` has cleaned up since the last old worker stopped."""
    records = MigrationRecorder(connections[db]).applied_migrations()
    just_applied = {(migration.app_label, migration.name) for migration, _ in plan}
    return _UPGRADE in records and any(
        record.applied - records[_UPGRADE].applied > _LONGEST_DEPLOY
        for key, record in records.items()
        if key not in just_applied
    )


def remove_secrets_after_migrate(using: str, apps: Any = None, **kwargs: Any) -> None:
    """More than once, since old workers may outlive the upgrade. `flush` gives no `apps`."""
    is_migrated = apps is not None and "job" in apps.all_models[Job._meta.app_label]
    if not (is_migrated and router.allow_migrate_model(using, Job)):
        return
    if _is_done(using, kwargs["plan"]):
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
