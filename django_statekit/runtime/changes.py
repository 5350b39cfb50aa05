"""Inserts, updates and deletes by key, in as few round trips as each database allows.

The ORM would build this SQL again on every call. Fields still convert every value.
"""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import repeat
from operator import is_, itemgetter
from typing import Any, Literal, NamedTuple

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import CharField, FloatField, JSONField, Model, TextField

from django_statekit.columns import UTCField, ValueField

from .statements import AnyField

Verb = Literal["insert", "update", "delete"]

# How a column's values reach the database. Leaving out blanks saves converting and parsing them.
_NULL, _EMPTY, _ONE, _MANY = "NULL", "''", "%s", "many"
_TEXT = {CharField, TextField}
_NULL_AS_IS = {CharField, FloatField, UTCField, ValueField}


class Change(NamedTuple):
    """One kind of change to one table. For an update or delete, each row ends with its key."""

    verb: Verb
    model: type[Model]
    names: tuple[str, ...]
    rows: Sequence[Sequence[Any]]


@cache
def _attnames(model: type[Model]) -> tuple[str, ...]:
    return tuple(field.attname for field in model._meta.concrete_fields)


def insert(instances: Sequence[Model]) -> Change:
    names = _attnames(model := type(instances[0]))
    return Change("insert", model, names, list(map(itemgetter(*names), map(vars, instances))))


def update(model: type[Model], names: Iterable[str], rows: Sequence[Sequence[Any]]) -> Change:
    return Change("update", model, (*names, model._meta.pk.name), rows)


def delete(model: type[Model], keys: Iterable[Any]) -> Change:
    return Change("delete", model, (model._meta.pk.name,), [(key,) for key in keys])


def execute(db: str, changes: Sequence[Change]) -> None:
    """Make changes that do not depend on each other."""
    connection = connections[db]
    is_postgresql = connection.vendor == "postgresql"
    folded: list[str] = []
    parameters: list[Any] = []
    with connection.cursor() as cursor:
        for verb, model, names, rows in changes:
            fields, fit_arrays = _fields(db, model, names)
            if len(rows) > 1 and not (is_postgresql and fit_arrays):
                sql = _sql(db, verb, model, names, (_ONE,) * len(names))
                columns = map(_convert, repeat(connection), fields, zip(*rows, strict=True))
                cursor.executemany(sql, list(zip(*columns, strict=True)))
                continue
            forms, values = _parameters(connection, fields, rows)
            sql = _sql(db, verb, model, names, forms)
            if is_postgresql:
                folded.append(sql)
                parameters += values
            else:
                cursor.execute(sql, values)
        if folded:
            *others, last = folded
            parts = ", ".join([f"w{n} AS ({sql})" for n, sql in enumerate(others)])
            cursor.execute(f"WITH {parts} {last}" if others else last, parameters)


@lru_cache(maxsize=1024)
def _fields(db: str, model: type[Model], names: tuple[str, ...]) -> tuple[list[AnyField], bool]:
    """The named fields, and whether all are of the built-in types that an array can hold."""
    fields: list[Any] = [model._meta.get_field(name) for name in names]
    return fields, all(_fits_array(connections[db], field) for field in fields)


def _fits_array(connection: BaseDatabaseWrapper, field: Any) -> bool:
    if isinstance(field, JSONField):
        # A project's subclass may encrypt. Only a state's data field has an owner.
        return type(field) in (JSONField, ValueField) or hasattr(field, "owner")
    name, sized, _ = str(field.db_type(connection)).partition("(")
    if sized and name not in ("varchar", "numeric"):
        return False  # Without its size, char means char(1).
    kind = (field.target_field if field.is_relation else field).get_internal_type()
    return kind in connection.data_types and kind != "JSONField"


def _array(connection: BaseDatabaseWrapper, field: AnyField, values: Sequence[Any]) -> Any:
    if not isinstance(field, JSONField):
        return _convert(connection, field, values)
    # One document: the driver takes far longer to escape an array of them.
    return field.get_db_prep_value(
        list(map(field.get_prep_value, values)), connection, prepared=True
    )


def _is_constant(values: Sequence[Any]) -> bool:
    if type(first := values[0]) is str:
        return values.count(first) == len(values)
    return all(map(is_, values, repeat(first)))  # Equal is not enough: 1 == True.


def _convert(connection: BaseDatabaseWrapper, field: AnyField, values: Sequence[Any]) -> list[Any]:
    if _is_constant(values):
        return [field.get_db_prep_save(values[0], connection)] * len(values)
    return list(map(field.get_db_prep_save, values, repeat(connection)))


def _parameters(
    connection: BaseDatabaseWrapper, fields: Sequence[AnyField], rows: Sequence[Sequence[Any]]
) -> tuple[tuple[str, ...], list[Any]]:
    """Each column's form, and the single values followed by the arrays."""
    forms, singles, arrays = [], [], []
    for field, values in zip(fields, zip(*rows, strict=True), strict=True):
        if len(rows) > 1 and not _is_constant(values):
            forms.append(_MANY)
            arrays.append(_array(connection, field, values))
        elif values[0] is None and type(field) in _NULL_AS_IS:
            forms.append(_NULL)
        elif type(field) in _TEXT and values[0] == "":
            forms.append(_EMPTY)
        else:
            forms.append(_ONE)
            singles.append(field.get_db_prep_save(values[0], connection))
    return tuple(forms), singles + arrays


@lru_cache(maxsize=1024)
def _sql(
    db: str, verb: Verb, model: type[Model], names: tuple[str, ...], forms: tuple[str, ...]
) -> str:
    connection = connections[db]
    quote = connection.ops.quote_name
    table, fields = quote(model._meta.db_table), _fields(db, model, names)[0]
    columns = [quote(str(field.column)) for field in fields]
    values, arrays = list(forms), {}
    for n, field in enumerate(fields):
        if forms[n] == _MANY and isinstance(field, JSONField):
            values[n], arrays[f"c{n}"] = f"NULLIF(given.c{n}, 'null')", "JSONB_ARRAY_ELEMENTS(%s)"
        elif forms[n] == _MANY:
            # A cast that kept the column's length would cut values short instead of failing.
            kind = str(field.db_type(connection)).partition("(")[0]
            values[n], arrays[f"c{n}"] = f"given.c{n}", f"UNNEST(%s::{kind}[])"
    given = (
        f"ROWS FROM ({', '.join(arrays.values())}) AS given ({', '.join(arrays)})" if arrays else ""
    )
    if verb == "insert":
        row = ", ".join(values)
        source = f"SELECT {row} FROM {given}" if given else f"VALUES ({row})"
        return f"INSERT INTO {table} ({', '.join(columns)}) {source}"
    where = f"WHERE {table}.{columns[-1]} = {values[-1]}"
    if verb == "update":
        assignments = ", ".join(f"{c} = {v}" for c, v in zip(columns[:-1], values, strict=False))
        return f"UPDATE {table} SET {assignments} {given and f'FROM {given} '}{where}"
    return f"DELETE FROM {table} {given and f'USING {given} '}{where}"
