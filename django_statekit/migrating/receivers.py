"""Around `migrate`: stop if stored data would be lost, and afterwards fit rows to their charts."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from django.core.management.base import CommandError, OutputWrapper
from django.core.management.commands import migrate
from django.db.migrations import Migration, RunPython

from django_statekit.changes.history import all_histories
from django_statekit.changes.log import applied_to
from django_statekit.changes.outline import Outline
from django_statekit.db import clock
from django_statekit.db.querysets import all_rows
from django_statekit.logs import log_error
from django_statekit.maintenance import fitting
from django_statekit.maintenance.rewriting import StoredMachine, has_columns
from django_statekit.maintenance.stranded import Diagnosis, count_phrase
from django_statekit.models.fields import StateDataField
from django_statekit.operations import StatekitOperation
from django_statekit.rows.bound_machine import BoundMachine, all_machines
from django_statekit.running_command import running_options
from django_statekit.tables import FittedChart

from .plan import MachinePlan, MigrationPlan
from .problems import Trial, lost_listeners, lost_machine, stored_before
from .renames import follow_renames

_PROGRESS_SECONDS = 2


@dataclass
class _MigrateRun:
    """One `migrate` on one database."""

    db: str
    stdout: Any
    verbosity: int
    is_fake: bool
    started: datetime
    shown_at: float = field(default_factory=time.monotonic)
    machines: list[MachinePlan] = field(default_factory=list)

    def say(self, text: str) -> None:
        if self.verbosity:
            self.stdout.write(text)

    def progress(self, text: str, is_mid_line: bool = False) -> None:
        if self.verbosity and time.monotonic() - self.shown_at >= _PROGRESS_SECONDS:
            self.shown_at = time.monotonic()
            line = f"\n    {text}" if is_mid_line else f"  {text}\n"
            self.stdout.write(line, ending="")
            self.stdout.flush()

    @cached_property
    def rest(self) -> MigrationPlan:
        """Call once the migrations have run."""
        return MigrationPlan(self.db)


_run: ContextVar[_MigrateRun | None] = ContextVar("statekit_migrate", default=None)


def before_migrate(using: str, verbosity: int, apps: Any = None, **kwargs: Any) -> None:
    steps: Sequence[tuple[Migration, bool]] | None = kwargs.get("plan")
    if steps is None:
        return
    is_fake = bool(steps and (running_options(migrate.Command) or {}).get("fake"))
    stdout = kwargs.get("stdout") or OutputWrapper(sys.stdout)
    _run.set(run := _MigrateRun(using, stdout, verbosity, is_fake, clock.read(using)))
    fields = (each for model in apps.get_models() for each in model._meta.local_fields)
    problems: list[tuple[str, Diagnosis]] = []
    # A new database has nothing to lose, and working out its plan takes a while.
    if steps and any(isinstance(each, StateDataField) for each in fields):
        plan = MigrationPlan(using, steps)
        run.machines = list(plan.machines())
        if not is_fake:
            problems += _plan_problems(run, plan)
    elif not steps:
        for bound in all_machines():
            problems += [(bound.label, p) for p in lost_listeners(using, bound.label, bound)]
    _stop_for(problems, "Nothing was migrated, because stored data would not fit.")
    for migration, _ in steps:
        is_ours = [isinstance(operation, StatekitOperation) for operation in migration.operations]
        # One long transaction would hold up every send. `makemigrations` cannot write this option.
        if is_ours and all(is_ours) and "atomic" not in vars(type(migration)):
            migration.atomic = False  # type: ignore[misc]
        follow_renames(migration)
        for operation in migration.operations:
            if isinstance(operation, StatekitOperation):
                operation.progress = partial(run.progress, is_mid_line=True)


def _plan_problems(run: _MigrateRun, plan: MigrationPlan) -> Iterator[tuple[str, Diagnosis]]:
    for machine in run.machines:
        found: list[Diagnosis] = []
        if machine.bound:
            found += lost_listeners(run.db, machine.label, machine.bound)
        if machine.new_label is None:
            if not plan.runs_code_in(machine.label.partition(".")[0]):
                found += lost_machine(stored_before(plan, machine.label), plan)
        elif machine.is_touched:
            stored = stored_before(plan, machine.label)
            stored.progress = run.progress
            found += _trial_problems(plan, stored, machine)
        yield from ((machine.label, problem) for problem in found)


def _trial_problems(
    plan: MigrationPlan, stored: StoredMachine, machine: MachinePlan
) -> list[Diagnosis]:
    problems = list(Trial(stored, machine).problems())
    app_label = machine.label.partition(".")[0]
    if not (problems and plan.runs_code_in(app_label)):
        return problems
    # The project's own code may mend the rows, so look again once it has run.
    last = [migration for migration, _ in plan.steps if migration.app_label == app_label][-1]
    check: Callable[..., None] = partial(_check_again, machine)
    place = 0 if plan.is_backwards else len(last.operations)
    last.operations.insert(place, RunPython(check, check))  # type: ignore[attr-defined]
    return []


def _check_again(machine: MachinePlan, apps: Any, editor: Any) -> None:
    model, _, name = str(machine.new_label).rpartition(".")
    stored = StoredMachine(editor.connection.alias, apps.get_model(model)._meta.get_field(name))
    problems = Trial(stored, machine, is_applied=True).problems()
    _stop_for([(stored.label, each) for each in problems], "Stored data would not fit.")


def _stop_for(problems: Iterable[tuple[str, Diagnosis]], summary: str) -> None:
    lines = [f"{label}: {problem.message}\n    {problem.hint}" for label, problem in problems]
    if lines:
        raise CommandError("\n".join([summary, *lines]))


def after_migrate(using: str, **kwargs: Any) -> None:
    """`flush` sends the signal too, with no plan."""
    run = _run.get()
    _run.set(None)
    if run is None or "plan" not in kwargs:
        return
    if run.is_fake:
        _mark_faked(run, kwargs["apps"])
    elif has_columns(using, FittedChart, FittedChart._meta.local_fields):
        machines = [bound for bound in all_machines() if _has_all_columns(using, bound)]
        # Every machine's listeners first, since fitting may take long.
        for bound in machines:
            fitting.record_listeners(using, bound)
        for bound in machines:
            if not fitting.is_fitted(using, bound) and _is_migrated(run.rest, bound):
                _fit(run, bound)


def _has_all_columns(db: str, bound: BoundMachine) -> bool:
    return has_columns(db, bound.model, bound.model._meta.local_concrete_fields)


def _is_migrated(rest: MigrationPlan, bound: BoundMachine) -> bool:
    """Whether the database has every migration that today's chart needs."""
    needed = (bound.model._meta.app_label, FittedChart._meta.app_label)
    if any(migration.app_label in needed for migration, _ in rest.unapplied):
        return False
    found = [history for label, _, _, history in all_histories(rest.start) if label == bound.label]
    return all(history.outline in (None, Outline.of(bound.machine)) for history in found)


def _fit(run: _MigrateRun, bound: BoundMachine) -> None:
    last = all_rows(FittedChart, run.db).get(pk=bound.label)
    forgotten = applied_to(last.details) - bound.changes.changes.keys()
    # The migrations were started afresh, or the model has moved. Old code is not the cause.
    if forgotten and not run.rest.lacks_files(bound.model._meta.app_label):
        StoredMachine(run.db, bound.field, run.progress).mark(set(), forgotten)
    fitter = fitting.fit_machine(run.db, bound, run.started, run.progress)
    if fitter.fitted:
        run.say(f"  Fitted rows of {bound.label} to its chart: {fitter.fitted:,}.")
    for key, error in fitter.errors.items():
        log_error(f"Could not fit {bound.label} {key}", error)
    for key, error in fitter.errors.items():
        rows = count_phrase(bound.model, len(fitter.errors), "was", "were")
        raise CommandError(
            f"{rows} not fitted to the chart of {bound.label}. Row {key} raised {error!r}. Mend "
            "the cause, and run migrate again."
        )


def _mark_faked(run: _MigrateRun, apps: Any) -> None:
    """Otherwise a faked conversion would still be applied to each row when it is next read."""
    for machine in run.machines:
        before, after = (
            {key for key, change in history.log.changes.items() if not change.is_repeatable}
            for history in (machine.before, machine.after)
        )
        if machine.new_label and before != after:
            model, _, name = machine.new_label.rpartition(".")
            stored = StoredMachine(
                run.db, apps.get_model(model)._meta.get_field(name), run.progress
            )
            stored.mark(after - before, before - after)
