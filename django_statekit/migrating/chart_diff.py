"""The operations that take one machine's rows from its last outline to today's chart."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from django_statekit import operations as ops
from django_statekit.changes.base import Change
from django_statekit.changes.log import convert_row
from django_statekit.changes.outline import Outline, is_named
from django_statekit.changes.paths import active_paths, is_within, path_prefixes
from django_statekit.changes.work import TO_START
from django_statekit.charts.nodes import Invocation, owner_of
from django_statekit.machine import Machine
from django_statekit.rows.bound_machine import BoundMachine

from .questions import Questions


def gained_invocations(
    machine: Machine, before: Outline, changes: Sequence[Change], value: str
) -> list[Invocation]:
    """Those that a row stored with this value has never started, and no change provides for."""
    had = {
        name: ["", None, None]
        for name in before.invocations()
        if owner_of(name) in active_paths(value)
    }
    value, data = convert_row(changes, value, {"invocations": had})
    configuration = machine.configurations.parse(value)
    if configuration is None or configuration.done:
        return []
    settled = {*data["invocations"], *data.get(TO_START, ())}
    return [i for node in configuration.nodes for i in node.invocations if i.name not in settled]


class ChartDiff:
    def __init__(
        self, bound: BoundMachine, field: str | None, old: Outline | None, ask: Questions
    ) -> None:
        self.machine, self.model, self.ask = bound.machine, bound.model._meta.model_name, ask
        self.options: dict[str, Any] = {"field": field} if field else {}
        self.first, self.new = old or Outline(), Outline.of(bound.machine)
        self.has_outline = old is not None
        self.found: list[ops.ChartOperation] = []

    @property
    def changes(self) -> list[Change]:
        return [operation.change for operation in self.found if operation.change]

    def operations(self) -> list[ops.ChartOperation]:
        self.old = self.first  # as the operations so far leave it
        if self.has_outline and self.old != self.new and self.ask.can_ask:
            self._states()
            self._work()
            self._new_invocations()
            self._events()
            for event in (None, *self.new.payloads):
                self._fields(event)
        if (parts := self.old.difference(self.new)) or not self.has_outline:
            self.found.append(ops.AlterChart(str(self.model), **self.options, **parts))
        return self.found

    def _add(self, kind: Any, *args: Any, first: bool = False, **options: Any) -> None:
        operation = kind(self.model, *args, **options, **self.options)
        self.found.insert(0 if first else len(self.found), operation)
        self.old = self.first
        for change in self.changes:
            self.old = change.outline(self.old)

    def _gone_states(self) -> Iterator[str]:
        """Outermost first. An answer about one may settle those inside it."""
        asked = {""}
        while gone := [p for p in self.old.states if p not in self.new.states and p not in asked]:
            asked.add(path := min(gone, key=lambda path: path.count(".")))
            yield path

    def _states(self) -> None:
        for path in self._gone_states():
            is_history = self.old.kind(path) == "history"
            added = [
                new
                for new in self.new.states
                if new and new not in self.old.states
                if (self.new.kind(new) == "history") == is_history
            ]
            if new := self.ask.renamed_to("state", path, added):
                self._add(ops.RenameState, path, new)
        for path in self._gone_states():
            parent = path.rpartition(".")[0]
            if self.old.kind(path) == "history":
                continue
            if self.old.kind(parent) == "parallel" and (parent in self.new.states or not parent):
                if self.ask.confirm(f'The region "{path}" is gone. Do its rows leave it?'):
                    self._add(ops.RemoveRegion, path)
            elif path in self.old.leaves():
                targets = [p for p in self.new.states if p and self.new.kind(p) != "history"]
                if new := self.ask.destination(path, targets):
                    merge = {"merge": True} if new in self.old.states else {}
                    self._add(ops.RenameState, path, new, **merge)

    def _work(self) -> None:
        for path in list(self.old.states):
            of = f' of "{path}"' if path else ""
            for old, added in self._gone_labels(path, "timers"):
                if new := self.ask.renamed_to("timer", old, added, of):
                    self._add(ops.RenameTimer, path, old, new)
            for old, added in self._gone_labels(path, "invocations"):
                if new := self.ask.renamed_to("invocation", old, added, of):
                    self._add(ops.RenameInvocation, path, old, new)
                elif self.ask.confirm(f'The invocation "{old}"{of} is gone. Cancel pending calls?'):
                    self._add(ops.RemoveInvocation, path, old)

    def _gone_labels(self, path: str, part: str) -> Iterator[tuple[str, list[str]]]:
        """Each with those that have been added beside it."""
        now = list(filter(is_named, self.new.labels(path, part)))
        for old in filter(is_named, self.old.labels(path, part)):
            if old not in now:
                yield old, [new for new in now if new not in self.old.labels(path, part)]

    def _new_invocations(self) -> None:
        for value in self._stored_values():
            for invocation in gained_invocations(self.machine, self.first, self.changes, value):
                state = invocation.node.path
                is_new_to_all = invocation.name not in self.old.invocations()
                if is_new_to_all and state in self.old.states:
                    rows_in, options = state, {}
                else:
                    # They get there by a merge, or because it is new inside where they are.
                    rows_in = self._source(state) if is_new_to_all else self._merged(value)
                    options = {"rows_in": rows_in}
                start = self.ask.confirm(
                    f'Should rows that are already in "{rows_in}" start the invocation '
                    f'"{invocation.label}" of "{state}", with no payload?'
                )
                arguments = state, invocation.label
                self._add(
                    ops.AddInvocation, *arguments, start=start, first=not is_new_to_all, **options
                )

    def _stored_values(self) -> Iterator[str]:
        """For each old leaf, a value that holds it: the other regions are in their first leaves."""
        leaves = self.first.leaves()

        def can_coexist(one: str, other: str) -> bool:
            shared = [path for path in path_prefixes(one) if is_within(other, path)]
            return one != other and self.first.kind(shared[-1] if shared else "") == "parallel"

        for leaf in leaves:
            active = [leaf]
            for other in leaves:
                if all(can_coexist(other, each) for each in active):
                    active.append(other)
            yield "|".join(sorted(active))

    def _source(self, state: str) -> str:
        """The innermost state that held the rows before `state` was added inside it."""
        return next((p for p in reversed(path_prefixes(state)) if p in self.old.states), "")

    def _merged(self, value: str) -> str:
        """The leaf that a change moves."""
        leaves = value.split("|")
        moved = (leaf for leaf in leaves if convert_row(self.changes, leaf, {})[0] != leaf)
        return next(moved, leaves[0])

    def _events(self) -> None:
        for old in list(self.old.payloads):
            added = [event for event in self.new.payloads if event not in self.old.payloads]
            if old not in self.machine.events and (new := self.ask.renamed_to("event", old, added)):
                self._add(ops.RenameEvent, old, new)

    def _fields(self, event: str | None) -> None:
        what, of = ("payload field", f' of "{event}"') if event else ("context field", "")
        rename = ops.RenamePayloadField if event else ops.RenameContextField
        remove = ops.RemovePayloadField if event else ops.RemoveContextField
        where, now, asked = [event] if event else [], self.new.fields(event), {""}
        while gone := [p for p in self.old.fields(event) if p not in now and p not in asked]:
            asked.add(old := min(gone, key=lambda path: path.count(".")))
            added = _siblings(old, (path for path in now if path not in self.old.fields(event)))
            if new := self.ask.renamed_to(what, old, added, of):
                self._add(rename, *where, old, new)
            elif self.ask.confirm(f'The {what} "{old}"{of} is gone. Delete its stored values?'):
                self._add(remove, *where, old)
            else:
                asked.update(path for path in gone if is_within(path, old))


def _siblings(path: str, paths: Iterable[str]) -> list[str]:
    return [each for each in paths if each and each.rpartition(".")[0] == path.rpartition(".")[0]]
