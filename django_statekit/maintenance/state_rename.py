"""Renaming a state in everything that a row stores, without using the chart."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from django_statekit.charts.nodes import work_name
from django_statekit.rows.state_data import entered_key


def _is_within(path: str, state: str) -> bool:
    return f"{path}.".startswith(f"{state}.")


def path_prefixes(path: str) -> list[str]:
    """The paths from a top-level state down to this one."""
    parts = path.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


@dataclass(frozen=True)
class Rename:
    old: str
    new: str

    def path(self, path: str) -> str:
        is_moved_already = _is_within(self.new, self.old) and _is_within(path, self.new)
        if is_moved_already or not _is_within(path, self.old):
            return path
        renamed = self.new + path.removeprefix(self.old)
        if _is_within(self.old, self.new) and _is_within(renamed, self.old):
            raise ValueError(
                f'Renaming "{self.old}" to "{self.new}" would turn "{path}" into "{renamed}", '
                f'which cannot be told from a state that has yet to move. Rename "{path}" first.'
            )
        return renamed

    def value(self, value: str) -> str:
        leaves = value.split("|")
        renamed = list(map(self.path, leaves))
        return value if renamed == leaves else "|".join(sorted(set(renamed)))

    def job_name(self, name: str) -> str:
        path, _, label = name.partition("|")
        return work_name(self.path(path), label)

    def history(self, remembered: dict[str, list[str]]) -> dict[str, list[str]]:
        def kept(history: str, paths: Iterable[str]) -> list[str]:
            # A state that has moved out of a history state's parent is forgotten.
            parent = history.rpartition(".")[0]
            renamed = dict.fromkeys(map(self.path, paths))
            return [path for path in renamed if not parent or path.startswith(f"{parent}.")]

        return {key: kept(key, paths) for key, paths in _rekeyed(remembered, self.path).items()}

    def data(self, data: dict[str, Any]) -> dict[str, Any]:
        renamed = data.copy()
        for part in data.keys() & {"timers", "roles", "invocations", "jobs", "ticks"}:
            renamed[part] = _rekeyed(data[part], self.job_name)
        if "history" in data:
            renamed["history"] = self.history(data["history"])
        if "value" in data and (value := self.value(data["value"])) != data["value"]:
            renamed.update(value=value, entered=self._entered(data.get("entered", {}), value))
        return renamed

    def _entered(self, entered: dict[str, float], value: str) -> dict[str, float]:
        times = _rekeyed(entered, lambda key: entered_key(self.path(key[1:])))
        if (since := times.get(entered_key(self.new))) is not None:
            times = dict.fromkeys(map(entered_key, path_prefixes(self.new)), since) | times
        active = {"", *(path for leaf in value.split("|") for path in path_prefixes(leaf))}
        return {key: at for key, at in times.items() if key[1:] in active}


def _rekeyed(mapping: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """If two keys become one, the key that already had the new name wins."""
    moved = {rename(key): value for key, value in mapping.items()}
    return moved | {key: value for key, value in mapping.items() if rename(key) == key}
