"""Column and index types of the library's own tables."""

from __future__ import annotations

import json
import os
import sys
import time
from datetime import UTC, datetime
from hashlib import sha256
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

from .charts.values import decode, encode

if TYPE_CHECKING:
    _DateTimeField = models.DateTimeField[Any, Any]
else:
    _DateTimeField = models.DateTimeField


def new_id() -> UUID:
    """A version 7 UUID: made without asking the database, and ordered by time for its indexes."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    high = milliseconds << 16 | 0x7000 | nanoseconds >> 8
    return UUID(int=high << 64 | 2 << 62 | int.from_bytes(os.urandom(8)) >> 2)


def digest(*parts: str) -> str:
    """Keys are stored hashed: they can be long or private, and MySQL compares text loosely."""
    return sha256(ascii(parts).encode()).hexdigest()


class UTCField(_DateTimeField):
    """Aware and stored in UTC even with `USE_TZ` off, so a clock change moves no deadline."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str | None:
        return "timestamp" if connection.vendor == "postgresql" else super().db_type(connection)

    def get_db_prep_value(
        self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> Any:
        moment = value if isinstance(value, datetime) else self.to_python(value)
        naive = moment and moment.astimezone(UTC).replace(tzinfo=None)
        return connection.ops.adapt_datetimefield_value(naive)

    def from_db_value(self, value: datetime | None, *args: Any) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class LiveIndex(models.Index):
    """Can be added to a table that is in use, from a migration that is not atomic.

    On PostgreSQL it has only the rows that match `where`. Django's own `condition` would give every
    project on MySQL a warning.
    """

    def __init__(self, *, where: models.Q, **options: Any) -> None:
        super().__init__(**options)
        self.where = where

    def deconstruct(self) -> Any:
        path, args, kwargs = super().deconstruct()
        return path, args, kwargs | {"where": self.where}

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **options: Any) -> Any:
        connection, condition = schema_editor.connection, None
        if connection.vendor == "postgresql":
            condition, options["concurrently"] = self.where, not connection.in_atomic_block
        index = models.Index(fields=self.fields, name=self.name, condition=condition)
        return index.create_sql(model, schema_editor, using, **options)


class _ValueDecoder(json.JSONDecoder):
    def decode(self, s: str, *args: Any) -> Any:
        return decode(super().decode(s))


class ValueField(models.JSONField):
    """JSON that also keeps Decimal, UUID, dates and times, in the database and in fixtures."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.decoder = _ValueDecoder  # for the database's text, and for XML fixtures

    def deconstruct(self) -> Any:
        name, path, args, kwargs = super().deconstruct()
        del kwargs["decoder"]
        return name, path, args, kwargs

    def get_prep_value(self, value: Any) -> Any:
        # An entry's outputs hold each payload two lists down.
        return encode(value, "The value", sys.maxsize, depth=-2)

    def value_from_object(self, obj: models.Model) -> Any:
        return self.get_prep_value(super().value_from_object(obj))

    def to_python(self, value: Any) -> Any:
        return decode(value)
