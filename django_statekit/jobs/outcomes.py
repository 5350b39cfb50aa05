"""What follows a claim: renewing leases while calls run, and storing how the attempts ended."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from django_statekit.db import select_sql
from django_statekit.db.querysets import all_rows, chunks
from django_statekit.lifecycle import rules
from django_statekit.lifecycle.phases import Phase, move
from django_statekit.logs import log_error
from django_statekit.middleware import Failed, Outcome, Retrying
from django_statekit.middleware.errors import StateLeft
from django_statekit.rows import job_changes
from django_statekit.rows.bound_machine import machine_by_label
from django_statekit.rows.pending_writes import PendingWrites
from django_statekit.tables import Job

from . import ordering
from .claims import Claim, expire_lease, lease_end
from .run_steps import TakenStep


class Ended(NamedTuple):
    claim: Claim
    outcome: Outcome | None  # None if the attempt has been given up for lost


@dataclass
class Stored:
    steps: list[TakenStep] = field(default_factory=list)  # results, which the caller applies
    busy: list[Ended] = field(default_factory=list)  # Another transaction holds their jobs.


def store_outcomes(db: str, ended: Sequence[Ended], lock: select_sql.Lock) -> Stored:
    """One transaction. It is safe to repeat if it is not known to have committed."""
    stored, done, rest = Stored(), [], []
    ids = list({each.claim.job.id for each in ended})
    with job_changes.locked_jobs(db, ids, lock) as (writes, found, now):
        jobs = {job.id: job for job in found}
        for each in ended:
            # A second attempt at the same job waits for the next transaction.
            if (job := jobs.pop(each.claim.job.id, None)) is None:
                rest.append(each)
                continue
            is_in_time = job.token == each.claim.job.token
            phase = _store(writes, job, each, now)
            if is_in_time and each.outcome and phase is Phase.STEP_DUE:
                stored.steps.append(TakenStep.of(job))
            elif is_in_time and (phase is Phase.DELETED or job.effect == Job.Effect.REFUSED):
                done.append(job)
        ordering.release_next(writes, done, now)
        if rest:
            missing = Job.objects.using(db).filter(id__in=[each.claim.job.id for each in rest])
            present = set(missing.values_list("id", flat=True))
            stored.busy = [each for each in rest if each.claim.job.id in present]
    return stored


def _store(writes: PendingWrites, job: Job, ended: Ended, now: datetime) -> Phase:
    is_in_time, outcome = job.token == ended.claim.job.token, ended.outcome
    if outcome is None:
        if is_in_time:
            expire_lease(writes, job, now, has_crashed=False)
        return job.state.phase
    if is_in_time and isinstance(outcome, Failed):
        log_error(f"The {job} failed on attempt {job.attempts}", outcome.error)
    elif is_in_time and isinstance(outcome, Retrying) and not isinstance(outcome.error, StateLeft):
        what = f"The {job} raised on attempt {job.attempts}, and will be retried"
        log_error(what, outcome.error, logging.WARNING)
    state = rules.end_attempt(job.state, now, ended.claim.job.state, outcome)
    has_step = is_in_time and state.phase is Phase.STEP_DUE
    if has_step:
        state = rules.take_step(state, now)
    job_changes.store(writes, job, state, wake=not has_step)
    return state.phase


def renew_leases(db: str, claims: Sequence[Claim]) -> set[UUID]:
    """Returns the jobs that were free. Another transaction holds the rest, or they are gone."""
    seen = set()
    for some in chunks(claims):
        by_token = {claim.job.token: claim for claim in some}
        ids = [claim.job.id for claim in some]
        with job_changes.locked_jobs(db, ids, "skip") as (writes, found, now):
            for job in found:
                seen.add(job.id)
                if claim := by_token.get(job.token):
                    due_at = lease_end(now, claim.call.deadline)
                    job_changes.store(writes, job, move(job.state, "renew", due_at=due_at))
    return seen


def no_longer_wanted(db: str, invocations: Sequence[Job]) -> Iterator[Job]:
    """The jobs whose state has been left, or whose row has been deleted."""
    by_machine = defaultdict(list)
    for job in invocations:
        by_machine[job.machine].append(job)
    for label, jobs in by_machine.items():
        bound = machine_by_label(label)
        assert bound
        for some in chunks(jobs):
            rows = all_rows(bound.model, db).filter(
                pk__in=[bound.key_from(j.object_id) for j in some]
            )
            stored = rows.values_list(bound.data_field.attname, flat=True)
            awaited = {
                job_id for data in stored for job_id in (data or {}).get("jobs", {}).values()
            }
            yield from (job for job in some if job.id.hex not in awaited)
