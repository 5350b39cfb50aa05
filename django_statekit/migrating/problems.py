"""Finding what a plan would strand, orphan or drop, by trying its changes on what is stored."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache, reduce
from typing import Any

from pydantic import ValidationError

from django_statekit.changes.base import Data, StoredJob
from django_statekit.changes.field_types import field_types
from django_statekit.changes.log import APPLIED, convert_row
from django_statekit.changes.outline import Outline, invocation_labels
from django_statekit.changes.paths import path_prefixes
from django_statekit.changes.values import holders
from django_statekit.charts.codecs import errors_by_field
from django_statekit.charts.errors import suggestion
from django_statekit.charts.values import decode
from django_statekit.db.querysets import all_rows
from django_statekit.maintenance.rewriting import StoredMachine, has_table, unfinished_jobs
from django_statekit.maintenance.stranded import (
    Diagnosis,
    add_operation,
    count_phrase,
    stranded_rows,
)
from django_statekit.rows.bound_machine import BoundMachine
from django_statekit.rows.job_conversion import chart_of
from django_statekit.rows.last_migrate import UNKNOWN
from django_statekit.tables import FittedChart, Job

from .chart_diff import gained_invocations
from .plan import MachinePlan, MigrationPlan

_Problem = tuple[str, str]  # the end of a sentence, and a hint


class Trial:
    """With `is_applied`, the plan's changes are already in the database."""

    def __init__(self, stored: StoredMachine, plan: MachinePlan, is_applied: bool = False) -> None:
        self.stored, self.plan, self.log = stored, plan, plan.after.log
        self.pending = [] if is_applied else plan.changes
        self.early = (
            [] if is_applied else plan.after.early_changes[len(plan.before.early_changes) :]
        )
        self._check = cache(self._value_check)

    def problems(self) -> Iterator[Diagnosis]:
        if not self.stored.has_rows:
            return
        values, bound = self.stored.count_by_value(), self.plan.bound
        counts: Counter[str] = Counter()
        for value, count in values.items():
            counts[reduce(lambda moved, change: change.value(moved), self.pending, value)] += count
        if not bound:
            yield from self._outside_outline(counts)
            return
        self.bound = bound
        yield from stranded_rows(bound, counts)
        outlines = self.plan.outlines
        if self.plan.changes or any(outline != outlines[-1] for outline in outlines):
            yield from self._contexts()
            yield from self._deferred()
            yield from self._jobs()
            yield from self._waiting(values)

    def _outside_outline(self, counts: Counter[str]) -> Iterator[Diagnosis]:
        """For a plan that ends before today's chart."""
        outline, gone = self.plan.after.outline, Counter[str]()
        for value, count in counts.items() if outline else ():
            paths = (path for leaf in value.split("|") if leaf for path in path_prefixes(leaf))
            if outline and (state := next((p for p in paths if p not in outline.states), None)):
                gone[state] += count
        for state, count in gone.items():
            rows = count_phrase(self.stored.model, count, "is", "are")
            yield Diagnosis(
                f"{rows} in state {state!r}, which the chart does not have at that migration.",
                f"Move them first, with an event or {self.stored.field.name}_machine.force().",
            )

    def _waiting(self, values: Counter[str]) -> Iterator[Diagnosis]:
        before, found = self.plan.before.outline, Counter[tuple[Any, str]]()
        for value, count in values.items():
            # A row with an empty state has never been started, so it is waiting for nothing.
            if before and value and set(value.split("|")) <= before.states.keys():
                for each in gained_invocations(
                    self.bound.machine, before, self.plan.changes, value
                ):
                    found[each, self._rows_in(each.node.path, value)] += count
        for (invocation, rows_in), count in found.items():
            state, label = invocation.node.path, invocation.label
            where = {} if rows_in == state else {"rows_in": rows_in}
            operation = add_operation(
                self.bound, "AddInvocation", state, label, start=True, **where
            )
            rows = count_phrase(self.bound.model, count, "is", "are")
            yield Diagnosis(
                f"{rows} in {rows_in!r} and would never start the invocation {label!r}.",
                f"{operation}, ahead of any RenameState that merges those rows. With start=False "
                "they stay as they are.",
            )

    def _rows_in(self, state: str, value: str) -> str:
        paths = [path for leaf in value.split("|") for path in path_prefixes(leaf)]
        return state if state in paths or not state else paths[-1]

    def _dropped_fields(self, event: str | None) -> list[str]:
        *earlier, last = (outline.fields(event) for outline in self.plan.outlines)
        if event is not None:
            # The outline lacks an event that can no longer be stored, though some still are.
            if (declared := self.bound.machine.events[event].payload) is None:
                return []
            last = field_types(declared)
        gone = {path for fields in earlier for path in fields if path and path not in last}
        return sorted(path for path in gone if gone.isdisjoint(path_prefixes(path)[:-1]))

    def _contexts_may_change(self) -> bool:
        *earlier, last = (outline.context for outline in self.plan.outlines)

        def is_safe(old: Mapping[str, str]) -> bool:
            # A new field at the top has a default, but one inside a record may not.
            is_nested = ("." in path and path.split(".")[0] in old for path in last.keys() - old)
            return old.items() <= last.items() and not any(is_nested)

        is_converted = any(change.affects("") and change.scope for change in self.plan.changes)
        return is_converted or not all(map(is_safe, earlier))

    def _contexts(self) -> Iterator[Diagnosis]:
        stored, found, check = self.stored, Counter[_Problem](), self._check(None)
        rows = [stored.rows] if self._contexts_may_change() else []
        for page in stored.read("checking rows", rows, stored.field.attname, stored.data.attname):
            for key, value, data in page:
                if data and data.get("context"):
                    try:
                        found.update(check(self._converted(value or "", data).get("context")))
                    except Exception as error:
                        error.add_note(f"While converting {stored.label} {key}.")
                        raise
        for (problem, hint), count in found.items():
            yield Diagnosis(f"{count_phrase(stored.model, count, 'has', 'have')} {problem}.", hint)

    def _deferred(self) -> Iterator[Diagnosis]:
        stored, found = self.stored, Counter[_Problem]()
        *earlier, last = self.plan.outlines
        may_change = any(old.defers() and old.payloads != last.payloads for old in earlier)
        rows = [stored.holding("deferred")] if may_change else []
        for page in stored.read("checking rows", rows, stored.field.attname, stored.data.attname):
            for _, value, data in page:
                waiting = self._converted(value, data)["deferred"]
                found.update({problem for each in waiting for problem in self._event(each)})
        for (problem, hint), count in found.items():
            rows_have = count_phrase(stored.model, count, "has", "have")
            yield Diagnosis(f"{rows_have} a deferred event with {problem}.", hint)

    def _converted(self, value: str, data: Data) -> Data:
        has_record = data.keys() & {"format", APPLIED}
        changes = [*self.early, *self.log.missing(data)] if has_record else self.pending
        return convert_row(changes, value, data)[1]

    def _value_check(self, event: str | None) -> Callable[[Any], Iterator[_Problem]]:
        """For the context, or for an event's payload."""
        machine, dropped = self.bound.machine, self._dropped_fields(event)
        kind, where = ("Payload", [event]) if event else ("Context", [])
        of = f" of {event!r}" if event else ""

        @cache
        def lost(path: str) -> _Problem:
            old: Outline = self.plan.outlines[0]
            added = [p for p in self.plan.outlines[-1].fields(event) if p not in old.fields(event)]
            new = added[0] if len(added) == 1 else "<new name>"
            rename = add_operation(self.bound, f"Rename{kind}Field", *where, path, new)
            return (
                f"a value for the {kind.lower()} field {path!r}{of}, which no longer exists",
                f"{rename}, or Remove{kind}Field to delete the values.",
            )

        def check(stored: Any) -> Iterator[_Problem]:
            value = decode(stored) if dropped else None
            if held := [path for path in dropped if any(True for _ in holders(value, path))]:
                yield from map(lost, held)
                return
            try:
                machine.load_payload(event, stored) if event else machine.context_codec.load(stored)
            except ValidationError as error:
                paths = (name.split(".") for name in errors_by_field(error))
                names = {".".join(part for part in path if not part.isdigit()) for path in paths}
                yield (
                    f"a {kind.lower()}{of} that no longer fits its type, at "
                    + ", ".join(map(repr, sorted(names))),
                    add_operation(self.bound, f"Change{kind}", *where, ..., ...)
                    + ", with functions that convert the stored dict forwards and backwards.",
                )

        return check

    def _jobs(self) -> Iterator[Diagnosis]:
        stored, found = self.stored, Counter[_Problem]()
        jobs = [stored.jobs().exclude(kind=Job.Kind.TIMER)] if stored.has_jobs else []
        reads_context = self._contexts_may_change()
        for page in stored.read("checking jobs", jobs, "machine", "effect", "kind", "name", "data"):
            for _, machine, effect, *parts in page:
                job = StoredJob(*parts)
                if chart_of(job.kind, machine, job.data) != stored.label:
                    continue
                is_cancelled = False
                for change in [*self.early, *self.log.missing(job.data)]:
                    is_cancelled |= change.cancels(job.name)
                    job = change.job(job)
                found.update(self._orphaned(job, is_cancelled, effect))
                if is_cancelled:
                    continue
                if reads_context and job.data.get("context"):
                    found.update(self._check(None)(job.data["context"]))
                if job.kind != Job.Kind.OUTPUT:
                    found.update(self._event(job.data))
        for (problem, hint), count in found.items():
            calls = "1 pending job has" if count == 1 else f"{count:,} pending jobs have"
            yield Diagnosis(f"{calls} {problem}.", hint)

    def _event(self, stored: Data) -> Iterator[_Problem]:
        event = stored.get("event", "")
        if not any(event in outline.payloads for outline in self.plan.outlines):
            return
        if event in self.bound.machine.events:
            yield from self._check(event)(stored["payload"])
            return
        yield (
            f"the event {event!r}, which no longer exists",
            f"{add_operation(self.bound, 'RenameEvent', event, '<new name>')}, or keep the event "
            f"until they have finished.{suggestion(event, self.bound.machine.events)}",
        )

    def _orphaned(self, job: StoredJob, is_cancelled: bool, effect: str) -> Iterator[_Problem]:
        chart, (state, _, label) = self.bound.machine.chart, job.name.partition("|")
        if job.kind not in (Job.Kind.INVOCATION, Job.Kind.COMPENSATION, Job.Kind.JOIN):
            return
        invocation = chart.invocations.get(job.name)
        is_owed = job.kind == Job.Kind.COMPENSATION or (
            is_cancelled and effect and job.data.get("compensates")
        )
        if is_owed and not (invocation and invocation.definition.compensate):
            yield (
                f"a compensation to run for {label!r} of {state!r}, which no longer exists",
                "Keep the Invoke and its compensate= until they have finished, or follow a rename "
                "with RenameInvocation.",
            )
        elif not (invocation or is_cancelled or job.name in chart.joins):
            node = chart.nodes.get(state)
            others = invocation_labels(node) if node else []
            new = others[0] if len(others) == 1 else "<new name>"
            yield (
                f"the invocation {label!r} of {state!r}, which no longer exists",
                f"{add_operation(self.bound, 'RenameInvocation', state, label, new)}, or "
                "RemoveInvocation to cancel the calls.",
            )


def lost_machine(stored: StoredMachine, plan: MigrationPlan) -> Iterator[Diagnosis]:
    """For a machine whose field or model the plan removes."""
    label = stored.label
    if plan.is_backwards or plan.accounts_for(label):
        return
    agree = f"add django_statekit.operations.RemoveMachine({label!r}) to the migration."
    added = [new for new in plan.added_machines() if new.split(".")[0] == label.split(".")[0]]
    if added and stored.has_rows and (count := stored.rows.count()):
        yield Diagnosis(
            f"{count_phrase(stored.model, count, 'has', 'have')} a state that would be deleted, "
            f"while {added[0]} would start empty.",
            "If it was renamed, delete the migration, run makemigrations and answer yes, or write "
            f"RenameModel, or RenameField for both columns. If not, {agree}",
        )
    elif stored.has_jobs and (count := unfinished_jobs(stored.db).filter(machine=label).count()):
        yield Diagnosis(
            f"It would be removed with unfinished jobs: {count:,}.",
            f"Let them finish, or to delete them {agree}",
        )


def lost_listeners(db: str, label: str, bound: BoundMachine) -> Iterator[Diagnosis]:
    """Listeners are in no outline, so this goes by those that the last `migrate` saw."""
    if not has_table(db, FittedChart):
        return
    known = bound.machine.listeners
    for listeners in all_rows(FittedChart, db).filter(pk=label).values_list("listeners", flat=True):
        for output, name, _ in listeners:
            if name in known.get(output, ()):
                continue
            jobs = unfinished_jobs(db).filter(machine=label, kind=Job.Kind.OUTPUT, name=name)
            heard = jobs.values_list("data", flat=True).iterator()
            if count := sum(
                data.get("wildcard", data["event"]) == output and UNKNOWN not in data
                for data in heard
            ):
                yield Diagnosis(
                    f"The listener {name!r} of {output!r} is gone. Pending outputs: {count:,}.",
                    f"If it was renamed, keep the old name with on_output(..., name={name!r}). If "
                    "not, let them finish, or discard them in the admin.",
                )


def stored_before(plan: MigrationPlan, label: str) -> StoredMachine:
    model, _, name = label.rpartition(".")
    field: Any = plan.start.apps.get_model(model)._meta.get_field(name)
    return StoredMachine(plan.db, field)
