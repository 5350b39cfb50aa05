"""What each thing that can happen to a job does to it. Every function returns its new state.

A job's `result` has these keys:

    value         what an attempt at the invocation returned
    error         the payload for `on_error`
    undoing       the effect as it was known when the compensation's latest attempt began
    compensation  the payload of the history entry for its compensation, or for its having none
    first         true once nothing is ahead of an output or message
"""

from datetime import datetime, timedelta
from typing import Any

from django_statekit.middleware import DuplicateJob, Failed, Outcome, Postponed, Succeeded
from django_statekit.retry import Exponential, Permanent, Retry

from .phases import FINISHED, Effect, JobState, Kind, Phase, move
from .redaction import error_payload, error_text, without_secrets

# For steps and messages, which fail through a bug or a deadlock: about eight minutes in all.
STEP_RETRY = Retry(attempts=10, backoff=Exponential(1, cap=300))
# While a step runs, its locks keep other workers away. This covers only the time until it has them.
STEP_LEASE = timedelta(seconds=5)
# Few tries for a step that no savepoint can undo: it fails its batch, and any `send` that fires it.
STEP_STRIKES = 3


class LeaseExpired(Exception):
    """An attempt did not report back before its lease ended: its worker died, or it timed out."""


class StepLost(Exception):
    """A step killed its worker, or hung."""


class Undeliverable(Permanent):
    """A message's row refused it, or is gone."""


def lease_error(job: JobState) -> LeaseExpired:
    return LeaseExpired(
        f"Attempt {job.attempts} did not report back: it ran past its timeout, or its worker died."
    )


def duplicate_error(name: str) -> DuplicateJob:
    return DuplicateJob(f'Another live job has the unique key of "{name}".')


def begin_attempt(
    job: JobState, now: datetime, retry: Retry, timeout: timedelta, token: str
) -> JobState:
    """The attempt is counted now, so that a call which kills its worker runs out of attempts."""
    if job.attempts >= retry.attempts:
        return give_up(job, now, lease_error(job))
    if job.kind == Kind.COMPENSATION:
        job = _with_result(job, undoing=job.effect)
    return move(
        job,
        "claim",
        attempts=job.attempts + 1,
        token=token,
        due_at=now + timeout,
        started_at=job.started_at or now,
    )


def expire_lease(job: JobState, now: datetime, *, has_crashed: bool = False) -> JobState:
    """The next attempt is due at once, since this one has already waited out its lease."""
    job = _may_have_happened(job)._replace(last_error=error_text(job, lease_error(job)))
    if job.kind == Kind.INVOCATION and job.abandoned:
        return _compensate_or_close(job, now)
    return move(
        job, "lose lease", due_at=now, strikes=(job.strikes or 0) + 1 if has_crashed else None
    )


def end_attempt(job: JobState, now: datetime, claimed: JobState, outcome: Outcome) -> JobState:
    """`claimed` is the job as `begin_attempt` returned it for this attempt."""
    if job.token != claimed.token:
        return _end_late_attempt(job, now, claimed, outcome)
    job = _note_outcome(job, outcome)
    if job.kind == Kind.INVOCATION and job.abandoned:
        return _compensate_or_close(job, now)
    if isinstance(outcome, Failed):
        return give_up(job, now, outcome.error)
    if not isinstance(outcome, Succeeded):
        return move(job, "back off", due_at=now + outcome.delay)
    if job.kind == Kind.INVOCATION:
        return move(job, "report", due_at=now)
    if job.kind == Kind.COMPENSATION:
        return move(_with_result(job, compensation={"outcome": "succeeded"}), "report", due_at=now)
    return move(job, "deliver")


def _note_outcome(job: JobState, outcome: Outcome) -> JobState:
    if isinstance(outcome, Succeeded):
        if job.kind != Kind.INVOCATION:
            return job
        return _with_result(job, value=outcome.value)._replace(effect=Effect.DONE)
    if outcome.uncertain:
        job = _may_have_happened(job)
    if isinstance(outcome, Postponed):
        return job._replace(attempts=job.attempts - 1)
    return job._replace(last_error=error_text(job, outcome.error))


def _end_late_attempt(
    job: JobState, now: datetime, claimed: JobState, outcome: Outcome
) -> JobState:
    """An attempt that lost its lease is never applied, but it may need undoing."""
    if claimed.kind != Kind.INVOCATION or job.phase is Phase.APPLIED:
        return job
    if job.effect in (Effect.DONE, Effect.LATE):
        return job  # It had the same key as the attempt whose success is already known.
    if isinstance(outcome, Succeeded):
        job = _with_result(job, value=outcome.value)._replace(effect=Effect.LATE)
    elif not outcome.uncertain:
        return job
    # A compensation that has begun may have come before there was anything to undo.
    job = _with_result(job, undoing=None)
    if job.phase is not Phase.ABANDONED:
        return job
    if job.data["compensates"]:
        # A finished job has lost its secrets, but the attempt still holds them.
        job = job._replace(data=claimed.data)
    return _compensate_or_close(job, now)


def give_up(job: JobState, now: datetime, error: Exception) -> JobState:
    """No attempt will follow."""
    if isinstance(error, Undeliverable):
        return move(job, "give up", effect=Effect.REFUSED, last_error=str(error))
    job = job._replace(last_error=error_text(job, error))
    payload = error_payload(job, error)
    if job.kind == Kind.INVOCATION:
        if job.effect:
            payload["uncertain"] = True
        return move(_with_result(job, error=payload), "report", due_at=now)
    if job.kind == Kind.COMPENSATION:
        payload = {"outcome": "failed", **payload}
        return move(_with_result(job, compensation=payload), "report", due_at=now)
    return move(job, "give up")


def outcome_offered(job: JobState, now: datetime, *, taken: bool, chart_undoes: bool) -> JobState:
    """The chart has had an invocation's outcome. `taken` says whether a transition took it."""
    if job.effect == Effect.DONE:
        return without_secrets(move(job, "apply"))
    if not taken:
        return move(job, "leave failed")
    if not job.effect:
        return without_secrets(move(job, "apply"))
    if job.effect == Effect.UNKNOWN and (chart_undoes or not job.data["compensates"]):
        return _close(job._replace(abandoned=True))
    return abandon(job, now)


def compensation_recorded(job: JobState, now: datetime) -> JobState:
    """History now says how the compensation ended."""
    if job.result["compensation"]["outcome"] == "failed":
        return move(job, "leave failed")
    if job.result.get("undoing") != job.effect:
        return _compensate_or_close(job, now)  # A late attempt has ended since it began.
    return _close(job)


def keep_effect(job: JobState) -> JobState:
    """The chart wants what this invocation did, so no end of an attempt is compensated."""
    return job._replace(data=job.data | {"compensates": False})


def abandon(job: JobState, now: datetime, *, keep: bool = False) -> JobState:
    """An invocation's state has been left. If it is running, the rest waits for that to end."""
    if job.kind != Kind.INVOCATION or job.phase in FINISHED:
        return job
    if keep:
        job = keep_effect(job)
    job = job._replace(abandoned=True)
    return job if job.phase is Phase.RUNNING else _compensate_or_close(job, now)


def _compensate_or_close(job: JobState, now: datetime) -> JobState:
    if not job.effect:
        return _close(job)
    if not job.data["compensates"]:
        return _record_kept_effect(job, now)
    job = job._replace(attempts=0, step_failures=0, started_at=None, unique_key=None)
    return move(job, "compensate", kind=Kind.COMPENSATION, due_at=now, last_error="")


def _record_kept_effect(job: JobState, now: datetime) -> JobState:
    """Nothing undoes the call, so history says once that it took effect, or may have."""
    payload = {"outcome": "unknown" if job.effect == Effect.UNKNOWN else "succeeded"}
    if job.result.get("compensation") == payload:
        return _close(job)
    job = _with_result(job, compensation=payload)
    return move(job, "record", due_at=now, step_failures=0, unique_key=None)


def _close(job: JobState) -> JobState:
    return without_secrets(move(job, "close"))


def wait_for_children(job: JobState, next_look: datetime) -> JobState:
    """A join has found an open child."""
    return move(job, "wait", due_at=next_look, step_failures=0, last_error="")


def lost(job: JobState) -> JobState:
    """The job stands in for one that was not restored with its row."""
    error = "The row was restored without this job. Retry it to call again with the same key."
    return move(job, "fail", effect=Effect.UNKNOWN, last_error=error)


def release_as_first(job: JobState, now: datetime) -> JobState:
    return move(_with_result(job, first=True), "release", due_at=now)


def is_known_first(job: JobState) -> bool:
    return "first" in job.result


def take_step(job: JobState, now: datetime) -> JobState:
    """The strike is counted now, and goes when the job next moves. One that stays shows a crash."""
    ready_at, strikes = min(job.ready_at or job.due_at or now, now), (job.strikes or 0) + 1
    return move(job, "take", due_at=now + STEP_LEASE, ready_at=ready_at, strikes=strikes)


def hand_back_step(job: JobState, now: datetime) -> JobState:
    """Its row is busy. The longer that has lasted, the later it is tried again."""
    ready_at, strikes = job.ready_at or now, max((job.strikes or 0) - 1, 0)
    wait = timedelta(seconds=min(max((now - ready_at).total_seconds() / 4, 0.02), 2))
    return move(job, "hand back", due_at=now + wait, ready_at=ready_at, strikes=strikes)


def step_lost(job: JobState, why: str) -> JobState:
    job = job._replace(last_error=error_text(job, StepLost(why)))
    return move(job, "fail", step_failures=job.step_failures + 1)


def step_raised(
    job: JobState, now: datetime, error: Exception, *, at_commit: bool = False
) -> JobState:
    failures = job.step_failures + 1
    job = job._replace(step_failures=failures, last_error=error_text(job, error))
    if job.kind == Kind.TIMER:
        job = job._replace(attempts=failures)
    delay = STEP_RETRY.decide(error, failures, timedelta(0))
    if isinstance(delay, timedelta) and not (at_commit and failures >= STEP_STRIKES):
        return move(job, "put off", due_at=now + delay)
    return move(job, "fail")


def release_raised(job: JobState, error: Exception) -> JobState:
    """A deferred event is not retried by itself, since later events have overtaken it."""
    return move(job, "fail", step_failures=1, last_error=error_text(job, error))


def retry(job: JobState, now: datetime) -> JobState:
    """An operator gives the job a fresh set of attempts. A call that has ended is not repeated."""
    due, is_call = now, job.lane == "calls"
    if job.kind == Kind.TIMER and job.phase is Phase.STEP_DUE and not job.step_failures:
        due = max(now, job.ready_at or job.due_at or now)  # A timer never fires early.
    if job.status == "pending":
        # It keeps its place in line, and stays overdue until a worker takes it.
        due = min(due, job.ready_at or job.due_at or due)
    if is_call or job.kind == Kind.TIMER:
        job = job._replace(attempts=0, started_at=None)
    if is_call and job.kind == Kind.INVOCATION:
        job = job._replace(unique_key=job.data.get("unique_key"))
    if job.effect == Effect.REFUSED:
        job = job._replace(effect=Effect.NONE, result={})
    return move(job, "retry", due_at=due, step_failures=0)


def discard(job: JobState, now: datetime) -> JobState:
    """The job is no longer wanted. What an invocation may have done is still compensated."""
    if job.kind == Kind.INVOCATION:
        return abandon(job, now)
    return _close(job) if job.kind == Kind.COMPENSATION else move(job, "delete")


def _may_have_happened(job: JobState) -> JobState:
    is_news = job.kind == Kind.INVOCATION and not job.effect
    return job._replace(effect=Effect.UNKNOWN) if is_news else job


def _with_result(job: JobState, **parts: Any) -> JobState:
    return job._replace(result=job.result | parts)
