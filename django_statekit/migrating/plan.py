"""What a migration plan would do to each machine that a database holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from django.db import connections
from django.db.migrations import Migration, RunPython, RunSQL
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.state import ProjectState

from django_statekit.changes.base import Change
from django_statekit.changes.history import ChartHistory, all_histories, set_history
from django_statekit.changes.outline import Outline
from django_statekit.operations import RemoveMachine, RenameMachine
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label


@dataclass
class MachinePlan:
    label: str  # as it is stored now
    new_label: str | None  # None if the plan removes it
    before: ChartHistory
    after: ChartHistory
    bound: BoundMachine | None  # today's code, if the plan ends at its migrations

    @property
    def is_touched(self) -> bool:
        before, after = self.before, self.after
        return (before.outlines, before.early_changes) != (after.outlines, after.early_changes)

    @cached_property
    def changes(self) -> list[Change]:
        """Those that the plan applies, in order."""
        before, after = _all_changes(self.before), _all_changes(self.after)
        undone = [change.reverse() for change in reversed(before[len(after) :])]
        return after[len(before) :] + undone

    @cached_property
    def outlines(self) -> list[Outline]:
        """Every outline from the one that the rows fit now to the last, which may be today's."""
        passed = self.after.outlines[max(len(self.before.outlines) - 1, 0) :]
        last = Outline.of(self.bound.machine) if self.bound else self.after.outline
        return [*passed, last] if last else []


def _all_changes(history: ChartHistory) -> list[Change]:
    return [*history.early_changes, *history.changes]


class MigrationPlan:
    """`steps` is as `migrate` has it. It defaults to every unapplied migration."""

    def __init__(self, db: str, steps: Sequence[tuple[Migration, bool]] | None = None) -> None:
        self.db, self.executor = db, MigrationExecutor(connections[db])
        self.loader = self.executor.loader
        self.unapplied = self.executor.migration_plan(self.loader.graph.leaf_nodes())
        self.steps = self.unapplied if steps is None else steps
        self.is_backwards = any(backwards for _, backwards in self.steps)

    @cached_property
    def _states(self) -> tuple[ProjectState, ProjectState]:
        """Without the plan's migrations, and with them."""
        everything = self.executor.migration_plan(self.loader.graph.leaf_nodes(), clean_start=True)
        planned = [migration for migration, _ in self.steps]
        left_out = {*planned, *(migration for migration, _ in self.unapplied)}
        earlier = ProjectState(real_apps=self.loader.unmigrated_apps)
        for migration, _ in everything:
            if migration not in left_out:
                migration.mutate_state(earlier, preserve=False)
        for label, model, name, history in list(all_histories(earlier)):
            set_history(model, name, replace(history, origin=label))
        later = earlier.clone()
        for migration in reversed(planned) if self.is_backwards else planned:
            migration.mutate_state(later, preserve=False)
        return earlier, later

    @property
    def start(self) -> ProjectState:
        return self._states[self.is_backwards]

    @property
    def end(self) -> ProjectState:
        return self._states[not self.is_backwards]

    def is_complete(self, app_label: str) -> bool:
        """Whether the plan leaves none of the app's migrations unapplied."""
        planned = {migration for migration, _ in self.steps}
        left = planned if self.is_backwards else set()
        left |= {migration for migration, _ in self.unapplied} - planned
        return all(migration.app_label != app_label for migration in left)

    def lacks_files(self, app_label: str) -> bool:
        """Whether the database has had migrations of the app that this code does not have."""
        files = self.loader.disk_migrations
        known = {*files, *(key for migration in files.values() for key in migration.replaces)}
        return any(key[0] == app_label for key in self.loader.applied_migrations.keys() - known)

    def machines(self) -> Iterator[MachinePlan]:
        """Those that are there before the plan runs."""
        ends = {h.origin: (label, h) for label, _, _, h in all_histories(self.end) if h.origin}
        for label, _, _, before in all_histories(self.start):
            new_label, after = ends.get(before.origin, (None, before))
            is_todays = new_label and self.is_complete(new_label.partition(".")[0])
            bound = machine_by_label(new_label) if new_label and is_todays else None
            yield MachinePlan(label, new_label, before, after, bound)

    def added_machines(self) -> list[str]:
        return [label for label, _, _, history in all_histories(self.end) if not history.origin]

    def accounts_for(self, label: str) -> bool:
        """Whether an operation says what becomes of a machine that has gone."""
        return any(
            (isinstance(operation, RenameMachine) and operation.old == label)
            or (isinstance(operation, RemoveMachine) and operation.machine == label)
            for migration, _ in self.steps
            for operation in migration.operations
        )

    def runs_code_in(self, app_label: str) -> bool:
        """Whether it has data migrations of the project's own, whose effect nobody can foresee."""
        own: Iterator[Any] = (m for m, _ in self.steps if m.app_label == app_label)
        # Not subclasses, such as the one that contenttypes adds.
        return any(type(op) in (RunPython, RunSQL) for each in own for op in each.operations)
