"""Where a job stands or how it ended, as people read it."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.db.models import F, Q
from django.utils.text import capfirst
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_statekit.conf import options
from django_statekit.facade import (
    DISCARDED,
    RETRIED,
    all_rows,
    clock,
    job_id_of,
    last_heartbeat,
    machine_by_label,
)
from django_statekit.models import Handle
from django_statekit.tables import Entry, Job

from . import formatting, labels

# A job that is only just due is on its way to a worker.
GRACE = timedelta(minutes=1)
_STUCK = (Job.Status.FAILED, Job.Status.PARKED)
_REMOVED = "removed"  # in the `result` of a stand-in, how the job ended


def needs_attention(job: Job, now: datetime) -> bool:
    return job.status in _STUCK or _is_overdue(job, now)


def _is_overdue(job: Job, now: datetime) -> bool:
    return bool(job.due_since and job.due_since < now - GRACE)


def has_succeeded(job: Job) -> bool:
    return job.status in Job.FINISHED and _ending(job) == "succeeded"


def error_of(job: Job) -> str:
    """The error that still matters: the job's own, or else that of the call which it undoes."""
    if job.last_error and not has_succeeded(job):
        return formatting.error_words(job.last_error)
    if job.kind == Job.Kind.COMPENSATION and (error := job.result.get("error")):
        return formatting.error_words(f"{error['type']}: {error['message']}")
    return ""


def _ending(job: Job) -> str:
    if _REMOVED in job.result:
        return str(job.result[_REMOVED])
    if job.kind == Job.Kind.COMPENSATION:
        return str(job.result.get("compensation", {}).get("outcome", "ended"))
    if job.kind != Job.Kind.INVOCATION:
        return "ended"
    if job.effect in (Job.Effect.DONE, Job.Effect.LATE):
        return "succeeded"
    if job.effect:
        return "unknown"
    return "failed" if job.status == Job.Status.APPLIED else "cancelled"


def condition(job: Job, now: datetime) -> tuple[str, str]:
    """The text and the tone of its badge. Neither reveals anything of the job's row."""
    if job.status in Job.FINISHED:
        endings = {
            "succeeded": _("Succeeded"),
            "failed": _("Failed, closed"),
            "unknown": _("May have succeeded"),
            "cancelled": _("Cancelled"),
            "discarded": _("Discarded"),
            "ended": _("Ended"),
        }
        return endings[_ending(job)], "done"
    text = capfirst(job.get_status_display())
    if job.status not in _STUCK and _is_overdue(job, now):
        text = _("Overdue")
    elif job.status == Job.Status.PENDING and job.last_error and job.effect != Job.Effect.DONE:
        text = _("Retrying")
    elif (job.kind, job.status) == (Job.Kind.JOIN, Job.Status.WAITING):
        text = _("Waiting for children")
    return text, "trouble" if needs_attention(job, now) else "active"


def details(job: Job, now: datetime) -> Iterator[str]:
    if job.attempts:
        yield ngettext("%d attempt.", "%d attempts.", job.attempts) % job.attempts
    if job.status == Job.Status.APPLIED and _ending(job) == "failed":
        yield _("Its row has dealt with the failure.")
    if job.kind == Job.Kind.INVOCATION and job.abandoned and has_succeeded(job):
        yield _("Its row had moved on, and nothing undoes it.")
    if job.kind == Job.Kind.COMPENSATION:
        bound = machine_by_label(job.machine)
        call = labels.job_label(bound.machine if bound else None, Job.Kind.INVOCATION, job.name)
        text = _("It undoes “%s”, which was no longer wanted.")
        if "error" in job.result:
            text = _("“%s” failed. This undoes whatever it may have done.")
        yield text % call
    if job.status == Job.Status.LIMITED and job.limits:
        yield _("It starts when %s allows.") % ", ".join(f"“{name}”" for name in job.limits)
    if job.due_since is None or job.status in _STUCK:
        return
    wait = (job.due_since - now).total_seconds()
    if _is_overdue(job, now):
        yield _("No worker has taken it for %s.") % formatting.duration(-wait)
    elif job.status == Job.Status.PENDING:
        yield _("Due in %s.") % formatting.duration(wait) if wait >= 1 else _("Due now.")


def worker_notice(jobs: Iterable[Job]) -> str:
    """Why some of these jobs are overdue, if any are. They are all on one database."""
    late = (job for job in jobs if _is_overdue(job, clock.estimate(str(job._state.db))))
    if not (job := next(late, None)):
        return ""
    db = str(job._state.db)
    last, patience = last_heartbeat(db), timedelta(seconds=3 * options().SWEEP_INTERVAL)
    if last and clock.estimate(db) - last < max(patience, GRACE):
        return _(
            "Work is overdue, though a worker is running. The workers may be behind, or none may "
            "serve its queue. Retrying will not help."
        )
    advice = _("Retrying will not help: ask a developer to start the workers and their schedule.")
    problem = _("No worker is running.")
    if last:
        problem = _("No worker is running: the last was seen on %s.") % formatting.moment(last)
    return f"{problem} {advice}"


def removed_job(job_id: UUID, entries: Sequence[Entry]) -> Job | None:
    """A stand-in for a job that was removed when it ended, made from its retries and discard."""
    if not entries:
        return None
    last = entries[-1]
    job = Job(id=job_id, machine=last.machine, object_id=last.object_id, run=last.run)
    job.kind, job.name = _kind_and_name(last)
    job.status = Job.Status.APPLIED
    job.result, job._state.db = {_REMOVED: _ending_after(last)}, last._state.db
    return job


def _kind_and_name(manual: Entry) -> tuple[str, str]:
    payload: Any = manual.payload
    return payload["kind"], payload["name"]


def _ending_after(last: Entry) -> str:
    """How a job that is gone must have ended, given the last thing done to it by hand."""
    if last.event == DISCARDED:
        return "discarded"
    kind, name = _kind_and_name(last)
    if kind in (Job.Kind.OUTPUT, Job.Kind.MESSAGE):
        return "succeeded"  # Only that removes one. A failed one stays.
    bound = machine_by_label(last.machine)
    if not (timer := bound and bound.machine.chart.timers.get(name)):
        return "ended"
    later = all_rows(Entry, str(last._state.db)).filter(
        Q(event=timer.event) | ~Q(source=F("target")),
        object_id=last.object_id,
        run=last.run,
        version__gt=last.version,
    )
    following = later.order_by("version").values_list("event", flat=True).first()
    return "succeeded" if following == timer.event else "ended"


def after_retries(handle: Handle, entries: Sequence[Entry]) -> dict[int, str]:
    """What came of each retry among a row's entries, by version."""
    retries = [entry for entry in entries if entry.event == RETRIED and job_id_of(entry)]
    if not retries:
        return {}
    since = min(entry.version for entry in retries)
    manual = handle.history().filter(event__in=(RETRIED, DISCARDED), version__gte=since)
    latest = {job_id_of(entry): entry.version for entry in manual}
    jobs = all_rows(Job, manual.db).in_bulk(list(map(job_id_of, retries)))
    return {
        entry.version: _after_retry(entry, jobs.get(job_id_of(entry)))
        if latest.get(job_id_of(entry)) == entry.version
        else _("That did not finish it.")
        for entry in retries
    }


def _after_retry(entry: Entry, job: Job | None) -> str:
    if job is None:
        ending = _ending_after(entry)
    elif job.kind != _kind_and_name(entry)[0]:
        ending = "ended"  # It has become its own compensation.
    elif job.status in Job.FINISHED:
        ending = _ending(job)
    elif job.status == Job.Status.FAILED:
        ending = "failed"
    else:
        return _("It has not finished yet.")
    texts = {"succeeded": _("It then succeeded."), "failed": _("It failed again.")}
    return texts.get(ending, _("It is no longer pending."))
