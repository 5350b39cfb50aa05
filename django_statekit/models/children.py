"""Making the models that some chart's `Children` names tell their parents. No other model pays."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.db import models, router, transaction
from django.db.models.signals import pre_delete

from django_statekit.charts.errors import ChartError
from django_statekit.rows.bound_machine import all_machines
from django_statekit.rows.child_relations import Relation, relation_of
from django_statekit.rows.notify_parents import (
    notify_of_deletion,
    notify_old_parents,
    relations_of_child,
)


def link_children(*registered: type[models.Model]) -> None:
    """Call when the models are loaded, and again after any that is defined later."""
    apps.clear_cache()  # Django does this only after the callbacks for a new model.
    parents = defaultdict(list)
    for bound in all_machines():
        for join in bound.machine.chart.joins.values():
            with suppress(ChartError):  # A system check reports it, and so does the join's job.
                relation = relation_of(bound, join)
                parents[relation.child].append(relation)
                _watch(relation)
    for child, relations in parents.items():
        child.parents = tuple(relations)


def _watch(relation: Relation) -> None:
    for model in apps.get_models():
        if model._meta.concrete_model is relation.model:
            pre_delete.connect(notify_of_deletion, model)
    descriptor = getattr(relation.parent.model, relation.join.definition.relation)
    manager = getattr(descriptor, "related_manager_cls", None)
    if manager and not issubclass(manager, _NotifyingManager):
        descriptor.related_manager_cls = _notifying(manager)


def _notifying(manager: type) -> type:
    return type(manager.__name__, (_NotifyingManager, manager), {})


class _NotifyingManager:
    """Django's `add()` takes rows from their old parents through a plain queryset."""

    model: type[models.Model]
    field: Any
    instance: models.Model

    def __call__(self, *, manager: str) -> Any:
        chosen = super().__call__(manager=manager)  # type: ignore[misc]
        return _notifying(type(chosen))(self.instance)

    def add(self, *objs: Any, bulk: bool = True) -> None:
        db = router.db_for_write(self.model, instance=self.instance)
        relations = [r for r in relations_of_child(self.model) if r.foreign_key is self.field]
        keys = [
            obj.pk for obj in objs if bulk and isinstance(obj, self.model) and obj.pk is not None
        ]
        with transaction.atomic(using=db):
            notify_old_parents(db, relations, keys)
            super().add(*objs, bulk=bulk)  # type: ignore[misc]

    add.alters_data = True  # type: ignore[attr-defined]
