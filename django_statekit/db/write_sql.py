"""Inserts, updates and deletes by key. The ORM would build this SQL again on every call."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from . import transaction
from .parameters import ARRAY, DOCUMENTS, ONE, SCALARS, Column, bind

Verb = Literal["insert", "update", "delete"]

# For each form of many values: how to unpack the parameter, and how to read one of its items.
_UNPACKING = {
    ARRAY: ("UNNEST(%s::{type}[])", "{item}"),
    SCALARS: ("JSON_ARRAY_ELEMENTS_TEXT(%s)", "{item}::{type}"),
    DOCUMENTS: ("JSONB_ARRAY_ELEMENTS(%s)", "NULLIF({item}, 'null')"),
}


class TableWrite(NamedTuple):
    """One kind of change to one table. For an update or delete, each row ends with its own key."""

    verb: Verb
    model: type[Model]
    names: tuple[str, ...]
    rows: Sequence[Sequence[Any]]


@cache
def _attnames(model: type[Model]) -> tuple[tuple[str, ...], Any]:
    names = tuple(field.attname for field in model._meta.concrete_fields)
    return names, itemgetter(*names)


def insert(instances: Sequence[Model]) -> TableWrite:
    names, values_of = _attnames(model := type(instances[0]))
    return TableWrite("insert", model, names, list(map(values_of, map(vars, instances))))


def update(model: type[Model], names: Iterable[str], rows: Sequence[Sequence[Any]]) -> TableWrite:
    return TableWrite("update", model, (*names, model._meta.pk.name), rows)


def delete(model: type[Model], keys: Iterable[Any]) -> TableWrite:
    return TableWrite("delete", model, (model._meta.pk.name,), [(key,) for key in keys])


def execute(connection: BaseDatabaseWrapper, changes: Iterable[TableWrite], *, last: bool) -> None:
    """Make changes that do not depend on each other."""
    db, statements, parameters = connection.alias, [], []
    for verb, model, names, rows in changes:
        columns = _columns(db, model, names)
        many = len(rows) > 1
        if not many or all(column.takes_many for column in columns):
            forms, values = bind(connection, columns, rows)
            statements.append(_sql(db, verb, model, names, forms))
            parameters.append([*values, len(rows)] if verb != "insert" and many else values)
            continue
        by_column = zip(columns, zip(*rows, strict=True), strict=True)
        converted = [column.convert(connection, values) for column, values in by_column]
        with connection.cursor() as cursor:
            sql = _sql(db, verb, model, names, (ONE,) * len(names))
            cursor.executemany(sql, list(zip(*converted, strict=True)))
    if statements:
        transaction.write(connection, statements, parameters, last=last)


@lru_cache(maxsize=1024)
def _columns(db: str, model: type[Model], names: tuple[str, ...]) -> list[Column]:
    return [Column(connections[db], model._meta.get_field(name)) for name in names]


@lru_cache(maxsize=1024)
def _sql(
    db: str, verb: Verb, model: type[Model], names: tuple[str, ...], forms: tuple[str, ...]
) -> str:
    table = connections[db].ops.quote_name(model._meta.db_table)
    columns = _columns(db, model, names)
    values, arrays = list(forms), {}
    for n, column in enumerate(columns):
        if forms[n] in _UNPACKING:
            arrays[f"c{n}"], values[n] = (
                part.format(type=column.type, item=f"given.c{n}") for part in _UNPACKING[forms[n]]
            )
    given = (
        f"ROWS FROM ({', '.join(arrays.values())}) AS given ({', '.join(arrays)})" if arrays else ""
    )
    pairs = [(column.name, value) for column, value in zip(columns, values, strict=True)]
    if verb == "insert":
        row = ", ".join(values)
        source = f"SELECT {row} FROM {given}" if given else f"VALUES ({row})"
        return f"INSERT INTO {table} ({', '.join(name for name, _ in pairs)}) {source}"
    if given:
        # The planner would assume 100 rows, and scan a whole table to change two.
        given = f"(SELECT * FROM {given} LIMIT %s) AS given"
    where = "WHERE {}.{} = {}".format(table, *pairs.pop())
    if verb == "update":
        assignments = ", ".join(f"{name} = {value}" for name, value in pairs)
        return f"UPDATE {table} SET {assignments} {given and f'FROM {given} '}{where}"
    return f"DELETE FROM {table} {given and f'USING {given} '}{where}"
