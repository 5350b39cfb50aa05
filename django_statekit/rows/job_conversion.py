"""Jobs that code from before or after a migration has made."""

from collections.abc import Mapping

from django_statekit.changes.base import Data, StoredJob
from django_statekit.changes.log import APPLIED
from django_statekit.lifecycle.functions import Missing
from django_statekit.tables import Job

from .bound_machine import machine_by_label
from .pending_writes import PendingWrites

RENAMED = "It was renamed by a migration that this process lacks."


def chart_of(kind: str, machine: str, data: Data) -> str:
    """The label of the machine whose changes apply to a job. A message follows its receiver."""
    return str(data["machine"]) if kind == Job.Kind.MESSAGE else machine


def convert_job(writes: PendingWrites, job: Job) -> None:
    """Apply the changes that the job has not had. Call with it locked."""
    bound = machine_by_label(chart_of(job.kind, job.machine, job.data))
    if bound and job.data.get(APPLIED, "") != bound.changes.mark:
        stored = StoredJob(job.kind, job.name, job.data)
        if (converted := bound.changes.job(stored)) is not stored:
            writes.change_job(job, name=converted.name, data=converted.data)


def require_same_name(job: Job, awaited: Mapping[str, str]) -> None:
    """`awaited` is the row's jobs by name. Newer code may have converted the row first."""
    if awaited.get(job.name) != job.id.hex and job.id.hex in awaited.values():
        raise Missing(RENAMED)


def prepare_call(writes: PendingWrites, job: Job) -> None:
    """Call with the job locked, before looking for its function."""
    convert_job(writes, job)
    bound = APPLIED in job.data and machine_by_label(chart_of(job.kind, job.machine, job.data))
    if bound and bound.changes.would_misread(job.data):
        raise Missing("Its arguments were converted by a migration that this process lacks.")
