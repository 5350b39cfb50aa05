"""Migration operations that keep stored rows in step with a changed chart or model."""

from abc import ABC, abstractmethod
from typing import Any

from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation, OperationCategory
from django.db.migrations.state import ProjectState
from django.db.models import Model

from .charts.names import name_problem
from .maintenance.renaming import MachineRenamer
from .maintenance.state_rename import Rename
from .models import StateField

__all__ = ["RenameMachine", "RenameState"]


class _Rename(Operation, ABC):
    category = OperationCategory.PYTHON
    reduces_to_sql = False
    old: str
    new: str

    @abstractmethod
    def move(self, app_label: str, db: str, state: ProjectState, old: str, new: str) -> None: ...

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        pass

    def database_forwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        self.move(app_label, schema_editor.connection.alias, from_state, self.old, self.new)

    def database_backwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        self.move(app_label, schema_editor.connection.alias, from_state, self.new, self.old)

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


class RenameState(_Rename):
    """Move a state, with everything inside it, to a new path.

    Pass `merge=True` if the old chart has `new` too. Reversing then leaves the rows where they
    are, since the moved rows cannot be told from those that were already there.
    """

    def __init__(
        self, model_name: str, old: str, new: str, *, field: str | None = None, merge: bool = False
    ) -> None:
        for path in (old, new):
            if not isinstance(path, str) or any(name_problem(n, "|") for n in path.split(".")):
                raise ValueError(
                    f'RenameState takes the path of one state, such as "fulfilment.packing", '
                    f"not {path!r}."
                )
        self.model_name, self.field, self.merge = model_name, field, merge
        self.old, self.new = old.removeprefix("#"), new.removeprefix("#")

    def describe(self) -> str:
        return f'Rename state "{self.old}" of {self.model_name} to "{self.new}"'

    def move(self, app_label: str, db: str, state: ProjectState, old: str, new: str) -> None:
        renamer = MachineRenamer(
            db, self.find(state, f"{app_label}.{self.model_name}", self.field)[1]
        )
        if renamer.has_rows:
            renamer.rename_state(Rename(old, new))

    def database_backwards(self, *args: Any, **kwargs: Any) -> None:
        if not self.merge:
            super().database_backwards(*args, **kwargs)


class RenameMachine(_Rename):
    """Follow a renamed field, model or app. Both names are written "app.Model.field"."""

    def __init__(self, old: str, new: str) -> None:
        self.old, self.new = _label(old), _label(new)

    def describe(self) -> str:
        return f"Rename machine {self.old} to {self.new}"

    def move(self, app_label: str, db: str, state: ProjectState, old: str, new: str) -> None:
        model_label, _, name = self.new.rpartition(".")
        model, field = self.find(state, model_label, name)
        renamer = MachineRenamer(db, field)
        if model is not field.model:
            renamer.rename_subclass(old, new)
        renamer.rename_machine(old, new)


def _label(written: str) -> str:
    match written.split("."):
        case [app, model, field] if app and model and field:
            return f"{app}.{model.lower()}.{field}"
    raise ValueError(f'RenameMachine takes names such as "shop.Order.state", not {written!r}.')
