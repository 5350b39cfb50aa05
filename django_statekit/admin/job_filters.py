"""Finding jobs: the filters and the search of their list."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import SEARCH_VAR, ChangeList
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from django_statekit.facade import (
    BoundMachine,
    all_machines,
    candidate_databases,
    clock,
    is_served,
    machines_of,
    stuck,
)
from django_statekit.tables import Job

from .job_progress import GRACE


class _FilterWithDefault(admin.SimpleListFilter):
    """A filter that applies even when no choice is made."""

    def default(self) -> str:
        return self.lookup_choices[0][0]

    def value(self) -> str:
        return super().value() or self.default()

    def choices(self, changelist: ChangeList) -> Iterator[Any]:
        return iter([*super().choices(changelist)][1:])


class DatabaseFilter(_FilterWithDefault):
    title = _("database")
    parameter_name = "database"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(db, db) for db in job_databases()]

    def has_output(self) -> bool:
        return len(self.lookup_choices) > 1

    def queryset(self, request: HttpRequest, queryset: QuerySet[Job]) -> QuerySet[Job]:
        db = self.value()
        if db not in job_databases():
            raise IncorrectLookupParameters
        return queryset.using(db) if db == queryset.db or is_served(db) else queryset.none()


class ConditionFilter(_FilterWithDefault):
    title = _("condition")
    parameter_name = "show"

    def default(self) -> str:
        return "all" if self.request.GET.get(SEARCH_VAR) else "trouble"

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
        ways = stuck(clock.estimate(queryset.db), GRACE)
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
        return [(bound.label, _machine_name(bound)) for bound in all_machines()]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Job]) -> QuerySet[Job]:
        return queryset.filter(machine=self.value()) if self.value() else queryset


def _machine_name(bound: BoundMachine) -> str:
    name = str(capfirst(bound.model._meta.verbose_name))
    return name if len(machines_of(bound.model)) == 1 else f"{name}: {bound.field.verbose_name}"


def job_databases() -> list[str]:
    return candidate_databases() or ["default"]


def of_row_named(text: str) -> Q:
    """The jobs of a row, by its key alone or as the list shows it: "Order 297"."""
    text = text.strip()
    found = Q(object_id__in={text, text.removeprefix("#")})
    for model in apps.get_models():
        name = f"{model._meta.verbose_name} "
        if text[: len(name)].casefold() == name.casefold():
            key = text[len(name) :].strip()
            labels = [bound.label for bound in machines_of(model)]
            found |= Q(machine__in=labels, object_id__in={key, key.removeprefix("#")})
    label, _space, key = text.partition(" ")  # as the row of a machine that is gone is shown
    return found | Q(machine=label, object_id=key)
