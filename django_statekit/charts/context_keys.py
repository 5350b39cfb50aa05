"""Finds what a typed context would lose: stored keys and attributes that are not its fields.

A record is a dataclass instance, a pydantic model or a dict, at any depth of the context.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from inspect import getattr_static, isfunction
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import BaseModel, RootModel

from .names import plain
from .values import IMMUTABLE, fields_of


class Record(NamedTuple):
    path: tuple[Hashable, ...]  # field names, dict keys, and the names of list items
    value: Any
    data: dict[Any, Any]  # its part of the decoded stored form
    unknown: dict[Any, Any]  # the items of `data` that `value` has no field for


def records(value: Any, data: Any, path: tuple[Hashable, ...] = ()) -> Iterator[Record]:
    """Walk a value beside its decoded stored form, as far as their shapes agree."""
    if isinstance(value, RootModel):
        value = value.root
    if type(data) is list and isinstance(value, Sequence) and len(value) == len(data):
        for item, part in zip(value, data, strict=True):
            if type(part) in (dict, list):
                yield from records(item, part, (*path, _item_name(item)))
    elif type(data) is dict and (fields := _fields(value)) is not None:
        yield Record(path, value, data, {key: data[key] for key in data if key not in fields})
        for name, item in fields.items():
            if type(data.get(name)) in (dict, list):
                yield from records(item, data[name], (*path, name))


def _fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return {plain(key): item for key, item in value.items()}
    return fields_of(value)


def _item_name(item: Any) -> str:
    """What identifies an item of a list. Its index does not, since an action may remove items."""
    fields = _fields(item) or {}
    ids = (v for key, v in fields.items() if isinstance(v, str | UUID) or str(key).endswith("_id"))
    return repr(fields.get("id") or next(ids, item))


# From the surest to the least sure: the same object, an equal one, one in the same place.
_MATCH_BY: list[Callable[[Record], Any]] = [
    lambda record: id(record.value),
    lambda record: (record.path, repr(record.value)),
    lambda record: (record.path, type(record.value)),
]


def match(old: Sequence[Record], new: Sequence[Record]) -> Iterator[tuple[Record, Record]]:
    """Pair each record that was loaded with the one that it has become, if there is one."""
    for key in _MATCH_BY:
        groups: dict[Hashable, tuple[list[Record], list[Record]]] = defaultdict(lambda: ([], []))
        for side, found in enumerate((old, new)):
            for record in found:
                groups[key(record)][side].append(record)
        old, new = [], []
        for before, after in groups.values():
            if before and len(before) == len(after):
                yield from zip(before, after, strict=True)
            else:
                old += before
                new += after


def extra_attributes(value: Any) -> dict[type, set[str]]:
    """For each class of record in the value, the public attributes that are not fields."""
    found: dict[type, set[str]] = {}
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if type(item) in IMMUTABLE or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, list | tuple | set | frozenset):
            waiting += item
        elif isinstance(item, Mapping):
            waiting += item.values()
        elif (fields := fields_of(item)) is not None:
            waiting += fields.values()
            names = getattr(item, "__dict__", {}).keys() - field_names(type(item))
            extra = found.setdefault(type(item), set())
            extra.update(name for name in names if not _is_cache(type(item), name))
    return found


def field_names(kind: Any) -> set[str]:
    return (
        set(kind.model_fields)
        if issubclass(kind, BaseModel)
        else {f.name for f in dataclasses.fields(kind)}
    )


def _is_cache(kind: type, name: str) -> bool:
    """Whether the attribute is private, or belongs to a descriptor such as `cached_property`."""
    declared = getattr_static(kind, name, None)
    return name.startswith("_") or (hasattr(declared, "__get__") and not isfunction(declared))
