"""Changes to states."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from django_statekit.charts.nodes import work_name

from .base import Change, Data
from .outline import Outline, is_named
from .paths import active_paths, entered_key, is_within, path_prefixes, rekeyed
from .work import with_work_renamed


@dataclass(frozen=True)
class MoveState(Change):
    old: str
    new: str
    merge: bool = False

    @property
    def state_to_fit(self) -> str:
        return self.new

    def reverse(self) -> Change:
        return Change() if self.merge else MoveState(self.new, self.old)

    def affects(self, value: str) -> bool:
        return self.value(value) != value

    @cached_property
    def _paths(self) -> dict[str, str]:
        return {}

    def path(self, path: str) -> str:
        if path not in self._paths:
            self._paths[path] = self._moved(path)
        return self._paths[path]

    def _moved(self, path: str) -> str:
        is_moved_already = is_within(self.new, self.old) and is_within(path, self.new)
        if is_moved_already or not is_within(path, self.old):
            return path
        renamed = self.new + path.removeprefix(self.old)
        if is_within(self.old, self.new) and is_within(renamed, self.old):
            raise ValueError(
                f'Renaming "{self.old}" to "{self.new}" would turn "{path}" into "{renamed}", '
                f'which cannot be told from a state that has yet to move. Rename "{path}" first.'
            )
        return renamed

    def value(self, value: str) -> str:
        leaves = value.split("|")
        renamed = list(map(self.path, leaves))
        return value if renamed == leaves else "|".join(sorted(set(renamed)))

    def work_name(self, name: str) -> str:
        path, _, label = name.partition("|")
        return work_name(self.path(path), label)

    def outline(self, outline: Outline) -> Outline:
        moved = replace(outline, states=rekeyed(outline.states, self.path))
        # Merged rows bring their named work along, until an operation says what becomes of it.
        for path in outline.states:
            new = self.path(path)
            for part in ("timers", "invocations"):
                own = moved.labels(new, part)
                brought = set(filter(is_named, outline.labels(path, part))) - set(own)
                if brought:
                    moved = moved.with_labels(new, part, [*own, *brought])
        return moved

    def row(self, value: str, data: Data) -> Data:
        renamed = with_work_renamed(data, self.work_name)
        if "history" in data:
            renamed["history"] = self._history(data["history"])
        if "value" in data and (value := self.value(data["value"])) != data["value"]:
            renamed.update(value=value, entered=self._entered(data.get("entered", {}), value))
        return renamed

    def _history(self, remembered: dict[str, list[str]]) -> dict[str, list[str]]:
        def kept(history: str, paths: Iterable[str]) -> list[str]:
            # A state that has moved out of a history state's parent is forgotten.
            parent = history.rpartition(".")[0]
            renamed = dict.fromkeys(map(self.path, paths))
            return [path for path in renamed if not parent or path.startswith(f"{parent}.")]

        return {key: kept(key, paths) for key, paths in rekeyed(remembered, self.path).items()}

    def _entered(self, entered: dict[str, float], value: str) -> dict[str, float]:
        times = rekeyed(entered, lambda key: entered_key(self.path(key[1:])))
        since = times.get(entered_key(self.new))
        if since is not None and "." in self.new:
            times = dict.fromkeys(map(entered_key, path_prefixes(self.new)), since) | times
        active = active_paths(value)
        return {key: at for key, at in times.items() if key[1:] in active}


@dataclass(frozen=True)
class LeaveRegion(Change):
    """The row's next fit ends the region's timers and invocations."""

    region: str

    @property
    def state_to_fit(self) -> str:
        return self.region.rpartition(".")[0]

    def affects(self, value: str) -> bool:
        return self.value(value) != value

    def value(self, value: str) -> str:
        others = [leaf for leaf in value.split("|") if not is_within(leaf, self.region)]
        return "|".join(others) if others else self.state_to_fit

    def outline(self, outline: Outline) -> Outline:
        gone: dict[str, Any] = {p: None for p in outline.states if is_within(p, self.region)}
        return outline.altered(states=gone)

    def cancels(self, job_name: str) -> bool:
        return is_within(job_name.partition("|")[0], self.region)
