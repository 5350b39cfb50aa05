"""`state__matches`: rows in a state or in any state inside it."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, product
from typing import Any

from django.db.models import CharField, Lookup, Q, Value
from django.db.models.functions import Concat
from django.db.models.lookups import Contains, Exact, In, IsNull, StartsWith

from django_statekit.charts.machine import Machine
from django_statekit.charts.nodes import Node
from django_statekit.charts.snapshot import known_path

_MOST_VALUES = 500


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


class Matches(Lookup):
    lookup_name = "matches"

    def get_prep_lookup(self) -> Any:
        machine = self.lhs.output_field.machine
        if machine is None:
            raise ValueError("A migration has no chart, so filter with `in` instead of `matches`.")
        if hasattr(self.rhs, "resolve_expression"):
            raise ValueError("`matches` takes the path of a state, not an expression.")
        return known_path(machine.chart, self.rhs)

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, path = self.lhs, self.rhs
        machine = column.output_field.machine
        if (values := stored_values(machine, path)) is not None:
            condition = Q(In(column, values))
        else:
            scope = _scope(machine.chart.nodes[path]).path
            fenced = Concat(Value("|"), column, Value("|"), output_field=CharField())
            condition = Q(Contains(fenced, f"|{path}|")) | Q(Contains(fenced, f"|{path}."))
            # The prefix is what lets the index narrow the search.
            condition &= Q(StartsWith(column, scope))
            if path in machine.configurations.initial.paths:
                condition |= Q(Exact(column, ""))
        if column.output_field.null and path in machine.configurations.initial.paths:
            condition |= Q(IsNull(column, True))
        return compiler.compile(condition.resolve_expression(compiler.query))
