"""The private parts of `Model.save()`: hooks around each table's write, and who can see a save."""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal

from django.db.models import Model, QuerySet
from django.db.models.signals import post_save, pre_save
from django.db.models.sql import compiler
from django.dispatch import Signal

from .patches import is_patched
from .select_sql import AnyField

Names = Collection[str] | None
Save = Callable[[Names], bool]
"""Updates or inserts one table's part of a row, given `update_fields`. True if it updated."""
Update = Callable[[QuerySet[Any], dict[AnyField, Any]], Any]
"""Sets fields on the instance's row among these rows. The result is false if it was not there."""

UPDATED: Any = [()]  # what an `Update` returns for a row that it found

_SAVE_METHODS = ("save", "save_base", "_save_table", "_do_update")


class HookedModel(Model):  # noqa: DJ008, as it is abstract
    """Unlike `save_base()`, these hooks come after `pre_save` receivers, and see raw saves."""

    if not TYPE_CHECKING:
        # Pyright would reject every `Meta` that does not extend this one.
        class Meta:
            abstract = True

    def _around_table(
        self, save: Save, table: type[Model], db: str, names: Names, raw: bool
    ) -> bool:
        raise NotImplementedError

    def _around_update(
        self, update: Update, rows: QuerySet[Any], values: dict[AnyField, Any], names: Names
    ) -> Any:
        raise NotImplementedError

    def _save_table(
        self,
        raw: bool = False,
        cls: Any = None,
        force_insert: Any = False,
        force_update: bool = False,
        using: Any = None,
        update_fields: Names = None,
    ) -> bool:
        save_table = super()._save_table  # type: ignore[misc]
        save = partial(save_table, raw, cls, force_insert, force_update, using)
        return self._around_table(save, cls, using, update_fields, raw)

    def _do_update(
        self,
        base_qs: Any,
        using: Any,
        pk_val: Any,
        values: Any,
        update_fields: Any,
        *rest: Any,
        **named: Any,
    ) -> Any:
        do_update = super()._do_update

        def update(rows: QuerySet[Any], chosen: dict[AnyField, Any]) -> Any:
            triples = [(field, None, value) for field, value in chosen.items()]
            return do_update(rows, using, pk_val, triples, update_fields, *rest, **named)

        by_field = {field: value for field, _, value in values}
        return self._around_update(update, base_qs, by_field, update_fields)


def take_related_keys(instance: Model) -> None:
    """Take the key of a related object that was saved after it was assigned, as save() does."""
    if vars(instance._state).get("fields_cache"):
        instance._prepare_related_fields_for_save("save")  # type: ignore[attr-defined]


def overrides(model: type[Model], methods: Collection[str]) -> bool:
    return any(not names.isdisjoint(methods) for names in _namespaces(model))


@cache
def _namespaces(model: type[Model]) -> list[Any]:
    """Live views, so that a save() which is patched in later is noticed."""
    bases = (base for base in model.__mro__ if base is not Model)
    return [vars(b).keys() for b in bases if not b.__module__.startswith("django_statekit.")]


@cache
def self_setting_fields(model: type[Model]) -> list[AnyField]:
    """Those with a `pre_save()` that is not Django's, which may work the value out from others."""
    return [
        field
        for field in model._meta.concrete_fields
        if not type(field).pre_save.__module__.startswith(("django.", "django_statekit."))
    ]


def has_receivers(signal: Signal) -> bool:
    """For any sender. Unlike `has_listeners()`, it takes no lock."""
    return bool(signal.receivers)


def save_observers(model: type[Model]) -> Literal["none", "receivers", "wrappers"]:
    """What could tell a compiled UPDATE from a call to `save()`.

    Receivers and fields come before or after the UPDATE. Wrappers surround it, and see its errors.
    """
    if overrides(model, _SAVE_METHODS) or is_patched(Model, *_SAVE_METHODS) or may_cache_queries():
        return "wrappers"
    is_heard = pre_save.has_listeners(model) or post_save.has_listeners(model)
    return "receivers" if is_heard or self_setting_fields(model) else "none"


def may_cache_queries() -> bool:
    """A query cache answers above the cursor, and learns of writes from the ORM's own calls."""
    return (
        is_patched(compiler.SQLCompiler, "execute_sql")
        or is_patched(compiler.SQLUpdateCompiler, "execute_sql")
        or is_patched(QuerySet, "_fetch_all", "count", "exists", "update")
    )
