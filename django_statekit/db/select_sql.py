"""Reading and locking rows by key, with SQL that is built once.

Building SQL costs the ORM more than the database takes to run it. Django's compiler still writes
the SELECT, and fields still convert every value.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Field, Model, QuerySet
from django.db.models.expressions import RawSQL

from . import clock, transaction
from .querysets import all_rows

M = TypeVar("M", bound=Model)
AnyField: TypeAlias = "Field[Any, Any]"
Lock = Literal["wait", "skip", "none"]
Narrow = Callable[[QuerySet[Any]], QuerySet[Any]]

PARAMETER = RawSQL("%s", [None])

_KEYS = "statekit_keys"
_LIMIT = "LIMIT 1"
_FEW = 16
# A reading is taken when the statement starts, so one that waited longer than this is stale.
_LONG_WAIT = 0.25


class Filter(NamedTuple):
    """`narrow` is compiled once. `values` stand for each `PARAMETER` in it, by field, in order."""

    narrow: Narrow
    values: dict[str, Any]
    most: int  # rows to return


@dataclass(frozen=True)
class _Select:
    before_keys: str
    after_keys: str
    parameters: list[Any]  # of the columns' own SQL
    attnames: list[str]
    converters: list[tuple[int, list[Any], Any]]


@cache
def _compile_select(
    db: str,
    model: type[Model],
    key: AnyField,
    lock: Lock,
    many: bool,
    narrow: Narrow | None,
    tz: bool,
) -> _Select:
    connection = connections[db]
    rows = all_rows(model, db).filter(**{f"{key.attname}__in": RawSQL(_KEYS, ())})
    if lock != "none":
        rows = rows.select_for_update(
            skip_locked=lock == "skip" and connection.features.has_select_for_update_skip_locked,
            # A full lock would hold up inserts of rows that refer to this one.
            no_key=connection.features.has_select_for_no_key_update,
        )
    rows = rows.annotate(statekit_now=RawSQL(clock.NOW_SQL.get(connection.vendor, "NULL"), ()))
    rows = rows.order_by(key.attname) if many else rows.order_by()
    compiler = (narrow(rows)[:1] if narrow else rows).query.get_compiler(db)
    before_keys, after_keys = compiler.as_sql()[0].split(f"IN ({_KEYS})")
    columns = [column for column, _, _ in compiler.select[:-1]]
    converters = [(i, *found) for i, found in compiler.get_converters(columns).items()]
    parameters = [value for _, (_, values), _ in compiler.select for value in values]
    attnames = [column.target.attname for column in columns]
    return _Select(before_keys, after_keys, parameters, attnames, converters)


def select(
    db: str,
    model: type[M],
    key: AnyField,
    keys: Sequence[Any],
    lock: Lock,
    only: Filter | None = None,
) -> tuple[list[M], datetime]:
    """The rows with these keys, locked in key order, and the database's time."""
    connection = connections[db]
    plan = _compile_select(
        db, model, key, lock, len(keys) > 1, only and only.narrow, settings.USE_TZ
    )
    values = [key.get_db_prep_value(value, connection) for value in keys]
    if len(keys) == 1:
        condition = "= %s"
    elif len(keys) > _FEW and connection.vendor == "postgresql":
        # The driver takes longer over a placeholder than over an item of an array.
        condition, values = "= ANY(%s)", [values]
    else:
        condition = f"IN ({', '.join(['%s'] * len(keys))})"
    for name, value in only.values.items() if only else ():
        field: Any = model._meta.get_field(name)
        values.append(field.get_db_prep_value(value, connection))
    started = time.monotonic()
    if lock != "none":
        lock_database(db, key.model)
    sql = plan.before_keys + condition + plan.after_keys
    if only:
        sql = sql.replace(_LIMIT, f"LIMIT {only.most:d}")
    rows = transaction.read(connection, sql, [*plan.parameters, *values])
    if not rows or rows[-1][-1] is None:
        now = clock.estimate(db)
    elif time.monotonic() - started > _LONG_WAIT:
        now = clock.read(db)
    else:
        now = clock.observe(db, rows[-1][-1])
    found = []
    for row in rows:
        values = list(row[:-1])
        for index, converters, column in plan.converters:
            for convert in converters:
                values[index] = convert(values[index], column, connection)
        found.append(model.from_db(db, plan.attnames, values))
    return found, now


def lock_database(db: str, model: type[Model]) -> None:
    """SQLite has no row locks. A write that matches nothing takes the database's.

    It waits for that lock only in a transaction that has not read yet.
    """
    connection = connections[db]
    if connection.vendor == "sqlite" and not begins_immediately(connection):
        meta = model._meta
        table, column = map(connection.ops.quote_name, (meta.db_table, str(meta.pk.column)))
        transaction.write(connection, [f"UPDATE {table} SET {column} = {column} WHERE 0"], [()])


def json_number_is(connection: BaseDatabaseWrapper, field: AnyField, key: str) -> str:
    """A condition with one parameter. The ORM's own lookup would add a third to a save."""
    column = connection.ops.quote_name(str(field.column))
    if connection.vendor == "postgresql":
        return f"({column} ->> '{key}')::bigint = %s"
    return f"JSON_EXTRACT({column}, '$.{key}') = %s"


def holds(db: str, model: type[Model], key: Any, condition: str, value: Any) -> bool:
    """Whether the row with this key meets a condition on the model's own table."""
    connection, meta = connections[db], model._meta
    table, column = map(connection.ops.quote_name, (meta.db_table, str(meta.pk.column)))
    sql = f"SELECT 1 FROM {table} WHERE {column} = %s AND {condition}"
    return bool(
        transaction.read(connection, sql, [meta.pk.get_db_prep_value(key, connection), value])
    )


def begins_immediately(connection: BaseDatabaseWrapper) -> bool:
    """Whether SQLite takes its write lock when a transaction starts."""
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
    return mode.upper() in ("IMMEDIATE", "EXCLUSIVE")
