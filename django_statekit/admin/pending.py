"""What a row is waiting for, as people read it: its jobs, children and deferred events."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from django.contrib.admin import AdminSite
from django.db import router
from django.db.models import F, Model, Q
from django.http import HttpRequest
from django.utils.http import urlencode
from django.utils.translation import gettext as _

from django_statekit.charts.errors import ChartError, Stranded
from django_statekit.facade import (
    Relation,
    machine_by_label,
    paused_names,
    relation_of,
    write_database,
)
from django_statekit.lifecycle.functions import Missing, find_function
from django_statekit.lifecycle.rules import STEP_RETRY
from django_statekit.machine import Machine
from django_statekit.models import Handle
from django_statekit.tables import Job

from . import formatting, labels
from .job_progress import needs_attention
from .pages import admin_url

_JOBS, _CHILDREN = 20, 10


class Link(NamedTuple):
    text: str
    url: str
    note: str = ""


@dataclass
class Work:
    id: str
    title: str
    status: str
    url: str = ""
    time: str = ""
    is_trouble: bool = False
    notes: list[str] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    error: str = ""  # in full, for developers


def job_status(machine: Machine, job: Job, now: datetime) -> str:
    """Where an unfinished job stands, with the error that held it up."""
    error = formatting.error_words(job.last_error)
    said = {"error": error, "attempts": job.attempts}
    if job.status == Job.Status.PARKED:
        return _("On hold until the code can run it: %(error)s") % said
    if job.status == Job.Status.FAILED:
        if job.attempts < 2 or job.step_failures:
            return _("Failed: %(error)s") % said
        return _("Failed after %(attempts)d attempts: %(error)s") % said
    if job.step_failures:
        return _retrying(job.step_failures + 1, STEP_RETRY.attempts, error)
    if job.status == Job.Status.WAITING:
        return _("Waiting for earlier work")
    if job.status == Job.Status.LIMITED:
        return _("Waiting for its turn under the limit “%s”") % ", ".join(job.limits)
    is_running = job.status == Job.Status.RUNNING
    if job.lane == Job.Lane.CALLS and job.attempts > is_running:
        return _retrying(job.attempts + (not is_running), _most_attempts(machine, job), error)
    if is_running:
        return _("Running")
    wait = (job.due_since - now).total_seconds() if job.due_since else 0
    if job.kind == Job.Kind.TIMER:
        return _in(wait)
    if job.lane == Job.Lane.STEPS:
        return _("Finishing")
    return _("Starts %s") % _in(wait)


def _in(seconds: float) -> str:
    return _("in %s") % formatting.duration(max(seconds, 1)) if seconds > 0 else _("now")


def _retrying(attempt: int, most: int, error: str) -> str:
    said = {"attempt": min(attempt, most), "most": most, "error": error}
    return _("Retrying, attempt %(attempt)d of %(most)d: %(error)s") % said


def _most_attempts(machine: Machine, job: Job) -> int:
    if job.kind == Job.Kind.MESSAGE:
        return STEP_RETRY.attempts
    try:
        return find_function(machine, job.name, job.state).retry.attempts
    except Missing:
        return job.attempts + 1


class PendingList:
    """Other rows are named and linked only if their own admin lets the user view them."""

    def __init__(
        self, site: AdminSite, request: HttpRequest, handle: Handle, now: datetime
    ) -> None:
        self.site, self.request, self.handle, self.now = site, request, handle, now
        self.machine, self.db = handle.machine, write_database(handle.instance)
        # Trouble comes first, so that a long queue cannot hide it.
        order = ("-attempts", "-step_failures", F("due_at").asc(nulls_first=True), "id")
        self.jobs = list(handle.jobs().order_by(*order)[:_JOBS])
        self.unlisted = handle.jobs().count() - _JOBS if len(self.jobs) == _JOBS else 0
        self.recipients = self._recipients()
        self.items = [*map(self._job, self.jobs), *self._deferred()]

    def _job(self, job: Job) -> Work:
        title = labels.job_label(self.machine, job.kind, job.name)
        work = Work(job.id.hex, title, job_status(self.machine, job, self.now))
        work.is_trouble = needs_attention(job, self.now)
        if self._admin_of(Job):
            work.url = admin_url(self.site, Job, "change", job.pk)
        if job.status == Job.Status.PENDING and job.due_since:
            work.time = formatting.moment(job.due_since)
        if job.step_failures or job.attempts > bool(job.token) or job.status == Job.Status.FAILED:
            work.error = job.last_error
        work.notes += self._notes(job, work)
        if job.kind == Job.Kind.MESSAGE:
            self._add_recipient(job, work)
        if job.status == Job.Status.LIMITED:
            self._add_limit(job, work)
        if job.kind == Job.Kind.JOIN:
            with suppress(KeyError, ChartError):  # The job is then parked, and says why.
                self._add_children(job, work)
        return work

    def _notes(self, job: Job, work: Work) -> Iterator[str]:
        call = self.machine.chart.invocations.get(job.name)
        is_known = job.effect in (Job.Effect.DONE, Job.Effect.LATE)
        if job.kind == Job.Kind.COMPENSATION:
            text = _("“%s” went through.") if is_known else _("“%s” may have gone through.")
            yield text % labels.job_label(self.machine, Job.Kind.INVOCATION, job.name)
        elif job.kind == Job.Kind.INVOCATION and job.effect:
            yield _("It went through.") if is_known else _("It may have gone through already.")
        if call and job.kind == Job.Kind.INVOCATION and job.abandoned and job.token:
            yield _("It is no longer wanted.")
            if job.data["compensates"]:
                yield _("If it goes through, “%s” follows.") % labels.compensation_label(call)
        if job.due_since is None or job.status == Job.Status.PARKED:
            return
        wait = (job.due_since - self.now).total_seconds()
        if work.is_trouble:
            yield _("%s overdue. Is a worker running?") % formatting.duration(-wait)
        elif work.error and job.status == Job.Status.PENDING and wait > 0:
            yield _("Next attempt %s.") % _in(wait)

    @cached_property
    def _paused(self) -> set[str]:
        return paused_names(self.db)

    def _add_limit(self, job: Job, work: Work) -> None:
        if paused := sorted(self._paused.intersection(job.limits)):
            work.status = _("Paused, with every call under the limit “%s”") % ", ".join(paused)
        if work.url:
            query = urlencode({"show": "limited", "database": self.db})
            url = f"{admin_url(self.site, Job, 'changelist')}?{query}"
            work.links.append(Link(_("All jobs that wait on a limit"), url))

    def _recipients(self) -> dict[tuple[str, str], Link]:
        """Of the messages, by machine and key, with one query for each kind of row."""
        groups = defaultdict(list)
        for job in self.jobs:
            if job.kind == Job.Kind.MESSAGE:
                data = job.data
                groups[data["machine"], data["model"], data["database"]].append(data["row"])
        found = {}
        for (machine, model, db), keys in groups.items():
            if bound := machine_by_label(machine):
                chosen = Q((f"{bound.model._meta.pk.attname}__in", keys))
                for row, url in self._viewable([bound.subclass(model), bound.model], db, chosen):
                    found[machine, bound.object_id(row)] = Link(str(row), url)
        return found

    def _add_recipient(self, job: Job, work: Work) -> None:
        data = job.data
        if target := machine_by_label(data["machine"]):
            said = {
                "event": labels.event_label(target.machine, data["event"]),
                "row": target.model._meta.verbose_name,
            }
            work.title = _("Send “%(event)s” to %(row)s") % said
        if link := self.recipients.get((data["machine"], data["row"])):
            work.links.append(link)

    def _add_children(self, job: Job, work: Work) -> None:
        relation = relation_of(self.handle.bound, self.machine.chart.joins[job.name])
        counts = relation.count_by_state(relation.children(self.db, self.handle.instance))
        closed = [value for value in counts if not relation.is_open(value)]
        if waiting := counts.total() - sum(counts[value] for value in closed):
            if not work.error:
                said = {"waiting": waiting, "all": counts.total()}
                work.status, work.time = _("Waiting for %(waiting)d of %(all)d") % said, ""
            work.notes.append(formatting.tally(relation.child.machine, counts))
            work.links += self._open_children(relation, closed)

    def _open_children(self, relation: Relation, closed: list[str]) -> Iterator[Link]:
        model, child, key = relation.model, relation.child, relation.foreign_key
        parent = key.target_field.value_from_object(self.handle.instance)
        lookup = {f"{key.name}__{key.target_field.name}__exact": parent}
        chosen = Q(**lookup) & ~Q((f"{child.name}__in", closed))
        for row, url in self._viewable([model], self.db, chosen, _CHILDREN):
            yield Link(str(row), url, child.machine.label(Handle(child, row).value))
        if self._admin_of(model):
            url = f"{admin_url(self.site, model, 'changelist')}?{urlencode(lookup)}"
            yield Link(_("All its %s") % model._meta.verbose_name_plural, url)

    def _deferred(self) -> Iterator[Work]:
        with suppress(Stranded):
            for number, waiting in enumerate(self.handle.deferred()):
                title = labels.event_label(self.machine, waiting.event)
                work = Work(f"deferred-{number}", title, _("Deferred until a state can take it"))
                work.time = formatting.moment(waiting.created_at)
                if waiting.actor:
                    work.notes.append(_("Sent by %s.") % waiting.actor.label)
                if waiting.reason:
                    work.notes.append(f"“{formatting.first_line(waiting.reason)}”")
                yield work

    def _admin_of(self, model: type[Model]) -> Any:
        """None unless the user may view its list."""
        admin = self.site.get_model_admin(model) if self.site.is_registered(model) else None
        return admin if admin and admin.has_view_or_change_permission(self.request) else None

    def _viewable(
        self, models: list[type[Model]], db: str, chosen: Q, most: int = _JOBS
    ) -> Iterator[tuple[Model, str]]:
        """The chosen rows and their pages, through the first of the models that has an admin."""
        if not (admin := next(filter(None, map(self._admin_of, models)), None)):
            return
        rows = admin.get_queryset(self.request)
        if db != router.db_for_write(admin.model):
            rows = rows.using(db)
        for row in rows.filter(chosen).order_by("pk")[:most]:
            if admin.has_view_or_change_permission(self.request, row):
                yield row, admin_url(self.site, admin.model, "change", row.pk)
