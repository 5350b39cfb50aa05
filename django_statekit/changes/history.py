"""What a migration state holds for one machine.

It sits on the data field, outside `deconstruct()`. So it follows a renamed field or model, and
Django sees no altered column.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from django.db.migrations.state import ModelState, ProjectState

from .base import Change
from .log import ChangeLog
from .outline import Outline


@dataclass(frozen=True)
class ChartHistory:
    outlines: tuple[Outline, ...] = ()  # one after each operation
    changes: tuple[Change, ...] = ()
    early_changes: tuple[Change, ...] = ()  # from before the first outline
    origin: str = ""  # a label, for following a machine from one state to a later one

    @property
    def outline(self) -> Outline | None:
        return self.outlines[-1] if self.outlines else None

    @property
    def log(self) -> ChangeLog:
        return ChangeLog(self.changes)

    def with_outline(self, outline: Outline) -> "ChartHistory":
        return replace(self, outlines=(*self.outlines, outline))

    def with_change(self, change: Change) -> "ChartHistory":
        if self.outline is None:
            return replace(self, early_changes=(*self.early_changes, change))
        changed = self.with_outline(change.outline(self.outline))
        return replace(changed, changes=(*self.changes, change))


NO_HISTORY = ChartHistory()


def histories(model: ModelState) -> dict[str, ChartHistory]:
    """By the name of each machine's field."""
    found = {name: getattr(field, "chart_history", None) for name, field in model.fields.items()}
    return {name.removesuffix("_data"): each for name, each in found.items() if each}


def all_histories(state: ProjectState) -> Iterator[tuple[str, ModelState, str, ChartHistory]]:
    """Each with its machine's label, model and field."""
    for model in state.models.values():
        for name, history in histories(model).items():
            yield f"{model.app_label}.{model.name_lower}.{name}", model, name, history


def set_history(model: ModelState, name: str, history: ChartHistory) -> None:
    field: Any = copy(model.fields[f"{name}_data"])  # States share their fields.
    field.chart_history = history
    model.fields[f"{name}_data"] = field
