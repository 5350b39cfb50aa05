"""`Event(assigned=...)` as SQL, for one row and for a list of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_, or_
from typing import Any, TypeVar

from django.db.models import Model, Q, QuerySet, Subquery

from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.errors import suggestion
from django_statekit.charts.nodes import Node
from django_statekit.machine import Machine

from .bound_machine import BoundMachine

Rows = TypeVar("Rows", bound=QuerySet[Any])

_NO_ROW = Q(pk__in=[])


class _Keys(Subquery):
    # Without the derived table, MariaDB runs a union again for each row of the outer query.
    template = "(SELECT * FROM (%(subquery)s) assigned)"


def assigned_events(machine: Machine) -> list[str]:
    return [name for name, event in machine.events.items() if event.assigned]


def is_assigned(machine: Machine, event: str, actor: Any, instance: Model) -> bool:
    """Asks the database, since the rule may reach other tables. True if the event has no rule."""
    declared = machine.events.get(event)
    if declared is None or declared.assigned is None or actor is SYSTEM:
        return True
    if instance._state.adding:
        return False
    rows = _rows(instance._meta.model, machine, event, actor)
    return rows.using(instance._state.db).filter(pk=instance.pk).exists()


def assigned_to(
    rows: Rows, machines: Sequence[BoundMachine], actor: Any, event: str | None = None
) -> Rows:
    """The rows whose state handles an event, or this one, that is assigned to the actor."""
    model, sharing_a_rule = rows.model, defaultdict(list)
    for bound in machines:
        for name in assigned_events(bound.machine):
            if event in (None, name):
                sharing_a_rule[bound, id(bound.machine.events[name].assigned)].append(name)
    if event is not None and not sharing_a_rule:
        known = [name for bound in machines for name in assigned_events(bound.machine)]
        raise ValueError(
            f'{model.__name__} has no event "{event}" that is declared with Event(assigned=...).'
            + suggestion(str(event), known)
        )
    keys = [
        _rows(model, bound.machine, names[0], actor).filter(_handles(bound, names)).values("pk")
        for (bound, _), names in sharing_a_rule.items()
    ]
    if not keys:
        return rows.none()
    if len(keys) == 1:
        return rows.filter(pk__in=keys[0])
    # A union lets each rule use its own index, where OR would read the whole table.
    return rows.filter(pk__in=_Keys(keys[0].union(*keys[1:], all=True)))


def _rows(model: type[Model], machine: Machine, event: str, actor: Any) -> QuerySet[Any]:
    rows = QuerySet(model).order_by()
    if actor is SYSTEM:
        return rows
    if not _is_active_user(actor):
        return rows.filter(_NO_ROW)
    rule: Any = machine.events[event].assigned
    condition = rule(actor)
    if isinstance(condition, bool):
        return rows if condition else rows.filter(_NO_ROW)
    if not getattr(condition, "conditional", False):
        raise TypeError(
            f'Machine "{machine.name}": `assigned` of "{event}" returned a '
            f"{type(condition).__name__}. Return a Q, such as Q(owner=user), or True or False."
        )
    return rows.filter(condition)


def _is_active_user(actor: Any) -> bool:
    """A rule never sees anyone else: Q(owner=None) would match every row that has no owner."""
    is_known = getattr(actor, "is_authenticated", isinstance(actor, Model))
    return bool(is_known and getattr(actor, "is_active", True))


def _handles(bound: BoundMachine, events: list[str]) -> Q:
    def is_active(node: Node) -> Q:
        return Q(**{f"{bound.name}__matches": node.path})

    root = bound.machine.chart.root
    handlers = [n for n in bound.machine.chart.nodes.values() if any(map(n.candidates, events))]
    if root in handlers:
        handlers = [child for child in root.children.values() if child.kind != "final"]
    condition = reduce(or_, map(is_active, handlers), _NO_ROW)
    # A parallel machine's regions stay active when it has finished.
    return condition & ~_finished(root, is_active) if root.kind == "parallel" else condition


def _finished(node: Node, is_active: Callable[[Node], Q]) -> Q:
    if node.kind == "parallel":
        return reduce(and_, (_finished(region, is_active) for region in node.children.values()))
    return reduce(or_, map(is_active, [node] if node.kind == "final" else node.finals), _NO_ROW)
