"""The stored form of payloads, contexts and results.

It is JSON that every supported database returns unchanged. A value that JSON or a database would
alter becomes a one-key object such as `{"$decimal": "1.50"}`, so it comes back with its type.
"""

import dataclasses
import math
import pickle
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any
from uuid import UUID

from pydantic import BaseModel, SecretStr

from . import limits
from .errors import Unstorable

IMMUTABLE = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta}
)
UNSTORABLE_CHARACTER = re.compile("[\x00\ud800-\udfff]")
_TOO_MANY_DIGITS = 10**limits.INTEGER_DIGITS

# Each is (tag, type, write, read). A datetime is also a date, so it comes first.
_TAGGED: list[tuple[str, type, Callable[[Any], Any], Callable[[Any], Any]]] = [
    ("$decimal", Decimal, str, Decimal),
    ("$datetime", datetime, datetime.isoformat, datetime.fromisoformat),
    ("$date", date, date.isoformat, date.fromisoformat),
    ("$time", time, time.isoformat, time.fromisoformat),
    (
        "$duration",
        timedelta,
        lambda d: [d.days, d.seconds, d.microseconds],
        lambda d: timedelta(*d),
    ),
    ("$uuid", UUID, str, UUID),
    ("$bytes", bytes, lambda raw: b64encode(raw).decode(), b64decode),
    ("$secret", SecretStr, SecretStr.get_secret_value, SecretStr),
    ("$int", int, hex, lambda digits: int(digits, 16)),
    ("$float", float, float.__repr__, float),
]
_READERS = {tag: read for tag, _, _, read in _TAGGED}


def encode(
    value: Any, what: str, limit: int, other: Callable[[Any], Any] | None = None, depth: int = 0
) -> Any:
    """The stored form of `value`. `other` converts types that have no form of their own."""
    return None if value is None else _Encoder(what, limit, other).encode(value, depth)


def decode(stored: Any) -> Any:
    if type(stored) is list:
        return [decode(item) for item in stored]
    if type(stored) is not dict:
        return stored
    if len(stored) == 1:
        [(key, inner)] = stored.items()
        if key in _READERS:
            return _READERS[key](inner)
        if key == "$dict":
            return {decode(name): decode(item) for name, item in inner}
    return {key: decode(item) for key, item in stored.items()}


def conceal(stored: Any) -> Any:
    """A stored form with its secrets masked, for history."""
    if type(stored) is list:
        return [conceal(item) for item in stored]
    if type(stored) is not dict:
        return stored
    if stored.keys() == {"$secret"}:
        return "**********"
    return {key: conceal(item) for key, item in stored.items()}


def fingerprint(value: Any) -> bytes | None:
    """Bytes that differ after any edit made in place, even one that `==` and `repr` miss."""
    with suppress(Exception):
        return pickle.dumps(value)
    return None


def scrub(text: str) -> str:
    """Replace the characters that a database refuses, in free text such as an error message."""
    return UNSTORABLE_CHARACTER.sub("\ufffd", text)


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or pydantic instance, whatever it chooses to serialise."""
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


class _Encoder:
    """Counts size as it goes, so a huge or circular value is refused early."""

    def __init__(self, what: str, limit: int, other: Callable[[Any], Any] | None) -> None:
        self.what = what
        self.limit = self.room = limit
        self.other = other

    def encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self.room -= len(value) + 2 if kind is str else 4
        if self.room < 0:
            raise Unstorable(f"{self.what} is larger than the limit of {self.limit // 1024} KiB.")
        if kind is str:
            if UNSTORABLE_CHARACTER.search(value):
                raise Unstorable(f"{self.what} holds a NUL or a lone surrogate character.")
            return value
        if value is None or kind is bool or (kind is int and -(2**63) <= value < 2**63):
            return value
        if kind is float:
            if not math.isfinite(value):
                raise Unstorable(f"{self.what} holds {value}, which JSON has no number for.")
            # PostgreSQL returns 1e22 as an integer and -0.0 as 0.0.
            if abs(value) < 1e15 and (value or math.copysign(1, value) > 0):
                return value
        if depth >= limits.VALUE_DEPTH:
            raise Unstorable(f"{self.what} nests deeper than the limit of {limits.VALUE_DEPTH}.")
        return self._composite(value, depth + 1)

    def _composite(self, value: Any, depth: int) -> Any:
        if isinstance(value, (list, tuple)):
            return [self.encode(item, depth) for item in value]
        if isinstance(value, (dict, Mapping)):  # The abstract class alone is slow to check.
            return self._mapping(value, depth)
        if isinstance(value, Enum):
            return self.encode(value.value, depth)
        if isinstance(value, str):
            return self.encode(str.__str__(value), depth)
        if (
            isinstance(value, int | Fraction)
            and max(map(abs, value.as_integer_ratio())) >= _TOO_MANY_DIGITS
        ):
            raise Unstorable(
                f"{self.what} holds an integer longer than the limit of "
                f"{limits.INTEGER_DIGITS:,} digits. Use text or bytes for it."
            )
        for tag, kind, write, _ in _TAGGED:
            if isinstance(value, kind):
                return {tag: self.encode(write(value), depth)}
        if (fields := fields_of(value)) is not None:
            return self.encode(fields, depth)
        if self.other:
            return self.encode(self.other(value), depth)
        raise Unstorable(
            f"{self.what} holds a value of type {type(value).__name__}, which cannot be stored. "
            "Use JSON values, Decimal, UUID, dates and times."
        )

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> Any:
        keys, is_plain = [], True
        for key in value:
            keys.append(name := self.encode(key, depth))
            if type(name) is str:
                continue
            is_plain = False
            if type(decode(name)) in (list, dict):
                raise Unstorable(
                    f"{self.what} has a {type(key).__name__} as a key, which is unstorable."
                )
        if not is_plain or (len(keys) == 1 and keys[0].startswith("$")):
            return {"$dict": self.encode(list(value.items()), depth)}
        stored = {}
        for name, item in zip(keys, value.values()):  # noqa: B905, as `strict` is slow
            stored[name] = self.encode(item, depth)
        return stored
