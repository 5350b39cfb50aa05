"""`state__matches`: rows in a state or in any state inside it."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, product
from typing import Any

from django.db.models import CharField, Lookup, Q, Value
from django.db.models.expressions import Col
from django.db.models.functions import Concat
from django.db.models.lookups import Contains, In, IsNull, StartsWith

from django_statekit.charts.nodes import Node
from django_statekit.charts.snapshot import known_path
from django_statekit.machine import Machine

_MOST_VALUES = 2000


def _spellings(node: Node) -> Iterator[tuple[str, ...]]:
    """Each set of leaves that a stored value may hold within a state.

    That includes those written before the state had children, or before a region was added.
    """
    yield (node.path,)
    if node.kind == "parallel":
        regions = [[(), *islice(_spellings(r), _MOST_VALUES + 1)] for r in node.children.values()]
        yield from (sum(parts, ()) for parts in product(*regions) if any(parts))
    else:
        for child in node.children.values():
            yield from _spellings(child)


def _scope(node: Node) -> Node:
    """The state that holds every leaf whenever `node` is active."""
    return next((up for up in reversed([*node.ancestors()]) if up.kind == "parallel"), node)


@lru_cache(maxsize=1024)
def stored_values(machine: Machine, path: str) -> list[str] | None:
    """The column values in which a state is active, or None if there are too many to list."""
    scope = _scope(machine.chart.nodes[path])
    spellings = list(islice(_spellings(scope), _MOST_VALUES + 1))
    if len(spellings) > _MOST_VALUES:
        return None
    values = [up.path for up in scope.ancestors()] + ["|".join(sorted(s)) for s in spellings]
    parsed = ((value, machine.configurations.parse(value)) for value in values)
    return [value for value, found in parsed if found and path in found.paths]


def _searched_for(machine: Machine, node: Node, column: Any) -> Q:
    """Finds the state in the column's text, for when the values are too many to list."""
    fenced = Concat(Value("|"), column, Value("|"), output_field=CharField())

    def is_named(node: Node) -> Q:
        return Q(Contains(fenced, f"|{node.path}|")) | Q(Contains(fenced, f"|{node.path}."))

    condition, child = is_named(node), node
    for up in node.ancestors():
        # A value written before `child` was added stands for the defaults inside `up`.
        if node.path in machine.configurations.complete([up]).paths:
            if up.kind != "parallel":
                condition |= Q(Contains(fenced, f"|{up.path}|"))
            else:
                condition |= ~is_named(child) & (is_named(up) if up.parent else Q())
        child = up
    scope = _scope(node)
    # This part is what lets the index narrow the search.
    outside = [up.path for up in scope.ancestors()]
    return condition & (Q(StartsWith(column, scope.path)) | Q(In(column, outside)))


class Matches(Lookup):
    lookup_name = "matches"

    def __init__(self, lhs: Any, rhs: Any) -> None:
        field = lhs.output_field
        if field.machine is None:
            raise ValueError("A migration has no chart, so filter with `in` instead of `matches`.")
        if hasattr(rhs, "resolve_expression"):
            raise ValueError("`matches` takes the path of a state, not an expression.")
        self.path = known_path(field.machine.chart, rhs)
        if not self.path:
            raise ValueError("`matches` takes the path of a state, not an empty string.")
        self.takes_null = field.null and self.path in field.machine.configurations.initial.paths
        super().__init__(lhs, self.path)
        if self.takes_null:
            # exclude() keeps NULL rows for every lookup but isnull, so this passes for one.
            self.lookup_name, self.rhs = "isnull", False

    @property
    def identity(self) -> Any:
        return type(self), self.lhs, self.path

    def get_prep_lookup(self) -> Any:
        return self.rhs

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, field = self.lhs, self.lhs.output_field
        if (values := stored_values(field.machine, self.path)) is not None:
            condition = Q(In(column, values))
        else:
            condition = _searched_for(field.machine, field.machine.chart.nodes[self.path], column)
        if self.takes_null:
            is_null = Q(IsNull(column, True))
            if isinstance(column, Col):
                # An outer join that finds no row gives NULL too.
                is_null &= Q(IsNull(field.model._meta.pk.get_col(column.alias), False))
            condition = condition & Q(IsNull(column, False)) | is_null
        return compiler.compile(condition.resolve_expression(compiler.query))
