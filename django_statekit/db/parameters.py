"""How a column's values reach the database: as a parameter, or many in one."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import repeat
from operator import is_
from typing import Any
from uuid import UUID

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from pydantic_core import to_json

from django_statekit.columns import ValueField
from django_statekit.tables import Job

# The forms that a column's values take. `ONE` is also its own placeholder in the SQL.
ONE, ARRAY, SCALARS, DOCUMENTS = "%s", "array", "scalars", "documents"

# Fields that hand values of one type to the driver unchanged, and so need not be asked.
UNCHANGED: dict[type, type] = {
    models.CharField: str,
    models.TextField: str,
    models.FloatField: float,
    models.AutoField: int,
    models.BigAutoField: int,
    models.PositiveIntegerField: int,
    models.PositiveBigIntegerField: int,
}


class Column:
    """What a field needs on one database, worked out once."""

    def __init__(self, connection: BaseDatabaseWrapper, field: Any) -> None:
        is_postgresql = connection.vendor == "postgresql"
        self.field = field
        self.name = connection.ops.quote_name(field.column)
        self.is_json = isinstance(field, models.JSONField)
        # Only a state's data field has an owner. What the library stores is already plain JSON.
        is_ours = hasattr(field, "owner") or type(field) is ValueField or field.model is Job
        self.is_plain_json = is_postgresql and self.is_json and is_ours
        self.unchanged = UNCHANGED.get(type(field))
        if is_postgresql and type(field) is models.UUIDField:
            self.unchanged = UUID
        # A cast that kept the column's length would cut values short instead of failing.
        self.type, sized, _ = str(field.db_type(connection)).partition("(")
        if self.is_json:
            is_built_in = is_ours or type(field) is models.JSONField  # A subclass may encrypt.
        else:
            kind = (field.target_field if field.is_relation else field).get_internal_type()
            is_built_in = kind in connection.data_types and kind != "JSONField"
        is_cast_safe = not sized or self.type in ("varchar", "numeric")  # char means char(1)
        self.takes_many = is_postgresql and is_built_in and is_cast_safe

    def convert(self, connection: BaseDatabaseWrapper, values: Sequence[Any]) -> list[Any]:
        convert: Callable[..., Any] = self.field.get_db_prep_save
        if _is_constant(values):
            return [convert(values[0], connection)] * len(values)
        if {self.unchanged}.issuperset(map(type, values)):
            return list(values)
        return list(map(convert, values, repeat(connection)))

    def many(self, connection: BaseDatabaseWrapper, values: Sequence[Any]) -> tuple[str, Any]:
        """As JSON where that loses nothing: the driver takes far longer to escape an array."""
        if self.is_json:
            values = list(map(self.field.get_prep_value, values))
            if self.is_plain_json:
                return DOCUMENTS, to_json(values).decode()
            return DOCUMENTS, self.field.get_db_prep_value(values, connection, prepared=True)
        if {self.unchanged, type(None)}.issuperset(map(type, values)):
            return SCALARS, to_json(values, inf_nan_mode="strings").decode()
        if type(self.field) is models.DateTimeField and all(map(_is_utc, values)):
            return SCALARS, to_json(values).decode()
        return ARRAY, self.convert(connection, values)


def bind(
    connection: BaseDatabaseWrapper, columns: Sequence[Column], rows: Sequence[Sequence[Any]]
) -> tuple[tuple[str, ...], list[Any]]:
    """Each column's form, and the single values followed by those that differ between rows."""
    forms: list[str] = []
    singles, arrays = [], []
    by_column = list(zip(*rows, strict=True)) if len(rows) > 1 else None
    for column, value in zip(columns, rows[0], strict=True):
        form = ONE
        if by_column and not _is_constant(values := by_column[len(forms)]):
            form, array = column.many(connection, values)
            arrays.append(array)
        elif type(value) is column.unchanged or (value is None and column.unchanged):
            singles.append(value)
        elif column.is_plain_json and value is not None:
            singles.append(to_json(column.field.get_prep_value(value)).decode())
        else:
            singles.append(column.field.get_db_prep_save(value, connection))
        forms.append(form)
    return tuple(forms), singles + arrays


def _is_utc(value: Any) -> bool:
    return type(value) is datetime and value.tzinfo is UTC


def _is_constant(values: Sequence[Any]) -> bool:
    if type(first := values[0]) is str:
        return values.count(first) == len(values)
    return all(map(is_, values, repeat(first)))  # Equal is not enough: 1 == True.
