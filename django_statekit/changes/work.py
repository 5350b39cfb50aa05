"""Changes to timers and invocations."""

from collections.abc import Callable
from dataclasses import dataclass

from django_statekit.charts.nodes import work_name

from .base import Change, Data
from .outline import Outline
from .paths import active_paths, rekeyed

# In a row's data: invocations that are new to its states, and whether it is to start each.
TO_START = "to_start"
_BY_WORK_NAME = frozenset({"timers", "roles", "invocations", "jobs", "ticks", TO_START})


def with_work_renamed(data: Data, rename: Callable[[str], str]) -> Data:
    renamed = data | {part: rekeyed(data[part], rename) for part in data.keys() & _BY_WORK_NAME}
    for name, timer in data.get("timers", {}).items():
        # Of two timers that become one, one that has fired wins, so that it cannot fire again.
        if timer[1] and not renamed["timers"][new := rename(name)][1]:
            renamed["timers"][new] = timer
            renamed.get("jobs", {}).pop(new, None)
    return renamed


@dataclass(frozen=True)
class RenameWork(Change):
    part: str  # "timers" or "invocations"
    state: str
    old: str
    new: str

    def reverse(self) -> Change:
        return RenameWork(self.part, self.state, self.new, self.old)

    def affects(self, value: str) -> bool:
        return self.state in active_paths(value)

    def work_name(self, name: str) -> str:
        start = work_name(self.state, "after " if self.part == "timers" else "")
        return start + self.new if name == start + self.old else name

    def outline(self, outline: Outline) -> Outline:
        labels = outline.labels(self.state, self.part)
        if self.old not in labels:
            return outline
        others = [label for label in labels if label not in (self.old, self.new)]
        return outline.with_labels(self.state, self.part, [*others, self.new])

    def row(self, value: str, data: Data) -> Data:
        return with_work_renamed(data, self.work_name)


@dataclass(frozen=True)
class StartCalls(Change):
    """Notes the invocation on the row. Starting it needs the chart, so the next fit does that."""

    state: str
    name: str
    rows_in: str
    start: bool

    @property
    def state_to_fit(self) -> str | None:
        return self.state if self.start else None

    def reverse(self) -> Change:
        return CancelCalls(self.state, self.name) if self.rows_in == self.state else Change()

    def affects(self, value: str) -> bool:
        return self.start and self.rows_in in active_paths(value)

    def outline(self, outline: Outline) -> Outline:
        if self.state not in outline.states:
            return outline
        labels = {*outline.labels(self.state, "invocations"), self.name}
        return outline.with_labels(self.state, "invocations", list(labels))

    def row(self, value: str, data: Data) -> Data:
        name = work_name(self.state, self.name)
        if self.rows_in not in active_paths(value) or name in data.get("invocations", ()):
            return data
        return data | {TO_START: data.get(TO_START, {}) | {name: self.start}}


@dataclass(frozen=True)
class CancelCalls(Change):
    state: str
    name: str

    def affects(self, value: str) -> bool:
        return self.state in active_paths(value)

    def cancels(self, job_name: str) -> bool:
        return job_name == work_name(self.state, self.name)

    def outline(self, outline: Outline) -> Outline:
        if self.name not in (labels := outline.labels(self.state, "invocations")):
            return outline
        labels.remove(self.name)
        return outline.with_labels(self.state, "invocations", labels)

    def row(self, value: str, data: Data) -> Data:
        return data | {
            part: {name: item for name, item in data[part].items() if not self.cancels(name)}
            for part in data.keys() & _BY_WORK_NAME
        }
