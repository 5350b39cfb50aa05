"""Giving a project's own managers and querysets the state methods, with their behaviour intact."""

from copy import copy
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from django.db import models

from .queryset import StateQuerySet

M = TypeVar("M", bound=models.Model)

if TYPE_CHECKING:

    class StateManager(models.Manager[M]):
        def get_queryset(self) -> StateQuerySet[M]: ...
        def assigned_to(self, user: Any, **options: Any) -> StateQuerySet[M]: ...
        def in_state(self, path: str, **options: Any) -> StateQuerySet[M]: ...
else:
    StateManager = models.Manager.from_queryset(StateQuerySet)


def add_state_methods(model: type[models.Model]) -> None:
    """Replace each manager, declared or inherited, with a copy whose querysets have them."""
    meta = model._meta
    default = meta.default_manager
    managers = sorted(meta.managers, key=lambda manager: manager is not default)
    if not hasattr(model, "objects"):
        managers.append(models.Manager())
    meta.local_managers = []
    for original in managers:
        manager: Any = copy(original)
        manager.__class__ = _manager_class(manager.__class__)
        manager._set_creation_counter()  # Django takes the first for the default.
        model.add_to_class(manager.name or "objects", manager)
    meta._expire_cache()  # type: ignore[attr-defined]


@cache
def _manager_class(base: Any) -> Any:
    if getattr(base, "has_state_methods", False):
        return base

    class Manager(base):  # type: ignore[misc]
        has_state_methods = True
        __hash__ = base.__hash__

        def get_queryset(self, *args: Any, **kwargs: Any) -> Any:
            rows = super().get_queryset(*args, **kwargs)
            rows.__class__ = _queryset_class(rows.__class__)
            return rows

        def __eq__(self, other: Any) -> bool:
            """To makemigrations, this is still the project's own manager."""
            return isinstance(other, base) and self._constructor_args == other._constructor_args

    for name, method in base._get_queryset_methods(StateQuerySet).items():
        setattr(Manager, name, method)
    return _named_after(base, Manager)


@cache
def _queryset_class(base: Any) -> Any:
    if issubclass(base, StateQuerySet):
        return base
    if base is models.QuerySet:
        return StateQuerySet

    class QuerySet(base, StateQuerySet):  # type: ignore[misc,type-arg]
        def __reduce__(self) -> Any:
            return _unpickle, (base,), self.__getstate__()

    return _named_after(base, QuerySet)


def _unpickle(base: Any) -> Any:
    return object.__new__(_queryset_class(base))


def _named_after(base: type, subclass: type) -> type:
    for name in ("__module__", "__name__", "__qualname__"):
        setattr(subclass, name, getattr(base, name))
    return subclass
