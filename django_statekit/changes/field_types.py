"""A declared type as text. Class names are left out, since stored values do not hold them."""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import Enum
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import BaseModel, RootModel

from django_statekit.charts.names import plain

EACH = "*"  # in a path, stands for every value of a dict


def field_types(declared: Any) -> dict[str, str]:
    """By dotted path, which passes through lists. A type with no fields is under the empty path."""
    found = dict(_describe(declared, "", ()))
    return {path: text for path, text in found.items() if path or text != "record"}


def _describe(kind: Any, path: str, outer: tuple[Any, ...]) -> list[tuple[str, str]]:
    records: list[tuple[str, Any]] = []
    found = [(path, _text(kind, path, records))]
    for at, record in records:
        for name, inner in () if record in outer else _fields(record):
            found += _describe(inner, _join(at, name), (*outer, record))
    return found


def _text(kind: Any, path: str, records: list[tuple[str, Any]]) -> str:
    """Adds the records that the type holds to `records`, each with its path."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Annotated, Required, NotRequired):
        return _text(arguments[0], path, records)
    if origin in (Union, UnionType):
        return " | ".join(sorted({_text(each, path, records) for each in arguments}))
    if origin is Literal or _is_subclass(kind, Enum):
        return " | ".join(sorted(repr(plain(each)) for each in arguments or kind))
    if _is_subclass(kind, RootModel):
        return _text(kind.model_fields["root"].annotation, path, records)
    if _is_record(origin or kind):
        records.append((path, origin or kind))
        return "record"
    if origin and arguments:
        inside = _join(path, EACH) if _is_subclass(origin, Mapping) else path
        return f"{_name(origin)}[{', '.join(_text(each, inside, records) for each in arguments)}]"
    return _name(origin or kind)


def _name(kind: Any) -> str:
    if kind is NoneType or kind is None:
        return "None"
    return "..." if kind is ... else str(getattr(kind, "__name__", "Any"))


def _is_subclass(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def _is_record(kind: Any) -> bool:
    is_typed_dict = _is_subclass(kind, dict) and hasattr(kind, "__required_keys__")
    return dataclasses.is_dataclass(kind) or _is_subclass(kind, BaseModel) or is_typed_dict


def _fields(record: Any) -> Iterator[tuple[str, Any]]:
    if issubclass(record, BaseModel):
        return ((name, field.annotation) for name, field in record.model_fields.items())
    try:
        hints = get_type_hints(record)
    except NameError:  # The annotations name something that is local to a function.
        hints = {}
    if dataclasses.is_dataclass(record):
        return ((f.name, hints.get(f.name, f.type)) for f in dataclasses.fields(record))
    return iter((hints or record.__annotations__).items())


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
