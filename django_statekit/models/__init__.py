"""What a project's models use."""

from importlib.util import find_spec

from django_statekit.jobs.manual_actions import JobRefused, discard_job, retry_job
from django_statekit.rows.bulk import BulkResult
from django_statekit.tables import Actor, Entry, Job

from .fields import StateDataField, StateField
from .handle import Handle
from .history import forget_actor
from .mixin import StateMachineMixin
from .queryset import StateQuerySet

if find_spec("django_filters"):
    from . import filtering

    filtering.register()

__all__ = [
    "Actor",
    "BulkResult",
    "Entry",
    "Handle",
    "Job",
    "JobRefused",
    "StateDataField",
    "StateField",
    "StateMachineMixin",
    "StateQuerySet",
    "discard_job",
    "forget_actor",
    "retry_job",
]
