"""Writing a step to its row, so that the rest of the project sees an ordinary save."""

from functools import cache
from itertools import chain
from typing import Any

from django.db.models import Model
from django.db.models.signals import post_save, pre_save

from .binding import Binding, bindings_of
from .restoring import set_aside_later_history
from .statements import AnyField
from .writes import Writes

_SAVE_METHODS = frozenset({"save", "save_base", "_save_table", "_do_update"})
_UNLOADED = object()


@cache
def _ordinary_fields(model: type[Model]) -> list[AnyField]:
    ours = {field for b in bindings_of(model) for field in (b.field, b.data_field)}
    fields = model._meta.concrete_fields
    return [f for f in fields if f not in ours and not f.primary_key and not f.generated]


@cache
def _stamped_fields(model: type[Model]) -> list[AnyField]:
    return [field for field in model._meta.concrete_fields if getattr(field, "auto_now", False)]


def _comparable(value: Any) -> Any:
    # A repr shows edits made in place, and tells 1 from True.
    return repr(value) if isinstance(value, dict | list | set | bytearray) else value


class FieldWatch:
    """Finds the fields that actions change."""

    def __init__(self, instance: Model) -> None:
        self.instance = instance
        self.fields = _ordinary_fields(type(instance))
        self.before = self._values()

    def _values(self) -> list[Any]:
        values = vars(self.instance)
        return [_comparable(values.get(field.attname, _UNLOADED)) for field in self.fields]

    def changes(self) -> list[AnyField]:
        """The fields changed since the last call."""
        before, self.before = self.before, self._values()
        pairs = zip(self.fields, before, self.before, strict=True)
        return [field for field, old, new in pairs if old is not new and _differs(old, new)]


def _differs(old: Any, new: Any) -> bool:
    return old != new or isinstance(old, bool) != isinstance(new, bool)


def _is_watched(model: type[Model]) -> bool:
    """Whether anything could tell a compiled UPDATE from a call to save()."""
    receivers = chain(*pre_save._live_receivers(model), *post_save._live_receivers(model))
    if any(receiver is not set_aside_later_history for receiver in receivers):
        return True
    return any(
        base is not Model
        and not _SAVE_METHODS.isdisjoint(vars(base))
        and "_save_is_transparent" not in vars(base)
        for base in model.__mro__
    )


def _is_plain(binding: Binding, field: AnyField, value: Any) -> bool:
    """Whether a placeholder in the state's own table can take the value."""
    special = hasattr(field, "get_placeholder") or hasattr(field, "get_placeholder_sql")
    return field.model is binding.model and not special and not hasattr(value, "resolve_expression")


def save_step(
    binding: Binding, watch: FieldWatch, writes: Writes, value: str, data: Any, *, quiet: bool
) -> set[str]:
    """Write the state and the fields that actions changed, and return those fields' attributes.

    A `quiet` step is no save at all, unless it changes something that the project can see.
    """
    instance = watch.instance
    model, attributes = type(instance), vars(instance)
    if instance._state.fields_cache:
        # Picks up the key of a related object that was saved after it was assigned.
        instance._prepare_related_fields_for_save("save")  # type: ignore[attr-defined]
    changed = watch.changes()
    quiet = quiet and not changed and attributes[binding.field.attname] == value
    attributes[binding.field.attname], attributes[binding.data_field.attname] = value, data
    attributes.pop(binding.loaded_key, None)
    columns = {binding.field: value, binding.data_field: data}
    key = binding.key_of(instance)
    if quiet:
        writes.change(binding.model, key, columns)
        return set()

    fields = [*changed, *(field for field in _stamped_fields(model) if field not in changed)]
    plain = all(_is_plain(binding, field, attributes[field.attname]) for field in fields)
    computed = [f for f in changed if hasattr(attributes[f.attname], "resolve_expression")]
    if plain and not _is_watched(model):
        values = {field: field.pre_save(instance, False) for field in fields}
        writes.change(binding.model, key, columns | values)
    else:
        writes.flush()
        attributes[binding.writing_key] = "asked"
        try:
            instance.save(using=writes.db, update_fields=[f.name for f in (*columns, *fields)])
        finally:
            written = attributes.pop(binding.writing_key) == "written"
        if not written:
            # The project's save() left the state out, and history must not outrun the row.
            writes.change(binding.model, key, columns)
    if changed:
        computed += [f for f in model._meta.concrete_fields if f.generated]
        computed += [field for field in changed if field.name in binding.followed]
    if computed:
        writes.flush()
        instance.refresh_from_db(using=writes.db, fields=[field.attname for field in computed])
    if fields or not plain or _is_watched(model):
        fields += watch.changes()
    return {field.attname for field in (*fields, *computed)}
