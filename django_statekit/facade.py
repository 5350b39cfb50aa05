"""All that pages, REST and sockets use of rows and jobs, beyond `models`."""

from .db import clock
from .db.querysets import all_rows, chunks, for_writing, key_chunks, write_database
from .db.transaction import check_deferred_constraints
from .jobs.databases import candidate_databases, is_served
from .jobs.limits import paused_names
from .jobs.manual_actions import (
    RETRIED,
    JobRefused,
    discard_job,
    job_id_of,
    manual_entries,
    retry_job,
)
from .jobs.sweeps import last_heartbeat
from .lifecycle.steps import DISCARDED
from .maintenance.doctor import stuck
from .rows import access
from .rows.assignments import assigned_events, assigned_to
from .rows.bound_machine import (
    BoundMachine,
    all_machines,
    machine_by_label,
    machine_of,
    machines_of,
    machines_on,
)
from .rows.bulk import send_in_chunks
from .rows.child_relations import Relation, relation_of
from .rows.locked_row import lock_keys
from .rows.send import REASON_LENGTH, SendRequest, fire_overdue_timers
from .rows.state_data import entry_time, own_data, run_of
from .rows.third_party_fields import field_pairs
from .rows.waiting import outside_transaction, wait_for_calls

__all__ = [
    "DISCARDED",
    "REASON_LENGTH",
    "RETRIED",
    "BoundMachine",
    "JobRefused",
    "Relation",
    "SendRequest",
    "access",
    "all_machines",
    "all_rows",
    "assigned_events",
    "assigned_to",
    "candidate_databases",
    "check_deferred_constraints",
    "chunks",
    "clock",
    "discard_job",
    "entry_time",
    "field_pairs",
    "fire_overdue_timers",
    "for_writing",
    "is_served",
    "job_id_of",
    "key_chunks",
    "last_heartbeat",
    "lock_keys",
    "machine_by_label",
    "machine_of",
    "machines_of",
    "machines_on",
    "manual_entries",
    "outside_transaction",
    "own_data",
    "paused_names",
    "relation_of",
    "retry_job",
    "run_of",
    "send_in_chunks",
    "stuck",
    "wait_for_calls",
    "write_database",
]
