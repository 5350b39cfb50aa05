"""Errors, payloads, times and durations as people read them."""

import json
from collections.abc import Iterator, Mapping
from datetime import date, datetime, timedelta
from typing import Any

from django.utils import dateformat, timezone
from django.utils.formats import date_format, localize, number_format
from django.utils.translation import gettext as _

from django_statekit.charts.names import humanize
from django_statekit.machine import Machine
from django_statekit.rejections import BROKEN_RULE, explain


def first_line(text: str) -> str:
    return text.partition("\n")[0][:200]


def error_words(text: str) -> str:
    """An error's message without its class, unless the message alone would say too little."""
    name, colon, message = first_line(text).partition(": ")
    if " " in name:
        return first_line(text)
    return message if " " in message else f"{name.rpartition('.')[2]}{colon}{message}".rstrip(": ")


def failure(error: Exception) -> str:
    if isinstance(error, BROKEN_RULE):
        return explain(error)
    return first_line(f"{type(error).__name__}: {error}")


def as_json(value: Any) -> str:
    def with_text_keys(part: Any) -> Any:
        if isinstance(part, dict):
            return {str(key): with_text_keys(item) for key, item in part.items()}
        return [*map(with_text_keys, part)] if isinstance(part, list) else part

    return json.dumps(with_text_keys(value), ensure_ascii=False, default=str)


def facts(payload: Any) -> list[tuple[str, str]]:
    """The name and text of each value in a payload. One that is a single value has no name."""
    return [] if payload is None else list(_facts(payload, ""))


def _facts(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        value = dict(enumerate(value, 1))
    if not isinstance(value, dict):
        yield name, _text(value)
        return
    for key, item in value.items():
        yield from _facts(item, f"{name}, {key}".replace("_", " ") if name else humanize(str(key)))


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value)) or "-"
    if isinstance(value, bool):
        return _("Yes") if value else _("No")
    if isinstance(value, datetime):
        return moment(value)
    if isinstance(value, timedelta) and value > timedelta(0):
        return duration(value.total_seconds())
    if value is None or value == "":
        return "-"
    return str(localize(value) if isinstance(value, date) else value)


def tally(machine: Machine, counts: Mapping[str, int]) -> str:
    """Rows by state."""
    parts = (f"{machine.label(value or '')}: {number(count)}" for value, count in counts.items())
    return f"{', '.join(sorted(parts))}."


def moment(time: datetime) -> str:
    """In the user's zone. A naive time is in the project's."""
    if timezone.is_naive(time):
        time = timezone.make_aware(time, timezone.get_default_timezone())
    local = timezone.localtime(time)
    return f"{date_format(local)}, {dateformat.format(local, 'H:i:s T')}"


def number(count: int) -> str:
    return number_format(count, use_l10n=True, force_grouping=True)


def duration(seconds: float) -> str:
    """In its two largest units, such as "3 h 20 min"."""
    if seconds < 1:
        return _("%d ms") % round(seconds * 1000)
    units = [(86400, _("%d d")), (3600, _("%d h")), (60, _("%d min")), (1, _("%d s"))]
    left = round(seconds)
    parts = []
    for size, form in [unit for unit in units if unit[0] <= left][:2]:
        count, left = divmod(left, size)
        if count:
            parts.append(form % count)
    return " ".join(parts)
