"""Running due jobs one by one on the caller's thread.

Virtual time and eager Celery work this way, since another thread could not see into a test's
transaction. Workers use `worker_process`, which takes the same steps on threads.
"""

from collections.abc import Collection
from datetime import datetime

from django.db import Error
from django.db.models import Q

from django_statekit.db.querysets import CHUNK
from django_statekit.db.transaction import reset_if_broken
from django_statekit.tables import Job

from . import due, limits
from .claims import Claim, Claimer
from .due import DueJobs, jobs_of
from .outcomes import Ended, store_outcomes
from .run_steps import StepTaker, run_steps

_ROUNDS = 1000


def run_due(db: str, steps: bool = True, queues: Collection[str] | None = None) -> int:
    """Run everything that is due, and what that makes due. Returns how many jobs were run."""
    total = 0
    for _ in range(_ROUNDS):
        if not (done := run_round(db, steps, queues)):
            break
        total += done
    return total


def run_round(db: str, steps: bool = True, queues: Collection[str] | None = None) -> int:
    """Run what is due now, timers first."""
    return (run_due_steps(db) if steps else 0) + run_due_calls(db, queues)


def _backlog(jobs: DueJobs) -> int:
    """A round does no more than this, so that it ends even if jobs keep making others due."""
    is_in_line = Q(status__in=(Job.Status.WAITING, Job.Status.LIMITED))
    own = jobs_of(jobs.db, jobs.lane).filter(queue__in={share.queue for share in jobs.shares})
    return own.filter(Q(due_at__lte=jobs.now()) | is_in_line).count()


def run_due_steps(db: str) -> int:
    (jobs := DueJobs(db, Job.Lane.STEPS)).look()
    taker, done, left = StepTaker(db), 0, _backlog(jobs) if jobs.shares else 0
    while jobs.shares and left > 0:
        taken = taker.take(jobs.shares[0], jobs.now())
        jobs.end_turn(has_more=taken.has_more)
        done += run_steps(db, taken.steps) + taken.failed
        left -= len(taken.steps) + taken.failed
    return done


def run_due_calls(db: str, queues: Collection[str] | None = None) -> int:
    (jobs := DueJobs(db, Job.Lane.CALLS)).look(queues)
    if jobs.has_due_limits:
        limits.release_due(db, jobs.now())
        jobs.look(queues)
    claimer, done, left = Claimer(db), 0, _backlog(jobs) if jobs.shares else 0
    look_at = 0
    while jobs.shares and done < left:
        claimed = claimer.claim(jobs.shares[0], jobs.now(), 1, look_at)
        jobs.end_turn(has_more=bool(claimed.seen))
        look_at = CHUNK if claimed.held else 0
        done += claimed.held or min(claimed.seen, 1)
        run_steps(db, claimed.steps)
        for claim in claimed.calls:
            _run_call(db, claim)
    return done


def _run_call(db: str, claim: Claim) -> None:
    ended = [Ended(claim, claim.function.run(claim.call))]
    try:
        stored = store_outcomes(db, ended, "wait")
    except Error:
        # The connection may have been lost during a long call.
        reset_if_broken(db)
        stored = store_outcomes(db, ended, "wait")
    limits.release(db, claim.buckets)
    run_steps(db, stored.steps)


def next_due(db: str) -> datetime | None:
    """When there is next something to do, leaving out the jobs that are only looked at again."""
    times = [*(due.next_due(db, lane) for lane in Job.Lane.values), limits.next_release(db)]
    return min(filter(None, times), default=None)
