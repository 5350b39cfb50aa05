"""Counts that stop early, so that a list of a million rows opens as fast as a short one."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.contrib.admin.views.main import PAGE_VAR
from django.core.paginator import Paginator
from django.db.models import Count, QuerySet
from django.forms import Media
from django.http import HttpRequest, HttpResponse

from django_statekit.presentation import whole_number

from . import formatting, pages

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
    _Paginator = Paginator[Any]
else:
    _ModelAdmin, _Paginator = object, Paginator

CAP = 10_000
_MOST_ROWS = 2**62  # A database refuses a larger limit.


class CappedCount(int):
    """A count that stopped one past its limit. It reads "10,000+"."""

    is_capped = True

    def __str__(self) -> str:
        return f"{formatting.number(self - 1)}+"


def count_up_to(rows: QuerySet[Any], limit: int) -> int:
    count = rows.order_by()[: limit + 1].count()
    return CappedCount(count) if count > limit else count


def total(counts: list[int]) -> int:
    return next((count for count in counts if isinstance(count, CappedCount)), sum(counts))


def count_values(rows: QuerySet[Any], column: str) -> list[tuple[Any, int]]:
    return list(rows.values_list(column).annotate(statekit=Count("*")))


def count_values_up_to_cap(rows: QuerySet[Any], column: str) -> Iterator[tuple[Any, int]]:
    """Counts `CAP` rows of the column's index at a time, and skips the rest of a common value."""
    if rows.model._meta.get_field(column).null:
        yield None, count_up_to(rows.filter(**{column: None}), CAP)
        rows = rows.filter(**{f"{column}__isnull": False})
    ahead = rows
    while edge := list(ahead.order_by(column).values_list(column, flat=True)[CAP : CAP + 1]):
        yield from count_values(ahead.filter(**{f"{column}__lt": edge[0]}), column)
        yield edge[0], count_up_to(rows.filter(**{column: edge[0]}), CAP)
        ahead = rows.filter(**{f"{column}__gt": edge[0]})
    yield from count_values(ahead, column)


class _CappedPaginator(_Paginator):
    object_list: Any
    limit = CAP

    @cached_property
    def count(self) -> int:
        return count_up_to(self.object_list, self.limit)


class CappedCountMixin(_ModelAdmin):
    """Counts up to `CAP` rows past the current page, so that paging still reaches every row."""

    show_full_result_count = False

    @property
    def media(self) -> Media:
        return super().media + pages.STYLES

    def get_paginator(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        usual = super().get_paginator(request, *args, **kwargs)
        if type(usual) is not Paginator:
            return usual  # The project has its own.
        capped = _CappedPaginator(usual.object_list, usual.per_page, usual.orphans)
        # Autocomplete pages through here too, under another name.
        page = whole_number(request.GET.get(PAGE_VAR) or request.GET.get("page", "")) or 1
        ahead = max(CAP, usual.per_page, self.list_max_show_all)
        capped.limit = min((page - 1) * usual.per_page + ahead, _MOST_ROWS)
        return capped

    def changelist_view(
        self, request: HttpRequest, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        response = super().changelist_view(request, extra_context)
        if "cl" in (getattr(response, "context_data", None) or ()):
            pages.extend(response, "change_list")
        return response
