"""Running calls outside any lock: claim a job, call its function, store the outcome, apply it."""

from collections.abc import Callable, Iterable

from django.db import Error

from django_statekit.lifecycle import rules
from django_statekit.logs import log_error
from django_statekit.middleware import Failed, Outcome
from django_statekit.rows import job_changes
from django_statekit.rows.pending_writes import Wake
from django_statekit.tables import Job

from . import ordering
from .claims import Claim, claim_job
from .databases import reset_if_broken
from .run_steps import Candidate, run_steps
from .wakeups import next_tick, wake


def run_calls(db: str, candidates: Iterable[Candidate], should_stop: Callable[[], bool]) -> int:
    """Returns how many it dealt with. The others are busy, or another worker has taken them."""
    done = 0
    for candidate in candidates:
        if should_stop():
            break
        claim = claim_job(db, candidate.id)
        done += bool(claim)
        if not isinstance(claim, Claim):
            continue
        has_step = store_outcome(db, claim, claim.function.run(claim.call))
        ordering.release_next(db, claim.job)
        if has_step and not run_steps(db, [candidate]):
            # The row is busy, so the outcome stays on its job for now.
            wake(db, [Wake(Job.Lane.STEPS.value, "", next_tick(db))])
    return done


def store_outcome(db: str, claim: Claim, outcome: Outcome) -> bool:
    """Says whether the job's row now has a step to take, which is left to the caller."""
    try:
        return _store_outcome(db, claim, outcome)
    except Error:
        # The connection may have been lost during a long call. The outcome is worth a retry.
        reset_if_broken(db)
        return _store_outcome(db, claim, outcome)


def _store_outcome(db: str, claim: Claim, outcome: Outcome) -> bool:
    with job_changes.locked_jobs(db, [claim.job.id], "wait") as (writes, found, now):
        if not found:
            return False
        job = found[0]
        is_in_time = job.token == claim.job.token
        if is_in_time and isinstance(outcome, Failed):
            log_error(f"The {job} failed on attempt {job.attempts}", outcome.error)
        state = rules.end_attempt(job.state, now, claim.job.state, outcome)
        has_step = is_in_time and state.lane == Job.Lane.STEPS
        job_changes.store(writes, job, state, wake=not has_step)
        return has_step
