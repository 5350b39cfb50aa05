"""`Event(assigned=...)` as SQL, for one row and for a list of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import chain, product
from operator import or_
from typing import Any, TypeVar

from django.db.models import Model, Q, QuerySet, Subquery

from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.errors import suggestion
from django_statekit.charts.nodes import Node
from django_statekit.machine import Machine
from django_statekit.query_caches import uncached

from .bound_machine import BoundMachine
from .locked_row import LockedRow

Rows = TypeVar("Rows", bound=QuerySet[Any])
Answers = dict[int, bool]  # for one row and actor, so that events which share a rule share a query

_NO_ROW = Q(pk__in=[])
_MOST_ALTERNATIVES = 16


class _Keys(Subquery):
    # Without the derived table, MariaDB runs a union again for each row of the outer query.
    template = "(SELECT * FROM (%(subquery)s) assigned)"


def assigned_events(machine: Machine) -> list[str]:
    return [name for name, event in machine.events.items() if event.assigned]


def is_assigned(
    machine: Machine, event: str, actor: Any, instance: Model, answers: Answers | None = None
) -> bool:
    """Asks the database, since the rule may reach other tables. True if the event has no rule."""
    declared = machine.events.get(event)
    if declared is None or declared.assigned is None or actor is SYSTEM:
        return True
    if instance._state.adding:
        return False
    answers, rule = {} if answers is None else answers, id(declared.assigned)
    if rule not in answers:
        rows: QuerySet[Any] = uncached(QuerySet(instance._meta.model, using=instance._state.db))
        answers[rule] = (
            rows.filter(pk=instance.pk).filter(_condition(machine, event, actor)).exists()
        )
    return answers[rule]


def is_assigned_under_lock(row: LockedRow, machine: Machine, event: str, actor: Any) -> bool:
    declared = machine.events.get(event)
    if declared is None or declared.assigned is None:
        return True
    row.writes.flush()  # The rule may read what earlier steps wrote.
    with row.writes.own_queries():
        return is_assigned(machine, event, actor, row.instance)


def assigned_to(
    rows: Rows, machines: Sequence[BoundMachine], actor: Any, event: str | None = None
) -> Rows:
    """The rows whose state handles an event, or this one, that is assigned to the actor."""
    sharing_a_rule = defaultdict(list)
    for bound in machines:
        for name in assigned_events(bound.machine):
            if event in (None, name):
                sharing_a_rule[bound, id(bound.machine.events[name].assigned)].append(name)
    if event is not None and not sharing_a_rule:
        known = [name for bound in machines for name in assigned_events(bound.machine)]
        raise ValueError(
            f'{rows.model.__name__} has no event "{event}" declared with Event(assigned=...).'
            + suggestion(str(event), known)
        )
    parts = [
        _matching(rows.model, _handles(bound, names), _condition(bound.machine, names[0], actor))
        for (bound, _), names in sharing_a_rule.items()
    ]
    return rows.filter(_in_any(parts)) if parts else rows.none()


def _matching(model: type[Model], states: Q, condition: Q) -> QuerySet[Any]:
    rows: QuerySet[Any] = QuerySet(model).filter(states)
    if len(alternatives := _alternatives(condition)) > 1:
        return rows.filter(_in_any(list(map(rows.filter, alternatives)))).filter(condition)
    return rows.filter(condition)


def _in_any(parts: list[QuerySet[Any]]) -> Q:
    """A union lets each part use its own index, where an OR across tables can use none."""
    first, *others = (part.order_by().values("pk") for part in parts)
    return Q(pk__in=_Keys(first.union(*others, all=True)) if others else first)


def _alternatives(condition: Any) -> list[Q]:
    """Conditions without OR that between them cover at least the rows that this one does."""
    if not isinstance(condition, Q):
        return [Q(condition)]
    if condition.negated or condition.connector == Q.XOR or not condition:
        return [Q()]
    children = list(map(_alternatives, condition.children))
    if condition.connector == Q.OR:
        return list(chain.from_iterable(children))
    found = [Q()]
    for child in children:
        if len(found) * len(child) <= _MOST_ALTERNATIVES:
            found = [one & other for one, other in product(found, child)]
    return found


def _condition(machine: Machine, event: str, actor: Any) -> Q:
    if actor is SYSTEM:
        return Q()
    if not _is_active_user(actor):
        return _NO_ROW
    rule: Any = machine.events[event].assigned
    condition = rule(actor)
    if isinstance(condition, bool):
        return Q() if condition else _NO_ROW
    if not getattr(condition, "conditional", False):
        raise TypeError(
            f'Machine "{machine.name}": `assigned` of "{event}" returned a '
            f"{type(condition).__name__}. Return a Q, such as Q(owner=user), or True or False."
        )
    return Q(condition)


def _is_active_user(actor: Any) -> bool:
    """A rule never sees anyone else: Q(owner=None) would match every row that has no owner."""
    is_known = getattr(actor, "is_authenticated", isinstance(actor, Model))
    return bool(is_known and getattr(actor, "is_active", True))


def _handles(bound: BoundMachine, events: list[str]) -> Q:
    """`Configuration.choices_for`, as a condition on the state column."""
    chart, found = bound.machine.chart, _NO_ROW
    unfinished = [top for top in chart.root.children.values() if top.kind != "final"]
    for event in events:
        deferring = [node for node in chart.nodes.values() if node.defers(event)]
        for node in chart.nodes.values():
            if node.candidates(event):
                active = _in_one_of(bound, [node] if node.parent else unfinished)
                hiding = list(filter(node.contains, deferring))
                found |= active & ~_in_one_of(bound, hiding) if hiding else active
    # A parallel machine's regions stay active when it has finished.
    return found & ~_finished(bound, chart.root) if chart.root.kind == "parallel" else found


def _finished(bound: BoundMachine, node: Node) -> Q:
    if node.kind == "parallel":
        return Q(*(_finished(bound, region) for region in node.children.values()))
    return _in_one_of(bound, [node] if node.kind == "final" else node.finals)


def _in_one_of(bound: BoundMachine, nodes: Iterable[Node]) -> Q:
    return reduce(or_, (Q((f"{bound.name}__matches", node.path)) for node in nodes), _NO_ROW)
