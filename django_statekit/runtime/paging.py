"""Reading a table of any size a page at a time, with no cursor held open between pages."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.db.models import Q, QuerySet

PAGE = 2000


def pages(rows: QuerySet[Any], key: Sequence[str], *columns: Any) -> Iterator[list[Any]]:
    """Tuples of the key's columns and then `columns`, in order of a unique, indexed key."""
    rest = rows = rows.order_by(*key).values_list(*key, *columns)
    while page := list(rest[:PAGE]):
        yield page
        if len(page) < PAGE:
            return
        last = dict(zip(key, page[-1], strict=False))
        later = Q(**{f"{key[-1]}__gt": last[key[-1]]})
        for name in reversed(key[:-1]):
            # The first half is what lets the index skip to the place.
            later = Q(**{f"{name}__gte": last[name]}) & (Q(**{f"{name}__gt": last[name]}) | later)
        rest = rows.filter(later)
