"""Counting the rows and jobs whose state or machine no longer exists."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from django.db.models import Count, Model

from django_statekit.changes.paths import path_prefixes
from django_statekit.charts.errors import suggestion
from django_statekit.rows.bound_machine import BoundMachine, machine_by_label, machines_of

from .rewriting import unfinished_jobs

_MOST_STATES = 20


class Diagnosis(NamedTuple):
    message: str
    hint: str


def count_phrase(model: type[Model], count: int, singular: str, plural: str) -> str:
    """Such as "412 orders are"."""
    if count == 1:
        return f"1 {model._meta.verbose_name} {singular}"
    return f"{count:,} {model._meta.verbose_name_plural} {plural}"


def add_operation(bound: BoundMachine, name: str, *args: Any, **options: Any) -> str:
    """The start of a hint."""
    if len(machines_of(bound.model)) > 1:
        options["field"] = bound.name
    written = ["..." if arg is ... else repr(arg) for arg in (bound.model._meta.model_name, *args)]
    written += [f"{key}={value!r}" for key, value in options.items()]
    return f"In a migration, add django_statekit.operations.{name}({', '.join(written)})"


def stranded_rows(bound: BoundMachine, counts: Mapping[str, int]) -> Iterator[Diagnosis]:
    """`counts` has the number of rows for each value of the state column."""
    machine, nodes = bound.machine, bound.machine.chart.nodes
    gone: Counter[str] = Counter()
    for value, count in counts.items():
        if machine.configurations.parse(value) is not None:
            continue
        # Old code may have put them there after a migration, and then they are moved when read.
        if machine.configurations.parse(value := bound.changes.value(value)) is None:
            unknown = (
                [p for p in path_prefixes(leaf) if p not in nodes] for leaf in value.split("|")
            )
            for state in {paths[0] for paths in unknown if paths} or {value}:
                gone[state] += count
    for state, count in gone.most_common(_MOST_STATES):
        rows = count_phrase(bound.model, count, "is", "are")
        parent = nodes.get(state.rpartition(".")[0])
        if "|" in state:
            yield Diagnosis(
                f"{rows} in the states {state!r}, which cannot be active together.",
                f"{add_operation(bound, 'RemoveRegion', '<state>')}, or move each with "
                f"{bound.name}_machine.force().",
            )
            continue
        region = " For a region, use RemoveRegion." if parent and parent.kind == "parallel" else ""
        yield Diagnosis(
            f"{rows} in state {state!r}, which no longer exists.",
            f"{add_operation(bound, 'RenameState', state, '<new state>')}, with merge=True if the "
            f"new state is not new to the chart.{region}{suggestion(state, nodes)}",
        )


def stranded_jobs(
    db: str, is_provided_for: Callable[[str], bool] = lambda label: False
) -> Iterator[Diagnosis]:
    jobs = unfinished_jobs(db).order_by("machine")
    for label, count in jobs.values_list("machine").annotate(Count("pk")):
        if machine_by_label(label) is None and not is_provided_for(label):
            yield Diagnosis(
                f"{label!r}, which no longer exists, has unfinished jobs: {count:,}.",
                f"If it has moved, add django_statekit.operations.RenameMachine({label!r}, "
                "'<app.Model.field>') to a migration. If it was removed, add RemoveMachine.",
            )
