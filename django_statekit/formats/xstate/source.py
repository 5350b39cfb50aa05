"""Gets an XState config from a dict, JSON text or a file, within limits."""

import json
from collections.abc import Mapping
from os import PathLike
from typing import Any, NoReturn, TypeAlias

from django_statekit.charts import limits
from django_statekit.charts.errors import ChartError

Source: TypeAlias = Mapping[str, Any] | str | bytes | PathLike[str]

MAX_SIZE = 16 * 1024 * 1024
MAX_VALUES = 1_000_000
# Each level of states takes two of JSON.
MAX_DEPTH = 2 * limits.CHART_DEPTH + limits.VALUE_DEPTH

_TOO_DEEP = f"nests deeper than the limit of {MAX_DEPTH} levels."


def load(source: Source) -> Mapping[str, Any]:
    if isinstance(source, PathLike) or (isinstance(source, str) and _is_path(source)):
        try:
            with open(source, "rb") as file:
                source = file.read(MAX_SIZE + 1)
        except (OSError, ValueError) as error:
            _fail(f"is not JSON text, nor a file that can be read: {str(error)[:300]}.")
    config = _parse(source) if isinstance(source, str | bytes) else source
    if not isinstance(config, Mapping):
        _fail(f"must be a JSON object, not {type(config).__name__}.")
    if config.keys() >= {"order", "transitions"} or config.keys() >= {"config", "implementations"}:
        _fail(
            "is a whole machine, as JSON.stringify(machine) writes it. Export its config "
            "instead: JSON.stringify(machine.config)."
        )
    _measure(config)
    return config


def _fail(problem: str) -> NoReturn:
    raise ChartError(f"The XState config {problem}") from None


def _is_path(text: str) -> bool:
    return text.endswith(".json") or not any(mark in text for mark in "{[\n")


def _parse(text: str | bytes) -> Any:
    if len(text) > MAX_SIZE:
        _fail(f"is larger than the limit of {MAX_SIZE // 2**20} MiB.")
    try:
        unmarked = text.removeprefix("\ufeff") if isinstance(text, str) else text
        return json.loads(unmarked, object_pairs_hook=_without_duplicates)
    except RecursionError:
        _fail(_TOO_DEEP)
    except ValueError as error:
        _fail(f"is not valid JSON: {error}. Export it as JSON (not JavaScript), in UTF-8.")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            _fail(f'has the key "{key}" twice in one object. Merge the two, or rename one.')
        found[key] = value
    return found


def _measure(config: Mapping[str, Any]) -> None:
    """Checks size and depth without recursion, so a dict that contains itself is refused too."""
    level: list[Any] = [config]
    room = MAX_VALUES
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, Mapping | list | tuple):
                below += value.values() if isinstance(value, Mapping) else value
                if len(below) > room:
                    _fail(f"holds more values than the limit of {MAX_VALUES:,}.")
        if not below:
            return
        level, room = below, room - len(below)
    _fail(_TOO_DEEP)
