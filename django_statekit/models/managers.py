"""Giving a project's own managers and querysets the state methods, with their behaviour intact."""

from copy import copy
from datetime import date, timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, overload

from django.db import models

from .queryset import StateQuerySet

M = TypeVar("M", bound=models.Model, covariant=True)

if TYPE_CHECKING:

    class StateManager(models.Manager[M, StateQuerySet[M]]):
        def assigned_to(
            self, user: Any, *, event: str | None = None, field: str | None = None
        ) -> StateQuerySet[M]: ...
        def in_state(
            self,
            path: str,
            *,
            longer_than: timedelta | float | None = None,
            field: str | None = None,
        ) -> StateQuerySet[M]: ...
        def with_state_at(
            self, moment: date | models.F, *, field: str | None = None
        ) -> StateQuerySet[M]: ...

    class DefaultManager:
        """Unlike an annotation, this lets a model declare a manager of another type."""

        @overload
        def __get__(self, instance: None, owner: type[M]) -> StateManager[M]: ...
        @overload
        def __get__(self, instance: object, owner: type) -> Any: ...
        def __get__(self, instance: object, owner: type) -> Any: ...
else:

    class StateManager(models.Manager):
        """django-stubs' plugin types a manager that no model declares by its class at run time."""


def add_state_methods(model: type[models.Model]) -> None:
    """Replace each manager, declared or inherited, with a copy whose querysets have them."""
    meta = model._meta
    default = meta.default_manager
    managers = sorted(meta.managers, key=lambda manager: manager is not default)
    if not hasattr(model, "objects"):
        managers.append(StateManager())
    meta.local_managers = []
    for original in managers:
        manager: Any = copy(original)
        base: Any = StateManager if manager.auto_created else manager.__class__
        manager.__class__ = _manager_class(base)
        manager._set_creation_counter()  # Django takes the first for the default.
        model.add_to_class(manager.name or "objects", manager)
    meta._expire_cache()  # type: ignore[attr-defined]


@cache
def _manager_class(base: Any) -> Any:
    if getattr(base, "has_state_methods", False):
        return base

    bases = [base]
    if "_queryset_class" in vars(base):
        # The plugin knows a class that `from_queryset()` made by its name and its first base's.
        parent = base.__bases__[0]
        bases.insert(0, _named_after(parent, type("", (parent,), {})))

    class Manager(*bases):  # type: ignore[misc]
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
