"""django-cacheops and django-cachalot: reading past them, and telling them of compiled writes."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from django.core.exceptions import FullResultSet
from django.db.models import Model, QuerySet
from django.db.models.functions import Now
from django.db.models.lookups import IsNull

Rows = TypeVar("Rows", bound=QuerySet[Any])


def _has_cachalot() -> bool:
    return "cachalot.monkey_patch" in sys.modules


def _has_cacheops() -> bool:
    return hasattr(QuerySet, "nocache")


class _AlwaysTrue(IsNull):
    """Adds no SQL."""

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        raise FullResultSet


def uncached(rows: Rows) -> Rows:
    """These rows, and any queryset made from them, always come from the database."""
    if _has_cachalot():
        # It has no switch for one queryset, but never caches a query that depends on the time.
        rows = rows.filter(_AlwaysTrue(Now(), False))
    if _has_cacheops():
        rows = rows.all().nocache()  # type: ignore[attr-defined]
    return rows


def invalidate_tables(db: str, models: Iterable[type[Model]]) -> None:
    """For cachalot, which can be told not to look at raw SQL."""
    if _has_cachalot() and (written := set(models)):
        from cachalot.api import invalidate
        from cachalot.settings import cachalot_settings

        invalidate(*written, db_alias=db, cache_alias=cachalot_settings.CACHALOT_CACHE)


def invalidate_row(db: str, instance: Model, before: dict[str, Any]) -> None:
    """For cacheops, which goes by a row's values. `before` has the earlier ones that differ."""
    if not _has_cacheops():
        return
    from cacheops.invalidation import get_obj_dict, invalidate_dict
    from cacheops.utils import family_has_profile

    concrete: Any = instance._meta.concrete_model
    for model in filter(family_has_profile, (concrete, *concrete._meta.all_parents)):
        values = get_obj_dict(model, instance)
        invalidate_dict(model, values, using=db)
        if (earlier := {name: before.get(name, values[name]) for name in values}) != values:
            invalidate_dict(model, earlier, using=db)
