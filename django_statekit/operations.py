"""Migration operations that keep stored rows in step with a changed chart or model."""

from collections.abc import Callable, Mapping
from typing import Any

from django.db.migrations.operations.base import Operation, OperationCategory
from django.db.migrations.state import ProjectState
from django.db.models import Model
from django.utils.text import camel_case_to_spaces

from .changes import states, values, work
from .changes.base import Change
from .changes.history import NO_HISTORY, ChartHistory, histories, set_history
from .changes.outline import Outline
from .charts.names import name_problem
from .maintenance import renaming
from .maintenance.rewriting import Progress, StoredMachine
from .models import StateField

__all__ = [
    "AddInvocation",
    "AlterChart",
    "ChangeContext",
    "ChangePayload",
    "RemoveContextField",
    "RemoveInvocation",
    "RemoveMachine",
    "RemovePayloadField",
    "RemoveRegion",
    "RenameContextField",
    "RenameEvent",
    "RenameInvocation",
    "RenameMachine",
    "RenamePayloadField",
    "RenameState",
    "RenameTimer",
]

Function = Callable[[Any], Any]


class StatekitOperation(Operation):
    """Commits a batch at a time, and can be interrupted and run again."""

    category = OperationCategory.PYTHON
    reduces_to_sql = False
    progress: Progress | None = None  # set by `migrate`
    description: str

    def describe(self) -> str:
        return self.description

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        pass

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        self.run(app_label, editor.connection.alias, after, backwards=False)

    def database_backwards(self, app_label: str, editor: Any, after: Any, before: Any) -> None:
        self.run(app_label, editor.connection.alias, after, backwards=True)

    def run(self, app_label: str, db: str, state: ProjectState, *, backwards: bool) -> None:
        """`state` includes this operation, in either direction."""
        raise NotImplementedError

    def find(
        self, state: ProjectState, model_label: str, name: str | None
    ) -> tuple[type[Model], StateField]:
        try:
            model = state.apps.get_model(model_label)
        except LookupError:
            problem = f'there is no model "{model_label}"'
        else:
            fields = [field for field in model._meta.fields if isinstance(field, StateField)]
            found = [field for field in fields if name in (None, field.name)]
            if len(found) == 1:
                return model, found[0]
            if found:
                raise ValueError(f"{self.describe()}: it has several machines. Pass field=.")
            problem = f'"{model_label}" has no StateField' + (f' named "{name}"' if name else "")
        raise LookupError(
            f"{self.describe()}: {problem} at this point in the migrations. Check the name, and "
            "put this after the operation that adds or renames it."
        )


class ChartOperation(StatekitOperation):
    """Acts on one machine. `field` is needed only if the model has several."""

    def __init__(self, model_name: str, field: str | None, change: Change | None, what: str):
        self.model_name, self.field, self.change = model_name, field, change
        self.description = f"{what} on {model_name}" + (f".{field}" if field else "")

    @property
    def migration_name_fragment(self) -> str:
        verb, *rest = camel_case_to_spaces(type(self).__name__).split()
        return "_".join([verb, self.model_name.lower(), *rest])

    def references_model(self, name: str, app_label: str) -> bool:
        return name.lower() == self.model_name.lower()

    def reduce(self, operation: Operation, app_label: str) -> Any:
        return super().reduce(operation, app_label) or not operation.references_model(
            self.model_name, app_label
        )

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        for name, history in self._histories(app_label, state).items():
            model = state.models[app_label, self.model_name.lower()]
            set_history(model, name, self.next_history(history))

    def next_history(self, history: ChartHistory) -> ChartHistory:
        return history.with_change(self.change) if self.change else history

    def _histories(self, app_label: str, state: ProjectState) -> dict[str, ChartHistory]:
        model = state.models.get((app_label, self.model_name.lower()))
        found = histories(model) if model else {}
        return {name: found[name] for name in found if self.field in (None, name)}

    def run(self, app_label: str, db: str, state: ProjectState, *, backwards: bool) -> None:
        field = self.find(state, f"{app_label}.{self.model_name}", self.field)[1]
        history = self._histories(app_label, state).get(field.name, NO_HISTORY)
        stored = StoredMachine(db, field, self.progress)
        if self.change and backwards:
            stored.unapply(self.change, history)
        elif self.change:
            stored.apply(self.change, history)


class AlterChart(ChartOperation):
    """Record what has changed in a chart's outline. None marks what has gone."""

    category = OperationCategory.ALTERATION
    reduces_to_sql = True
    serialization_expand_args = ["states", "context", "payloads"]

    def __init__(
        self,
        model_name: str,
        *,
        field: str | None = None,
        states: Mapping[str, Any] | None = None,
        context: Mapping[str, Any] | None = None,
        payloads: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model_name, field, None, "Alter chart")
        self.parts = {"states": states or {}, "context": context or {}, "payloads": payloads or {}}

    def next_history(self, history: ChartHistory) -> ChartHistory:
        return history.with_outline((history.outline or Outline()).altered(**self.parts))


class RenameState(ChartOperation):
    """Move a state, with everything inside it, to a new path.

    Pass `merge=True` if the old chart has `new` too. Reversing then leaves the rows where they
    are, since the moved rows cannot be told from those that were already there.
    """

    def __init__(
        self, model_name: str, old: str, new: str, *, field: str | None = None, merge: bool = False
    ) -> None:
        self.old, self.new, self.merge = _path(self, old), _path(self, new), merge
        verb, preposition = ("Merge", "into") if merge else ("Rename", "to")
        what = f'{verb} state "{self.old}" {preposition} "{self.new}"'
        super().__init__(model_name, field, states.MoveState(self.old, self.new, merge), what)


class RemoveRegion(ChartOperation):
    """Take rows out of one region of a parallel state. They stay in the others."""

    def __init__(self, model_name: str, state: str, *, field: str | None = None) -> None:
        change = states.LeaveRegion(_path(self, state))
        super().__init__(model_name, field, change, f'Remove region "{state}"')


class RenameTimer(ChartOperation):
    """For a timer whose delay is a function. Any other follows its chart unaided."""

    def __init__(
        self, model_name: str, state: str, old: str, new: str, *, field: str | None = None
    ) -> None:
        change = work.RenameWork("timers", _path(self, state, or_root=True), old, new)
        super().__init__(model_name, field, change, f'Rename timer "{old}" of "{state}" to "{new}"')


class RenameInvocation(ChartOperation):
    def __init__(
        self, model_name: str, state: str, old: str, new: str, *, field: str | None = None
    ) -> None:
        change = work.RenameWork("invocations", _path(self, state, or_root=True), old, new)
        what = f'Rename invocation "{old}" of "{state}" to "{new}"'
        super().__init__(model_name, field, change, what)


class AddInvocation(ChartOperation):
    """Say whether waiting rows start an invocation that is new to them.

    `rows_in` is where those rows are stored at this point, if that is not yet `state`.
    """

    def __init__(
        self,
        model_name: str,
        state: str,
        name: str,
        *,
        start: bool,
        rows_in: str | None = None,
        field: str | None = None,
    ) -> None:
        state = _path(self, state, or_root=True)
        rows_in = state if rows_in is None else _path(self, rows_in, or_root=True)
        what = f'{"Start" if start else "Do not start"} invocation "{name}" for rows in "{rows_in}"'
        super().__init__(model_name, field, work.StartCalls(state, name, rows_in, start), what)


class RemoveInvocation(ChartOperation):
    """Cancel an invocation's pending calls."""

    def __init__(self, model_name: str, state: str, name: str, *, field: str | None = None) -> None:
        change = work.CancelCalls(_path(self, state, or_root=True), name)
        super().__init__(model_name, field, change, f'Cancel invocation "{name}" of "{state}"')


class RenameContextField(ChartOperation):
    def __init__(self, model_name: str, old: str, new: str, *, field: str | None = None) -> None:
        what = f'Rename context field "{old}" to "{new}"'
        super().__init__(model_name, field, _rename_key(None, old, new), what)


class RemoveContextField(ChartOperation):
    def __init__(self, model_name: str, name: str, *, field: str | None = None) -> None:
        what = f'Remove context field "{name}"'
        super().__init__(model_name, field, values.RemoveKey(None, name), what)


class ChangeContext(ChartOperation):
    """Each function is given the stored dict, and edits it or returns a new one."""

    def __init__(
        self,
        model_name: str,
        forwards: Function,
        backwards: Function | None = None,
        *,
        field: str | None = None,
    ) -> None:
        super().__init__(model_name, field, _convert(None, forwards, backwards), "Change context")
        self.reversible = backwards is not None  # type: ignore[misc]


class RenameEvent(ChartOperation):
    def __init__(self, model_name: str, old: str, new: str, *, field: str | None = None) -> None:
        what = f'Rename event "{old}" to "{new}"'
        super().__init__(model_name, field, values.MoveEvent(old, new), what)


class RenamePayloadField(ChartOperation):
    def __init__(
        self, model_name: str, event: str, old: str, new: str, *, field: str | None = None
    ) -> None:
        what = f'Rename payload field "{old}" of "{event}" to "{new}"'
        super().__init__(model_name, field, _rename_key(event, old, new), what)


class RemovePayloadField(ChartOperation):
    def __init__(self, model_name: str, event: str, name: str, *, field: str | None = None) -> None:
        what = f'Remove payload field "{name}" of "{event}"'
        super().__init__(model_name, field, values.RemoveKey(event, name), what)


class ChangePayload(ChartOperation):
    def __init__(
        self,
        model_name: str,
        event: str,
        forwards: Function,
        backwards: Function | None = None,
        *,
        field: str | None = None,
    ) -> None:
        change = _convert(event, forwards, backwards)
        super().__init__(model_name, field, change, f'Change payload of "{event}"')
        self.reversible = backwards is not None  # type: ignore[misc]


class RenameMachine(StatekitOperation):
    """Follow a model to another app. Both names are written "app.Model.field"."""

    def __init__(self, old: str, new: str) -> None:
        self.old, self.new = _label(self, old), _label(self, new)
        self.description = f"Rename machine {self.old} to {self.new}"

    def run(self, app_label: str, db: str, state: ProjectState, *, backwards: bool) -> None:
        model_label, _, name = self.new.rpartition(".")
        model, field = self.find(state, model_label, name)
        old, new = (self.new, self.old) if backwards else (self.old, self.new)
        stored = StoredMachine(db, field, self.progress)
        if model is not field.model:
            renaming.rename_subclass(stored, old, new)
        renaming.rename_machine(stored, old, new)


class RemoveMachine(StatekitOperation):
    """Agree that a machine, written "app.Model.field", is gone. Its unfinished jobs are deleted."""

    def __init__(self, machine: str) -> None:
        self.machine = _label(self, machine)
        self.description = f"Remove machine {self.machine}"

    def run(self, app_label: str, db: str, state: ProjectState, *, backwards: bool) -> None:
        if not backwards:
            renaming.remove_machine(db, self.machine)


def _path(operation: Operation, path: str, *, or_root: bool = False) -> str:
    if or_root and path == "":
        return path
    if not isinstance(path, str) or any(name_problem(name, "|") for name in path.split(".")):
        raise ValueError(
            f"{type(operation).__name__} takes the path of one state, such as "
            f'"fulfilment.packing", not {path!r}.'
        )
    return path.removeprefix("#")


def _label(operation: Operation, written: str) -> str:
    match written.split("."):
        case [app, model, field] if app and model and field:
            return f"{app}.{model.lower()}.{field}"
    raise ValueError(
        f'{type(operation).__name__} takes names such as "shop.Order.state", not {written!r}.'
    )


def _rename_key(event: str | None, old: str, new: str) -> Change:
    if old.rpartition(".")[0] != new.rpartition(".")[0]:
        raise ValueError(
            f'"{old}" and "{new}" are not in the same record, so this is no rename. Move the '
            "value with ChangeContext or ChangePayload."
        )
    return values.RenameKey(event, old, new)


def _convert(event: str | None, forwards: Function, backwards: Function | None) -> Change:
    if not callable(forwards) or not (backwards is None or callable(backwards)):
        raise TypeError("`forwards` and `backwards` must be functions of the stored value.")
    return values.Convert(event, forwards, backwards)
