"""Payloads and contexts of a declared type: validating, copying, storing and loading them."""

import copy
import dataclasses
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from . import limits
from .errors import ChartError, Unstorable
from .values import decode, encode, fingerprint

_ABSENT = object()
_COUNTING = (int, float, bool)
IMMUTABLE = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta}
)


def errors_by_field(error: ValidationError) -> dict[str, list[str]]:
    """Messages by dotted field path. They leave out the values, which may be private."""
    errors: dict[str, list[str]] = {}
    for detail in error.errors(include_input=False, include_url=False, include_context=False):
        errors.setdefault(".".join(map(str, detail["loc"])), []).append(detail["msg"])
    return errors


def describe(errors: dict[str, list[str]]) -> str:
    shown = [f"{name}: {found[0]}" if name else found[0] for name, found in errors.items()]
    return "; ".join(shown[:10])


def _copy(value: Any) -> Any:
    """Ten times faster than `deepcopy` on dicts and lists. Like storing, it shares nothing."""
    if type(value) is dict:
        twin = value.copy()
        for key, item in value.items():
            if type(item) not in IMMUTABLE:
                twin[key] = _copy(item)
        return twin
    if type(value) is list:
        return [item if type(item) in IMMUTABLE else _copy(item) for item in value]
    return copy.deepcopy(value)


def _only_counted(old: dict[Any, Any], new: dict[Any, Any], counters: dict[Any, Any]) -> bool:
    """Numbers and flags are the commonest changes to a context, and cannot make it unstorable."""
    for key, value in new.items():
        if type(value) is counters.get(key) and abs(value) < 10**15:
            continue
        before = old.get(key, _ABSENT)
        if value is before:
            continue
        found = type(value) in (dict, list) and fingerprint(value)
        if not found or found != fingerprint(before):
            return False
    return True


class Codec:
    """Any storable value."""

    def __init__(self, what: str, limit: int) -> None:
        self.what = what
        self.limit = limit

    def parse(self, raw: Any) -> tuple[Any, Any]:
        """The value as it will be read back, and its stored form."""
        stored = self.store(raw)
        return self.load(stored), stored

    def store(self, value: Any) -> Any:
        return encode(value, self.what, self.limit)

    def load(self, stored: Any) -> Any:
        return decode(stored)

    def store_checked(self, value: Any) -> Any:
        """An action may have put anything in a typed field, and what is written must load again."""
        stored = self.store(value)
        try:
            self.load(stored)
        except ValidationError as error:
            problems = describe(errors_by_field(error))
            raise Unstorable(f"{self.what} is not valid: {problems}") from None
        return stored

    def check_change(self, old: Any, new: Any) -> None:
        """Raise unless `new` can be stored, given that `old` can."""
        self.store_checked(new)

    def copy(self, value: Any) -> Any:
        return copy.deepcopy(value)


class TypedCodec(Codec):
    """A value of a type that pydantic can validate."""

    def __init__(self, what: str, limit: int, declared: Any) -> None:
        super().__init__(what, limit)
        self.adapter: TypeAdapter[Any] = TypeAdapter(declared)
        self.is_record = dataclasses.is_dataclass(declared) or (
            isinstance(declared, type) and issubclass(declared, BaseModel)
        )
        self._copies_by_dict = dataclasses.is_dataclass(declared) and "__slots__" not in vars(
            declared
        )
        self._declared = declared

    @cached_property
    def _counters(self) -> dict[str, type]:
        """The fields of a dataclass that take any integer, any float or either flag."""
        if not self._copies_by_dict or hasattr(self._declared, "__pydantic_validator__"):
            return {}
        # Any validator may look at any field. The schema's names for them all start alike.
        has_validators = "'function-" in repr(dict(self.adapter.core_schema))
        if has_validators or hasattr(self._declared, "__post_init__"):
            return {}
        return {
            field.name: kind
            for field in dataclasses.fields(self._declared)
            if (kind := type(field.default)) in _COUNTING
            and field.type in (kind, kind.__name__)
            and not field.metadata
        }

    def parse(self, raw: Any) -> tuple[Any, Any]:
        if isinstance(raw, Mapping | list | str):
            # Refuses huge input before the work of validating it.
            encode(raw, self.what, self.limit, lambda unknown: None)
        value = self.adapter.validate_python({} if raw is None and self.is_record else raw)
        stored = self.store(value)
        # pydantic trusts an instance that it is handed, whatever its fields hold.
        # It also passes on what is typed Any, which an action must not change for the caller.
        return (self.load(stored) if value is raw else copy.deepcopy(value)), stored

    def store(self, value: Any) -> Any:
        try:
            plain = self.adapter.dump_python(value, by_alias=False, round_trip=True, warnings=False)
            return encode(plain, self.what, self.limit, to_jsonable_python)
        except PydanticSerializationError as error:
            raise Unstorable(f"{self.what} cannot be stored: {error}") from error

    def load(self, stored: Any) -> Any:
        plain = {} if stored is None and self.is_record else decode(stored)
        return self.adapter.validate_python(plain, strict=False, by_alias=False, by_name=True)

    def check_change(self, old: Any, new: Any) -> None:
        comparable = self._counters and type(new) is type(old)
        if not (comparable and _only_counted(old.__dict__, new.__dict__, self._counters)):
            self.store_checked(new)

    def copy(self, value: Any) -> Any:
        # Not `_copy`: an attribute that is worked out from others may share their objects.
        if not (self._copies_by_dict and IMMUTABLE.issuperset(map(type, vars(value).values()))):
            return copy.deepcopy(value)
        twin = object.__new__(type(value))
        object.__setattr__(twin, "__dict__", vars(value).copy())
        return twin


class DictCodec(Codec):
    """A dict whose missing keys take their defaults, so that a chart can add some later."""

    def __init__(self, what: str, limit: int, defaults: Mapping[Any, Any]) -> None:
        super().__init__(what, limit)
        self.defaults = self.store(defaults)
        self._counters = {k: type(v) for k, v in defaults.items() if type(v) in _COUNTING}

    def load(self, stored: Any) -> Any:
        if not (stored or self.defaults):
            return {}
        return {**decode(self.defaults), **decode(stored or {})}

    def store_checked(self, value: Any) -> Any:
        stored = {} if value == {} else self.store(value)
        if type(value) is not dict and not isinstance(decode(stored), dict):
            raise Unstorable(f"{self.what} must be a dict.")
        return stored

    def check_change(self, old: Any, new: Any) -> None:
        if type(new) is not dict or not _only_counted(old, new, self._counters):
            self.store_checked(new)

    copy = staticmethod(_copy)


ANY_PAYLOAD = Codec("The payload", limits.PAYLOAD_SIZE)


def payload_codec(machine: str, event: str, declared: Any) -> Codec:
    if declared is None:
        return ANY_PAYLOAD
    try:
        return TypedCodec(ANY_PAYLOAD.what, ANY_PAYLOAD.limit, declared)
    except PydanticUserError as error:
        raise ChartError(
            f'Machine "{machine}": the payload type of "{event}" cannot be used: {error}'
        ) from error


def context_codec(machine: str, declared: Any) -> Codec:
    what = f'The context of machine "{machine}"'
    try:
        if declared is None or isinstance(declared, Mapping):
            return DictCodec(what, limits.CONTEXT_SIZE, declared or {})
        if isinstance(declared, type):
            shape = TypedCodec(what, limits.CONTEXT_SIZE, declared)
            if shape.is_record:
                shape.store(shape.load(None))
                return shape
    except ValidationError as error:
        problems = describe(errors_by_field(error))
        raise ChartError(f"{what} needs a default for every field ({problems}).") from error
    except (PydanticUserError, Unstorable) as error:
        raise ChartError(f"{what} cannot be used: {error}") from error
    raise ChartError(f"{what} must be a dataclass, a pydantic model class or a dict of defaults.")
