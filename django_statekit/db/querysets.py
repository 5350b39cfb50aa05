"""Querysets that bypass managers, and paging through them with no cursor held open."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from django.db import router
from django.db.models import Model, Q, QuerySet

CHUNK = 500  # rows locked in one transaction
PAGE = 2000  # rows read in one query

T = TypeVar("T")


def all_rows(model: type[Model], db: str) -> QuerySet[Any]:
    """Not through a manager: a project's may filter, join or annotate."""
    return QuerySet(model, using=db)


def write_database(instance: Model) -> str:
    return router.db_for_write(type(instance), instance=instance)


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + CHUNK] for start in range(0, len(items), CHUNK))


def pages(
    rows: QuerySet[Any], key: Sequence[str], *columns: Any, size: int = 0
) -> Iterator[list[Any]]:
    """Tuples of the key's columns and then `columns`, in order of a unique, indexed key."""
    size = size or PAGE
    rest = rows = _ascending(rows, *key).values_list(*key, *columns)
    while page := list(rest[:size]):
        yield page
        if len(page) < size:
            return
        last = dict(zip(key, page[-1], strict=False))
        later = Q(**{f"{key[-1]}__gt": last[key[-1]]})
        for name in reversed(key[:-1]):
            # The first half is what lets the index skip to the place.
            later = Q(**{f"{name}__gte": last[name]}) & (Q(**{f"{name}__gt": last[name]}) | later)
        rest = rows.filter(later)


def key_chunks(rows: QuerySet[Any], key: str = "pk") -> Iterator[Sequence[Any]]:
    """The queryset's keys in order, each once. Rows added while this runs are not chased."""
    last = _ascending(rows, key).values_list(key, flat=True).last()
    for page in () if last is None else pages(rows.filter(**{f"{key}__lte": last}), [key]):
        yield from chunks(list(dict.fromkeys(found for (found,) in page)))


def _ascending(rows: QuerySet[Any], *key: str) -> QuerySet[Any]:
    rows = rows.order_by(*key)
    rows.query.standard_ordering = True  # order_by() does not undo reverse()
    return rows
