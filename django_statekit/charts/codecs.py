"""Payloads and contexts of a declared type: validating, copying, storing and loading them."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Rational
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from . import limits
from .context_keys import Record, extra_attributes, field_names, match, records
from .errors import ChartError, Unstorable, suggestion
from .values import IMMUTABLE, decode, encode

_JSON_SCALARS = frozenset({type(None), bool, int, float, str})
_IGNORED_KEY = ("extra_forbidden", "unexpected_keyword_argument")  # pydantic's error types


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
    """Ten times faster than `deepcopy`. As after storing, no two parts are the same object."""
    if type(value) is dict:
        copied = value.copy()
        for key, item in value.items():
            if type(item) not in IMMUTABLE:
                copied[key] = _copy(item)
        return copied
    if type(value) is list:
        return [item if type(item) in IMMUTABLE else _copy(item) for item in value]
    return copy.deepcopy(value)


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

    def reads_all(self, raw: Any) -> bool:
        """Whether `parse` would ignore none of its keys."""
        return True

    def store_checked(self, value: Any) -> Any:
        """An action may have put anything in a typed field, and what is written must load again."""
        stored = self.store(value)
        try:
            self.load(stored)
        except ValidationError as error:
            problems = describe(errors_by_field(error))
            raise Unstorable(f"{self.what} is not valid: {problems}") from None
        return stored


class TypedCodec(Codec):
    """A value of a type that pydantic can validate."""

    def __init__(self, what: str, limit: int, declared: Any) -> None:
        super().__init__(what, limit)
        self.adapter: TypeAdapter[Any] = TypeAdapter(declared)
        self.is_record = dataclasses.is_dataclass(declared) or (
            isinstance(declared, type) and issubclass(declared, BaseModel)
        )

    def parse(self, raw: Any) -> tuple[Any, Any]:
        if isinstance(raw, Mapping | list | str | Rational):
            # Refuses huge input before the work of validating it.
            encode(raw, self.what, self.limit, lambda unknown: None)
        value = self.adapter.validate_python({} if raw is None and self.is_record else raw)
        stored = self.store(value)
        # pydantic does not check the fields of an instance, so load it again. Otherwise copy it:
        # parts typed Any are still the caller's objects, which an action must not change.
        return (self.load(stored) if value is raw else copy.deepcopy(value)), stored

    def reads_all(self, raw: Any) -> bool:
        try:
            self.adapter.validate_python(raw, extra="forbid")
        except ValidationError as error:
            return not any(detail["type"] in _IGNORED_KEY for detail in error.errors())
        return True

    def store(self, value: Any) -> Any:
        try:
            plain = self.adapter.dump_python(value, by_alias=False, round_trip=True, warnings=False)
            return encode(plain, self.what, self.limit, to_jsonable_python)
        except PydanticSerializationError as error:
            raise Unstorable(f"{self.what} cannot be stored: {error}") from error

    def load(self, stored: Any) -> Any:
        data = {} if stored is None and self.is_record else decode(stored)
        validate = partial(self.adapter.validate_python, strict=False, by_alias=False, by_name=True)
        try:
            return validate(data)
        except ValidationError as error:
            refused = {detail["loc"][-1] for detail in error.errors() if detail["loc"]}
        # Newer code may have stored keys that a type with extra="forbid" refuses. Leave out only
        # those, since a type with extra="allow" in the same value needs its own.
        for record in list(records(validate(data, extra="ignore"), data)):
            for key in refused & record.unknown.keys():
                del record.data[key]
        return validate(data)


class ContextCodec(Codec):
    """Also keeps the stored keys that today's code does not know."""

    def copy(self, context: Any) -> Any:
        return copy.deepcopy(context)

    def surely_loads_unchanged(self, context: Any) -> bool:
        return False

    def check_attributes(self, old: Any, new: Any) -> None:
        """Raise if a step has set an attribute that storing would lose."""

    def with_unknown_keys(self, old: Any, new: Any) -> Any:
        """The context that an action assigns, plus the undeclared keys that the old one holds."""
        return new

    def unknown_records(self, context: Any, stored: Any) -> Sequence[Record]:
        """The records of a context that was just loaded, if loading left out any stored key."""
        return ()

    def dump(self, context: Any, loaded: Sequence[Record]) -> Any:
        """The stored form, with the keys that loading left out put back."""
        return self.store_checked(context)


class TypedContextCodec(TypedCodec, ContextCodec):
    """A dataclass or a pydantic model."""

    def check_attributes(self, old: Any, new: Any) -> None:
        found = extra_attributes(new)
        if not any(found.values()):
            return
        # What `__post_init__` or a validator derives is there again after loading.
        derived = extra_attributes(self.load(self.store_checked(new)))
        before = extra_attributes(old)
        for kind in found.keys() & derived.keys():
            for name in sorted(found[kind] - derived[kind] - before.get(kind, set())):
                raise Unstorable(
                    f'{self.what} cannot keep "{name}", which is not a field of {kind.__name__}.'
                    + (
                        suggestion(name, field_names(kind))
                        or " Declare it as a field, with a default."
                    )
                )

    def with_unknown_keys(self, old: Any, new: Any) -> Any:
        # A model with extra="allow" holds its unknown keys itself, as a dict does.
        if type(new) is type(old) and isinstance(old, BaseModel) and old.model_extra:
            return new.model_copy(update=old.model_extra | new.model_extra)
        return new

    def unknown_records(self, context: Any, stored: Any) -> Sequence[Record]:
        found = list(records(context, decode(stored)))
        return found if any(record.unknown for record in found) else ()

    def dump(self, context: Any, loaded: Sequence[Record]) -> Any:
        stored = self.store_checked(context)
        if not loaded:
            return stored
        expected = self.store(self.load(stored))
        for key in dict.fromkeys(key for record in loaded for key in record.unknown):
            data = decode(stored)
            for old, new in match(loaded, list(records(context, data))):
                if key in old.unknown:
                    new.data.setdefault(key, old.unknown[key])
            restored = encode(data, self.what, self.limit)
            # A key that a validator reads, such as a field's old name, is not unknown. Put back,
            # it would overwrite the field at every load.
            with suppress(ValidationError):
                if self.store(self.load(restored)) == expected:
                    stored = restored
        return stored


class DictContextCodec(ContextCodec):
    """A dict whose missing keys take their defaults, so that a chart can add some later."""

    def __init__(self, what: str, limit: int, defaults: Mapping[Any, Any]) -> None:
        super().__init__(what, limit)
        self.defaults = self.store(defaults)
        self._declared = frozenset(decode(self.defaults))

    def load(self, stored: Any) -> Any:
        if not (stored or self.defaults):
            return {}
        return {**decode(self.defaults), **decode(stored or {})}

    def store_checked(self, value: Any) -> Any:
        stored = {} if value == {} else self.store(value)
        if type(value) is not dict and not isinstance(decode(stored), dict):
            raise Unstorable(f"{self.what} must be a dict.")
        return stored

    def copy(self, context: Any) -> Any:
        return _copy(context)

    def surely_loads_unchanged(self, context: Any) -> bool:
        is_whole = type(context) is dict and self._declared.issubset(context)
        return is_whole and _JSON_SCALARS.issuperset(map(type, context.values()))

    def with_unknown_keys(self, old: Any, new: Any) -> Any:
        # With no declared keys, there is no telling the chart's own keys from unknown ones.
        if not (self._declared and isinstance(old, Mapping) and isinstance(new, Mapping)):
            return new
        unknown = {key: old[key] for key in old if key not in self._declared and key not in new}
        return {**new, **unknown} if unknown else new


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


def context_codec(machine: str, declared: Any) -> ContextCodec:
    what = f'The context of machine "{machine}"'
    try:
        if declared is None or isinstance(declared, Mapping):
            return DictContextCodec(what, limits.CONTEXT_SIZE, declared or {})
        if isinstance(declared, type):
            codec = TypedContextCodec(what, limits.CONTEXT_SIZE, declared)
            if codec.is_record:
                codec.store(codec.load(None))
                return codec
    except ValidationError as error:
        problems = describe(errors_by_field(error))
        raise ChartError(f"{what} needs a default for every field ({problems}).") from error
    except Unstorable as error:
        raise ChartError(str(error)) from error
    except PydanticUserError as error:
        raise ChartError(f"{what} cannot be used: {error}") from error
    raise ChartError(f"{what} must be a dataclass, a pydantic model class or a dict of defaults.")
