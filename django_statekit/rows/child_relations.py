"""Which rows are whose children, for the charts that use `Children`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from django.db.models import Count, Model, Q, QuerySet
from django.db.models.fields.reverse_related import ManyToOneRel

from django_statekit.charts.errors import ChartError, EventRefused, suggestion
from django_statekit.charts.nodes import Join
from django_statekit.charts.snapshot import known_path
from django_statekit.db.querysets import all_rows

from .bound_machine import BoundMachine, machine_of


@dataclass(frozen=True, eq=False)
class Relation:
    """A `Children` with its models. A child is open until it is what the parent waits for."""

    join: Join
    parent: BoundMachine
    child: BoundMachine
    foreign_key: Any
    model: type[Model]  # of the children
    until: frozenset[str]

    def is_open(self, value: str | None) -> bool:
        configuration = self.child.machine.configurations.parse(value or "")
        if configuration is None:
            return True
        return not configuration.done and self.until.isdisjoint(configuration.paths)

    def children(self, db: str, parent: Model) -> QuerySet[Any]:
        value = getattr(parent, self.foreign_key.target_field.attname)
        rows = all_rows(self.model, db).order_by()
        return rows.none() if value is None else rows.filter(Q((self.foreign_key.attname, value)))

    def count_by_state(self, children: QuerySet[Any]) -> Counter[str]:
        """One statement, so that a child which is swapped for another is never missed."""
        counts: Counter[str] = Counter()
        for value, count in children.values_list(self.child.name).annotate(Count("pk")):
            configuration = self.child.machine.configurations.parse(value or "")
            counts[configuration.value if configuration else value] += count
        return counts

    def open_children(self, db: str, parent: Model) -> Iterator[tuple[Any, str | None, str]]:
        """Each one's key, run, and the class that it was created as if that is a subclass."""
        columns = self.child_key, self.child.name, self.child.data_field.name
        rows = list(self.children(db, parent).order_by(self.child_key).values_list(*columns))
        return (
            (key, *_identity(key, data or {})) for key, value, data in rows if self.is_open(value)
        )

    def is_open_child(self, db: str, child: Model, parent_id: str) -> bool:
        is_open = self.is_open(getattr(child, self.child.name))
        return is_open and self.parent_id(db, self.stored_foreign_key(db, child)) == parent_id

    def stored_foreign_key(self, db: str, child: Model) -> Any:
        """Of a locked child, which may be an instance of a base that lacks the column."""
        name = self.foreign_key.attname
        if isinstance(child, self.foreign_key.model):
            return getattr(child, name)
        rows = all_rows(self.model, db).filter(Q((self.child_key, self.child.key_of(child))))
        return rows.values_list(name, flat=True).first()

    @property
    def child_key(self) -> str:
        return self.child.model._meta.pk.attname

    def parent_id(self, db: str, value: Any) -> str | None:
        """The `object_id` of the parent that this value of the foreign key names."""
        target, pk = self.foreign_key.target_field, self.parent.model._meta.pk
        if value is not None and target is not pk:
            parents = all_rows(self.parent.model, db).filter(Q((target.attname, value)))
            value = parents.values_list(pk.attname, flat=True).first()
        return None if value is None else str(pk.to_python(value))


def _identity(key: Any, data: dict[str, Any]) -> tuple[str | None, str]:
    is_own = data.get("row") == str(key)
    return (data["run"], data.get("model", "")) if is_own else (None, "")


def relation_of(bound: BoundMachine, join: Join) -> Relation:
    """Raises `ChartError` if the models do not have what the chart names."""
    if join.name not in bound.relations:
        try:
            bound.relations[join.name] = _resolve(bound, join)
        except (EventRefused, LookupError, ValueError) as error:
            raise ChartError(
                f'Machine "{bound.machine.name}": Children("{join.definition.relation}") in '
                f"{join.node} cannot be used. {error}"
            ) from None
    return cast(Relation, bound.relations[join.name])


def _resolve(bound: BoundMachine, join: Join) -> Relation:
    name, known = join.definition.relation, dict(_reverse_relations(bound.model))
    if name not in known:
        raise LookupError(
            f'{bound.model.__name__} has no "{name}" that is the other side of a ForeignKey or '
            f"OneToOneField.{suggestion(name, known)}"
        )
    foreign_key = known[name].field
    child = machine_of(foreign_key.model, join.definition.field)
    until = frozenset(known_path(child.machine.chart, path) for path in join.until)
    if join.on_exit:
        child.machine.known_event(join.on_exit)
    return Relation(join, bound, child, foreign_key, foreign_key.model, until)


def _reverse_relations(model: type[Model]) -> Iterator[tuple[str, Any]]:
    # From the descriptors: `_meta.related_objects` lags while a model is being registered.
    for base in reversed(model.__mro__):
        for name, descriptor in vars(base).items():
            attributes = getattr(descriptor, "__dict__", {})
            rel = attributes.get("rel") or attributes.get("related")
            if isinstance(rel, ManyToOneRel):
                yield name, rel
