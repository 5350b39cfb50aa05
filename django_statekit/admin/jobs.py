"""Jobs across all machines, with retry and discard."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.contrib import admin, messages
from django.contrib.admin.views.main import ChangeList
from django.db import router
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.utils.html import format_html, format_html_join
from django.utils.http import urlencode
from django.utils.text import capfirst
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from django_statekit.charts.values import conceal, decode
from django_statekit.facade import (
    RETRIED,
    BoundMachine,
    JobRefused,
    access,
    clock,
    discard_job,
    is_served,
    machine_by_label,
    manual_entries,
    retry_job,
    run_of,
)
from django_statekit.forms import ReasonForm
from django_statekit.logs import log_error
from django_statekit.presentation import may_view
from django_statekit.tables import Entry, Job

from . import formatting, job_progress, labels, pages
from .bulk import BulkAction, BulkActionsMixin
from .counting import CappedCountMixin
from .job_filters import (
    ConditionFilter,
    DatabaseFilter,
    MachineFilter,
    job_databases,
    of_row_named,
)
from .selections import APPLIED, Outcome, Selection

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Job]
else:
    _ModelAdmin = admin.ModelAdmin


class _JobAction(BulkAction):
    allowed_permissions = ("operate",)
    operation: Any

    def form(self, data: QueryDict | None) -> ReasonForm:
        return ReasonForm(data)

    def marks(self, rows: QuerySet[Any], keys: Sequence[Any]) -> dict[str, str]:
        """A call keeps its id when it becomes its own compensation."""
        kinds = rows.filter(pk__in=keys).values_list("pk", "kind")
        return super().marks(rows, keys) | {str(key): kind for key, kind in kinds}

    def apply(
        self,
        admin: "JobAdmin",
        request: HttpRequest,
        form: ReasonForm,
        rows: QuerySet[Any],
        marks: dict[str, str],
    ) -> Iterator[tuple[Any, Outcome]]:
        jobs = list(rows.order_by("pk"))
        admin.mark_visible(request, jobs)
        for job in jobs:
            job.kind = marks[str(job.pk)]  # A discard checks this under the job's lock.
            yield job.pk, self._act_on(job, request, form.cleaned_data["reason"])

    def _act_on(self, job: Any, request: HttpRequest, reason: str) -> Outcome:
        if not job.is_visible:
            return Outcome("refused", gettext("You may not view its row."))
        try:
            self.operation(job, actor=request.user, reason=reason)
        except JobRefused as refusal:
            # Without the job's name, so that jobs refused alike are counted together.
            return Outcome("refused", str(refusal).replace(str(job), "job"))
        except Exception as error:
            log_error(f"Could not {self.__name__} the {job}", error)
            return Outcome("failed", formatting.failure(error))
        return APPLIED

    def describe(self, row: Job) -> tuple[str, str]:
        return _title(row), _badge(row)


class _Retry(_JobAction):
    __name__ = "retry"
    operation = staticmethod(retry_job)
    short_description = _("Retry selected jobs")
    title = button = _("Retry")
    note = _("Each gets a fresh set of attempts. A timer never fires early.")

    def summary(self, admin: Any, selection: Selection) -> str:
        count = selection.count("applied")
        return ngettext("%d job will be retried.", "%d jobs will be retried.", count) % count


class _Discard(_JobAction):
    __name__ = "discard"
    operation = staticmethod(discard_job)
    short_description = _("Discard selected jobs")
    title = button = _("Discard")
    note = _("A discarded job never runs, and its row stays in its state.")

    def summary(self, admin: Any, selection: Selection) -> str:
        count = selection.count("applied")
        return ngettext("%d job was discarded.", "%d jobs were discarded.", count) % count


class JobAdmin(BulkActionsMixin, CappedCountMixin, _ModelAdmin):
    """Errors and payloads are shown, and jobs acted on, only where the user may view the row."""

    list_display = ("job", "row", "condition", "error")
    list_filter = (DatabaseFilter, ConditionFilter, "kind", MachineFilter)
    search_fields = ("object_id",)
    search_help_text = _("Search for a row as it is shown here, or by its key.")
    fields = ("job", "row", "condition", "due", "by_hand", "queue", "payload", "traceback")
    readonly_fields = fields
    actions = (_Retry(), _Discard())
    ordering = ("-id",)
    show_facets = admin.ShowFacets.NEVER
    change_list_template = "statekit/admin/jobs.html"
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
        databases, chosen = job_databases(), request.GET.get("database", "")
        is_usable = chosen in databases and is_served(chosen)
        return super().get_queryset(request).using(chosen if is_usable else databases[0])

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Job], search_term: str
    ) -> tuple[QuerySet[Job], bool]:
        return queryset.filter(of_row_named(search_term)) if search_term else queryset, False

    def get_changelist_instance(self, request: HttpRequest) -> ChangeList:
        changelist: Any = super().get_changelist_instance(request)
        self.mark_visible(request, changelist.result_list)
        changelist.worker_notice = job_progress.worker_notice(changelist.result_list)
        # Django's links drop every filter, which here leads to "Needs attention".
        cleared = ["kind__exact", "machine"]
        changelist.clear_all_filters_qs = changelist.get_query_string({"show": "all"}, cleared)
        changelist.show_all_qs = changelist.get_query_string({"show": "all"}, [*cleared, "q"])
        changelist.full_result_count = changelist.result_count  # which hides Django's "Show all"
        return changelist  # type: ignore[no-any-return]

    def get_object(
        self, request: HttpRequest, object_id: str, from_field: str | None = None
    ) -> Job | None:
        if not (job_id := _as_uuid(object_id)):
            return None
        for db in filter(is_served, job_databases()):
            job: Any = self.get_queryset(request).using(db).filter(pk=job_id).first()
            entries = manual_entries(db, job_id, job)
            if job := job or job_progress.removed_job(job_id, entries):
                vars(job)["manual_entries"] = entries
                self.mark_visible(request, [job])
                return job
        return None

    def _get_obj_does_not_exist_redirect(
        self, request: HttpRequest, opts: Any, object_id: str
    ) -> HttpResponse:
        text = gettext(
            "That job has ended and is no longer kept. Its row's timeline says what happened."
        )
        if not _as_uuid(object_id):
            text = gettext("There is no such job.")
        self.message_user(request, text, messages.INFO)
        return HttpResponseRedirect(pages.admin_url(self.admin_site, Job, "changelist"))

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        job = context["original"]
        is_open = job.status not in Job.FINISHED and job.is_visible
        context.update(
            job=job,
            title=_title(job),
            original=_title(job),  # for the breadcrumbs
            subtitle=None,
            may_operate=is_open and self.has_operate_permission(request),
            worker_notice=job_progress.worker_notice([job]),
            # Its buttons post to the list's actions, so the list must hold the job.
            selection=urlencode({"show": "all", "database": job._state.db}),
        )
        return super().render_change_form(request, context, *args, **kwargs)

    def mark_visible(self, request: HttpRequest, jobs: Iterable[Any]) -> None:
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
        return _label(job)

    @admin.display(description=_("row"), ordering="machine")
    def row(self, job: Any) -> str:
        name = _row_name(job)
        return format_html('<a href="{}">{}</a>', job.row_url, name) if job.row_url else name

    @admin.display(description=_("status"), ordering="due_at")
    def condition(self, job: Job) -> str:
        details = " ".join(job_progress.details(job, clock.estimate(str(job._state.db))))
        return format_html('{} <div class="statekit-quiet">{}</div>', _badge(job), details)

    @admin.display(description=_("due"))
    def due(self, job: Job) -> str:
        if job.due_at and job.status == Job.Status.PENDING:
            return formatting.moment(job.due_at)
        return self.get_empty_value_display()

    @admin.display(description=_("last error"))
    def error(self, job: Any) -> str:
        return self._private(job, job_progress.error_of(job))

    @admin.display(description=_("last error"))
    def traceback(self, job: Any) -> str:
        text = job.last_error and format_html('<pre class="statekit-text">{}</pre>', job.last_error)
        if text and job_progress.has_succeeded(job):
            markup = "<details><summary>{}</summary>{}</details>"
            text = format_html(markup, gettext("From an earlier attempt"), text)
        return self._private(job, text or job_progress.error_of(job))

    @admin.display(description=_("payload"))
    def payload(self, job: Any) -> str:
        facts = formatting.facts(decode(conceal(job.data.get("payload"))))
        return self._private(job, _lines(": ".join(filter(None, fact)) for fact in facts))

    @admin.display(description=_("by hand"))
    def by_hand(self, job: Any) -> str:
        return self._private(job, _lines(map(_manual_action, job.manual_entries)))

    def _private(self, job: Any, text: str) -> str:
        if not job.is_visible:
            return gettext("Hidden: you may not view its row.")
        return text or self.get_empty_value_display()


def _as_uuid(text: str) -> UUID | None:
    with suppress(ValueError):
        return UUID(text)
    return None


def _lines(texts: Iterable[str]) -> str:
    return format_html_join("", "<div>{}</div>", ((text,) for text in texts))


def _manual_action(entry: Entry) -> str:
    parts = [gettext("Retried") if entry.event == RETRIED else gettext("Discarded")]
    parts += [entry.actor_label, formatting.moment(entry.created_at)]
    return " · ".join(filter(None, [*parts, entry.reason and f"“{entry.reason}”"]))


def _label(job: Job) -> str:
    bound = machine_by_label(job.machine)
    label = labels.job_label(bound.machine if bound else None, job.kind, job.name)
    if job.kind == Job.Kind.TIMER and label != gettext("Timer"):
        return gettext("Timer: %s") % label
    return label


def _row_name(job: Job) -> str:
    if bound := machine_by_label(job.machine):
        return f"{capfirst(bound.subclass(job.model)._meta.verbose_name)} {job.object_id}"
    return f"{job.machine} {job.object_id}"


def _title(job: Job) -> str:
    return f"{_label(job)} ({_row_name(job)})"


def _badge(job: Job) -> str:
    text, tone = job_progress.condition(job, clock.estimate(str(job._state.db)))
    return format_html('<span class="statekit-badge {}">{}</span>', tone, text)
