"""Finding the rows of a bulk event in one query, where that finds what `get_object` would."""

from collections import UserDict, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.core.exceptions import FieldDoesNotExist, PermissionDenied, ValidationError
from django.db.models import Model, QuerySet
from django.http import Http404
from rest_framework.exceptions import APIException
from rest_framework.generics import GenericAPIView


class _WatchedKwargs(UserDict[str, Any]):
    def __init__(self, kwargs: dict[str, Any]) -> None:
        super().__init__(kwargs)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)


def find_together(view: GenericAPIView[Any], ids: Sequence[str]) -> dict[str, Model | None]:
    """Each id's row, or None if it has none. An id that is left out needs `get_object`."""
    is_stock = getattr(view.get_object, "__func__", None) is GenericAPIView.get_object
    if not is_stock or (rows := _rows_for_any_id(view, ids[0])) is None:
        return {}
    meta = rows.model._meta
    try:
        field = meta.pk if view.lookup_field == "pk" else meta.get_field(view.lookup_field)
    except FieldDoesNotExist:
        return {}  # It follows a relation, or names a lookup or an annotation.
    if field not in meta.concrete_fields:
        return {}
    values = _parse(field, ids)
    found = defaultdict(list)
    for row in rows.filter(**{f"{view.lookup_field}__in": values.values()}):
        found[field.value_from_object(row)].append(row)
    # Text that equals no row's may still match one by the database's collation.
    exact = (given for given, value in values.items() if isinstance(value, int | UUID))
    missing = [given for given in exact if not found[values[given]]]
    matched = {given: found[value][0] for given, value in values.items() if len(found[value]) == 1}
    return dict.fromkeys(missing) | matched


def _rows_for_any_id(view: GenericAPIView[Any], some_id: str) -> QuerySet[Any] | None:
    """The view's rows, unless they depend on the id in the address."""
    from_url, name = view.kwargs, view.lookup_url_kwarg or view.lookup_field
    view.kwargs = watched = _WatchedKwargs({**from_url, name: some_id})
    try:
        rows = view.filter_queryset(view.get_queryset())
    except (APIException, Http404, PermissionDenied):
        return None  # `get_object` will raise it for each row.
    finally:
        view.kwargs = from_url
    return rows if isinstance(rows, QuerySet) and name not in watched.read else None


def _parse(field: Any, ids: Sequence[str]) -> dict[str, Any]:
    while field.is_relation:
        field = field.target_field
    values = {}
    for given in (given for given in ids if "\0" not in given):
        with suppress(ValidationError):
            value = field.to_python(given)
            field.run_validators(value)  # A database refuses an integer that is out of range.
            values[given] = value
    return values
