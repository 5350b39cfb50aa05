"""Counting the rows and jobs whose state or machine no longer exists."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from django.db import connections
from django.db.models import CharField, Count, Func

from django_statekit.charts.errors import suggestion
from django_statekit.db.querysets import all_rows
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label, machines_of
from django_statekit.tables import Job

from .state_rename import Rename, path_prefixes

_MOST_STATES = 20


class Diagnosis(NamedTuple):
    message: str
    hint: str


def count_phrase(bound: BoundMachine, count: int, singular: str, plural: str) -> str:
    """Such as "412 orders are"."""
    names = bound.model._meta
    if count == 1:
        return f"1 {names.verbose_name} {singular}"
    return f"{count:,} {names.verbose_name_plural} {plural}"


def _rows_by_value(db: str, bound: BoundMachine) -> Iterator[tuple[str, int]]:
    columns: list[str | Func] = [bound.field.attname]
    if connections[db].vendor == "mysql":
        # Otherwise "Paid" is counted with "paid".
        columns.append(Func(bound.field.attname, function="HEX", output_field=CharField()))
    groups = all_rows(bound.model, db).order_by().values_list(*columns).annotate(n=Count("*"))
    # A column that is about to be converted still holds numbers.
    return (("" if value is None else str(value), count) for value, *_, count in groups)


def stranded_rows(
    db: str, bound: BoundMachine, renames: Sequence[Rename] = ()
) -> Iterator[Diagnosis]:
    """Those that are stranded now, or still would be after `renames`."""
    machine, nodes = bound.machine, bound.machine.chart.nodes
    gone: Counter[str] = Counter()
    for value, count in _rows_by_value(db, bound):
        for rename in renames:
            value = rename.value(value)
        if machine.configurations.parse(value) is None:
            unknown = (
                [p for p in path_prefixes(leaf) if p not in nodes] for leaf in value.split("|")
            )
            for state in {paths[0] for paths in unknown if paths} or {value}:
                gone[state] += count
    field = f", field={bound.name!r}" if len(machines_of(bound.model)) > 1 else ""
    for state, count in gone.most_common(_MOST_STATES):
        rows = count_phrase(bound, count, "is", "are")
        if "|" in state:
            yield Diagnosis(
                f"{rows} in the states {state!r}, which cannot be active together.",
                f"Move each with {bound.name}_machine.force().",
            )
            continue
        meta = bound.model._meta
        yield Diagnosis(
            f"{rows} in state {state!r}, which no longer exists.",
            f"Run `manage.py makemigrations {meta.app_label} --empty`, and add django_statekit."
            f"operations.RenameState({meta.model_name!r}, {state!r}, '<new state>'{field}), with "
            f"merge=True if the new state is not new to the chart.{suggestion(state, nodes)}",
        )


def stranded_jobs(db: str) -> Iterator[Diagnosis]:
    jobs = all_rows(Job, db).exclude(status__in=Job.FINISHED).order_by("machine")
    for label, count in jobs.values_list("machine").annotate(Count("pk")):
        if machine_by_label(label) is None:
            yield Diagnosis(
                f"{label!r}, which no longer exists, has unfinished jobs: {count:,}.",
                f"If it was renamed, add django_statekit.operations.RenameMachine({label!r}, "
                "'<app.Model.field>') to a migration. If it was removed, discard the jobs.",
            )
