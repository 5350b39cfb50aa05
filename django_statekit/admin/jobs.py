"""Jobs across all machines, with retry and discard."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import ValidationError
from django.db import router
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.http import urlencode
from django.utils.text import capfirst
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from django_statekit.charts.values import conceal, decode
from django_statekit.facade import (
    BoundMachine,
    JobRefused,
    access,
    all_machines,
    candidate_databases,
    clock,
    discard_job,
    is_served,
    key_chunks,
    machine_by_label,
    retry_job,
    run_of,
    stuck,
)
from django_statekit.forms import ReasonForm
from django_statekit.presentation import may_view
from django_statekit.tables import Job

from . import formatting, pages
from .bulk import SkippedRows
from .counting import CappedCountMixin

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Job]
else:
    _ModelAdmin = admin.ModelAdmin

# A job that is only just due is on its way to a worker.
_GRACE = timedelta(minutes=1)
_STUCK = (Job.Status.FAILED, Job.Status.PARKED)


def needs_attention(job: Job, now: datetime) -> bool:
    return job.status in _STUCK or bool(job.due_since and job.due_since < now - _GRACE)


class _FilterWithDefault(admin.SimpleListFilter):
    """A filter whose first choice applies when none is made."""

    def value(self) -> str:
        return super().value() or self.lookup_choices[0][0]

    def choices(self, changelist: ChangeList) -> Iterator[Any]:
        return iter([*super().choices(changelist)][1:])


class DatabaseFilter(_FilterWithDefault):
    title = _("database")
    parameter_name = "database"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(db, db) for db in _databases()]

    def has_output(self) -> bool:
        return len(self.lookup_choices) > 1

    def queryset(self, request: HttpRequest, queryset: QuerySet[Job]) -> QuerySet[Job]:
        db = self.value()
        if db not in _databases():
            raise IncorrectLookupParameters
        return queryset.using(db) if db == queryset.db or is_served(db) else queryset.none()


class ConditionFilter(_FilterWithDefault):
    title = _("condition")
    parameter_name = "show"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [
            ("trouble", _("Needs attention")),
            ("failed", _("Failed")),
            ("parked", _("Parked")),
            ("overdue", _("Overdue")),
            ("retrying", _("Retrying")),
            ("limited", _("Waiting on a limit")),
            ("unfinished", _("Unfinished")),
            ("all", _("All")),
        ]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Job]) -> QuerySet[Job]:
        ways = stuck(clock.estimate(queryset.db), _GRACE)
        conditions = {
            **ways,
            "trouble": ways["failed"] | ways["parked"] | ways["overdue"],
            "retrying": Q(status=Job.Status.PENDING) & ~Q(last_error=""),
            "limited": Q(status=Job.Status.LIMITED, limit_key__isnull=False),
            "unfinished": ~Q(status__in=Job.FINISHED),
            "all": Q(),
        }
        if self.value() not in conditions:
            raise IncorrectLookupParameters
        return queryset.filter(conditions[self.value()])


class MachineFilter(admin.SimpleListFilter):
    title = _("machine")
    parameter_name = "machine"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(bound.label, bound.label) for bound in all_machines()]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Job]) -> QuerySet[Job]:
        return queryset.filter(machine=self.value()) if self.value() else queryset


def _databases() -> list[str]:
    return candidate_databases() or ["default"]


class JobAdmin(CappedCountMixin, _ModelAdmin):
    """Errors and payloads are shown, and jobs acted on, only where the user may view the row."""

    list_display = ("job", "row", "condition", "due", "attempts", "error")
    list_filter = (DatabaseFilter, ConditionFilter, "kind", MachineFilter)
    search_fields = ("object_id__exact",)
    search_help_text = _("Search by the key of a row.")
    fields = ("job", "row", "condition", "due", "attempts", "queue", "payload", "traceback")
    readonly_fields = fields
    actions = ("retry", "discard")
    ordering = ("-id",)
    show_facets = admin.ShowFacets.NEVER
    change_form_template = "statekit/admin/job.html"

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Job | None = None) -> bool:
        return False

    has_delete_permission = has_change_permission

    def has_operate_permission(self, request: HttpRequest) -> bool:
        return access.has_permission(request.user, access.model_permission(Job, "change"))

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        # Django allows any column, and a filter on hidden text would reveal it.
        return lookup in ("database", "show", "kind__exact", "machine") and "\0" not in value

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        return super().get_queryset(request).using(_databases()[0])

    def get_changelist_instance(self, request: HttpRequest) -> ChangeList:
        changelist = super().get_changelist_instance(request)
        self._mark_visible(request, changelist.result_list)
        return changelist

    def get_object(
        self, request: HttpRequest, object_id: str, from_field: str | None = None
    ) -> Job | None:
        for db in filter(is_served, _databases()):
            with suppress(Job.DoesNotExist, ValidationError):
                job = self.get_queryset(request).using(db).get(pk=object_id)
                self._mark_visible(request, [job])
                return job
        return None

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        job = context["original"]
        is_open = job.status not in Job.FINISHED and job.is_visible
        context["may_operate"] = is_open and self.has_operate_permission(request)
        # Its buttons post to the list's actions, so the list must hold the job.
        is_listed = needs_attention(job, clock.estimate(job._state.db))
        selection = {"show": "trouble" if is_listed else "unfinished", "database": job._state.db}
        context["selection"] = urlencode(selection)
        return super().render_change_form(request, context, *args, **kwargs)

    def _mark_visible(self, request: HttpRequest, jobs: Iterable[Any]) -> None:
        """Sets `is_visible` and `row_url` on each job, with one query for each kind of row."""
        groups = defaultdict(list)
        for job in jobs:
            # Only a superuser sees the jobs of a row or a machine that is gone.
            job.is_visible, job.row_url = getattr(request.user, "is_superuser", False), ""
            groups[job.machine, job.model].append(job)
        for (machine, model), group in groups.items():
            if bound := machine_by_label(machine):
                self._mark_group(request, bound, model, group)

    def _mark_group(
        self, request: HttpRequest, bound: BoundMachine, label: str, jobs: list[Any]
    ) -> None:
        site, model = self.admin_site, bound.subclass(label)
        registered = next(filter(site.is_registered, (model, bound.model)), None)
        if registered is None:
            is_visible = may_view(request.user, model)
            for job in jobs:
                job.is_visible = is_visible
            return
        row_admin = site.get_model_admin(registered)
        keys = {f"{bound.model._meta.pk.attname}__in": {job.object_id for job in jobs}}
        rows = row_admin.get_queryset(request).filter(**keys)
        if (db := jobs[0]._state.db) != router.db_for_write(registered):
            rows = rows.using(db)
        # Matched by run, since a new row may have reused the primary key.
        urls = {
            run_of(bound, row): pages.admin_url(site, registered, "change", row.pk)
            for row in rows
            if row_admin.has_view_or_change_permission(request, row)
        }
        for job in jobs:
            if job.run in urls:
                job.is_visible, job.row_url = True, urls[job.run]

    @admin.display(description=_("job"), ordering="name")
    def job(self, job: Job) -> str:
        return f"{job.get_kind_display().capitalize()}: {formatting.job_name(job)}"

    @admin.display(description=_("row"), ordering="machine")
    def row(self, job: Any) -> str:
        name = f"{job.machine} {job.object_id}"
        if bound := machine_by_label(job.machine):
            name = f"{capfirst(bound.subclass(job.model)._meta.verbose_name)} {job.object_id}"
        return format_html('<a href="{}">{}</a>', job.row_url, name) if job.row_url else name

    @admin.display(description=_("status"), ordering="status")
    def condition(self, job: Job) -> str:
        kind = "done" if job.status in Job.FINISHED else "active"
        if needs_attention(job, clock.estimate(str(job._state.db))):
            kind = "trouble"
        markup = '<span class="statekit-badge {}">{}</span>'
        return format_html(markup, kind, job.get_status_display())

    @admin.display(description=_("due"), ordering="due_at")
    def due(self, job: Job) -> str:
        now = clock.estimate(str(job._state.db))
        return formatting.job_due(job, now) or self.get_empty_value_display()

    @admin.display(description=_("last error"))
    def error(self, job: Any) -> str:
        return self._private(job, formatting.first_line(job.last_error), "{}")

    @admin.display(description=_("last error"))
    def traceback(self, job: Any) -> str:
        return self._private(job, job.last_error, '<pre class="statekit-text">{}</pre>')

    @admin.display(description=_("payload"))
    def payload(self, job: Any) -> str:
        stored = job.data.get("payload")
        text = "" if stored is None else formatting.as_json(decode(conceal(stored)))
        return self._private(job, text, '<pre class="statekit-text">{}</pre>')

    def _private(self, job: Any, text: str, markup: str) -> str:
        if not job.is_visible:
            return gettext("Hidden: you may not view its row.")
        return format_html(markup, text) if text else self.get_empty_value_display()

    @admin.action(description=_("Retry selected jobs"), permissions=["operate"])
    def retry(self, request: HttpRequest, jobs: QuerySet[Job]) -> HttpResponse | None:
        return self._confirm_and_apply(
            request,
            jobs,
            retry_job,
            lambda count: ngettext("%d job will be retried.", "%d jobs will be retried.", count),
            action="retry",
            title=gettext("Retry"),
            note=gettext("Each gets a fresh set of attempts. A timer never fires early."),
        )

    @admin.action(description=_("Discard selected jobs"), permissions=["operate"])
    def discard(self, request: HttpRequest, jobs: QuerySet[Job]) -> HttpResponse | None:
        return self._confirm_and_apply(
            request,
            jobs,
            discard_job,
            lambda count: ngettext("%d job was discarded.", "%d jobs were discarded.", count),
            action="discard",
            title=gettext("Discard"),
            note=gettext("A discarded job never runs, and its row stays in its state."),
        )

    def _confirm_and_apply(
        self,
        request: HttpRequest,
        jobs: QuerySet[Job],
        operation: Callable[..., None],
        summary: Callable[[int], str],
        **context: str,
    ) -> HttpResponse | None:
        form = ReasonForm(request.POST if pages.CONFIRMED in request.POST else None)
        if not form.is_valid():
            return pages.confirmation(self, request, form, jobs, button=context["title"], **context)
        done, skipped = 0, SkippedRows()
        for keys in key_chunks(jobs):
            chunk: list[Any] = list(jobs.filter(pk__in=keys))
            self._mark_visible(request, chunk)
            for job in chunk:
                if not job.is_visible:
                    skipped.add(job.pk, gettext("You may not view their rows."))
                    continue
                try:
                    operation(job, actor=request.user, reason=form.cleaned_data["reason"])
                except JobRefused as refusal:
                    skipped.add(job.pk, str(refusal))
                else:
                    done += 1
        level = messages.SUCCESS if done else messages.WARNING
        self.message_user(request, summary(done) % done, level)
        skipped.report(self, request)
        return None
