"""All that the admin, REST and sockets use of rows and jobs, beyond `models`."""

from .db import clock
from .db.querysets import all_rows, key_chunks, write_database
from .jobs.databases import candidate_databases, is_served
from .jobs.manual_actions import DISCARDED, RETRIED, JobRefused, discard_job, retry_job
from .maintenance.doctor import stuck
from .rows import access
from .rows.access import public_events
from .rows.bound_machine import (
    BoundMachine,
    all_machines,
    machine_by_label,
    machine_of,
    machines_of,
)
from .rows.bulk import BulkResult, send_to_all
from .rows.locked_row import LockedRow, run_or_queue
from .rows.send import REASON_LENGTH, SendRequest
from .rows.state_data import entered_key, own_data
from .rows.timers_and_results import catch_up

__all__ = [
    "DISCARDED",
    "REASON_LENGTH",
    "RETRIED",
    "BoundMachine",
    "BulkResult",
    "JobRefused",
    "LockedRow",
    "SendRequest",
    "access",
    "all_machines",
    "all_rows",
    "candidate_databases",
    "catch_up",
    "clock",
    "discard_job",
    "entered_key",
    "is_served",
    "key_chunks",
    "machine_by_label",
    "machine_of",
    "machines_of",
    "own_data",
    "public_events",
    "retry_job",
    "run_or_queue",
    "send_to_all",
    "stuck",
    "write_database",
]
