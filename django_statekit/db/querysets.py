"""Querysets that bypass managers, paging through them, and looking inside them."""

import pickle
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import Any, TypeVar

from django.db import connections, router, transaction
from django.db.models import Field, Model, Q, QuerySet, Window
from django.db.models.expressions import Col, RawSQL
from django.db.models.sql import Query

from django_statekit.query_caches import uncached

CHUNK = 500  # rows locked in one transaction
PAGE = 2000  # rows read in one query
_KEYS_IN_MEMORY = 1 << 20  # bytes

T = TypeVar("T")


def all_rows(model: type[Model], db: str) -> QuerySet[Any]:
    """Not through a manager, which may filter, join or annotate, nor from a query cache."""
    return uncached(QuerySet(model, using=db))


def write_database(instance: Model) -> str:
    return router.db_for_write(type(instance), instance=instance)


def for_writing(rows: QuerySet[Any]) -> QuerySet[Any]:
    """The same rows on the database that takes their writes, and never on a replica."""
    rows = rows.all()
    mark_for_writing(rows)
    return rows.using(rows.db)


def mark_for_writing(rows: QuerySet[Any]) -> None:
    """From now on, this queryset's `db` is the database that takes its writes."""
    rows._for_write = True  # type: ignore[attr-defined]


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
    """The queryset's keys in order, each once, as they are before any of them is worked on."""
    # A subquery keeps ordering and paging out of its windows and its DISTINCT ON.
    chosen = all_rows(rows.model, rows.db).filter(**{f"{key}__in": rows.values(key)})
    keys = _ascending(chosen, key).values_list(key, flat=True).iterator(PAGE)
    with SpooledTemporaryFile(_KEYS_IN_MEMORY) as spool:
        count = 0
        # Inside a transaction, a server-side cursor works behind a connection pooler too.
        with transaction.atomic(using=rows.db, savepoint=False):
            while chunk := list(islice(keys, CHUNK)):
                pickle.dump(chunk, spool)
                count += 1
        spool.seek(0)
        yield from (pickle.load(spool) for _ in range(count))


def among(rows: QuerySet[Any], field: "Field[Any, Any]", keys: Sequence[Any]) -> QuerySet[Any]:
    """Narrowed to any number of keys. Not for SQLite, which limits a query's parameters."""
    connection, values = connections[rows.db], keys
    if connection.vendor == "postgresql":
        stored = [field.get_db_prep_value(key, connection) for key in keys]
        values = RawSQL(f"SELECT UNNEST(%s::{field.rel_db_type(connection)}[])", [stored])  # type: ignore[assignment]
    return rows.filter(**{f"{field.attname}__in": values})


def only_loaded(rows: QuerySet[Any]) -> list[str] | None:
    """The fields that `only()` or `defer()` leaves, or None if neither was used."""
    mask = rows.query.get_select_mask()
    return [field.attname for field in rows.model._meta.concrete_fields if field in mask] or None


def distinct_values(rows: QuerySet[Any], *columns: str) -> list[Any]:
    """Of the rows that `update()` would write, which ignores `select_for_update()`."""
    values = uncached(rows).order_by().values_list(*columns).distinct()
    values.query.select_for_update = False
    return list(values)


def without_peer_conditions(rows: QuerySet[Any]) -> QuerySet[Any]:
    """Drop the conditions that compare a row with others of its table, which steps then change."""
    rows = rows.order_by()
    query = rows.query
    query.distinct_fields = ()
    own = {rows.model._meta.db_table, *(p._meta.db_table for p in rows.model._meta.all_parents)}

    def is_another_use(join: Any) -> bool:
        is_parent = getattr(getattr(join, "join_field", None), "remote_field", None)
        return join.table_name in own and not getattr(is_parent, "parent_link", False)

    def reads_peers(node: Any) -> bool:
        if isinstance(node, Col):
            return node.alias != query.base_table and is_another_use(query.alias_map[node.alias])
        if isinstance(node, Query):
            inner = _walk(node.where, *node.annotations.values())
            tables = {join.table_name for join in node.alias_map.values()}
            tables.add(node.model._meta.db_table if node.model else "")
            return bool(own & tables) or any(isinstance(n, Query) and reads_peers(n) for n in inner)
        return isinstance(node, Window)

    conditions = query.where.children
    query.where.children = [c for c in conditions if not any(map(reads_peers, _walk(c)))]
    return rows


@cache
def sources_of(field: Any) -> "set[Field[Any, Any]]":
    """The fields that a generated one is worked out from, or else the field itself."""
    if not field.generated:
        return {field}
    resolved = field.expression.resolve_expression(Query(field.model), allow_joins=False)
    columns = (node.target for node in _walk(resolved) if isinstance(node, Col))
    return {source for column in columns for source in sources_of(column)}


def _walk(*nodes: Any) -> Iterator[Any]:
    """Each expression and its parts, but not those inside a subquery."""
    for node in nodes:
        yield node
        if hasattr(node, "get_source_expressions"):
            yield from _walk(*node.get_source_expressions())


def _ascending(rows: QuerySet[Any], *key: str) -> QuerySet[Any]:
    rows = rows.order_by(*key)
    rows.query.standard_ordering = True  # order_by() does not undo reverse()
    return rows
