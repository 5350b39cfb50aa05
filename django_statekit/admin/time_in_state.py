"""The list's column for how long each row has been where it is."""

from dataclasses import dataclass
from typing import Any

from django.contrib.admin import ModelAdmin
from django.contrib.admin.views.main import ORDER_VAR
from django.db.models import FloatField, Func, Model
from django.db.models.functions import Cast, Coalesce, Greatest, NullIf
from django.http import HttpRequest
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from django_statekit.facade import BoundMachine, clock, entry_time, machines_of, write_database
from django_statekit.models import Handle
from django_statekit.models.queryset import entered_at

from . import formatting
from .states import states_of

_NEVER = 1e12  # seconds since the epoch, for a row that has not started


class _LastEntered(Func):
    """The latest of the entry times in a data column."""

    output_field = FloatField()
    template = (
        "(SELECT MAX(entered.value::float) "
        "FROM jsonb_each_text(%(expressions)s -> 'entered') AS entered)"
    )

    def __init__(self, bound: BoundMachine) -> None:
        super().__init__(bound.data_field.name)
        self.bound = bound

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        template = "(SELECT MAX(value) FROM json_each(%(expressions)s, '$.entered'))"
        return self.as_sql(compiler, connection, template=template, **extra)

    def as_mysql(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        # MariaDB 10.5 cannot iterate over JSON, so this asks for each innermost state by name.
        leaves = (node for node in states_of(self.bound.machine) if not node.children)
        times = (Coalesce(_entered(self.bound, leaf.path), 0.0) for leaf in leaves)
        latest = NullIf(Greatest(0.0, *times), 0.0)
        return compiler.compile(latest.resolve_expression(compiler.query))


def _entered(bound: BoundMachine, path: str) -> Cast:
    return Cast(entered_at(bound, path), FloatField())


@dataclass(frozen=True)
class TimeInState:
    """In the state that the list is filtered by, or else since the row last entered any."""

    bound: BoundMachine
    path: str

    @classmethod
    def for_list(cls, bound: BoundMachine, request: HttpRequest) -> "TimeInState":
        paths = request.GET.getlist(f"{bound.name}__matches")
        is_one_state = len(paths) == 1 and paths[0] in bound.machine.chart.nodes
        return cls(bound, paths[0] if is_one_state else "")

    @property
    def __name__(self) -> str:
        return f"statekit_time_in_{self.bound.name}"

    @property
    def short_description(self) -> str:
        if self.path:
            return _("Time in “%s”") % str(self.bound.machine.chart.nodes[self.path].label)
        if len(machines_of(self.bound.model)) == 1:
            return _("Time in state")
        return _("%s: time in state") % str(capfirst(self.bound.field.verbose_name))

    @property
    def admin_order_field(self) -> Any:
        entered = _entered(self.bound, self.path) if self.path else _LastEntered(self.bound)
        return Coalesce(entered, _NEVER) * -1

    def __call__(self, row: Model) -> str | None:
        configuration = self.bound.machine.configurations.parse(Handle(self.bound, row).value)
        paths = [self.path] if self.path else configuration.leaves if configuration else ()
        since = max((entry_time(self.bound, row, path) or 0 for path in paths), default=0)
        now = clock.estimate(write_database(row)).timestamp()
        return formatting.duration(max(now - since, 1)) if since else None


def longest_first(
    admin: "ModelAdmin[Any]", request: HttpRequest, bound: BoundMachine
) -> dict[str, str]:
    """The parameter that sorts the list by this column, unless the project has removed it."""
    columns = list(admin.get_list_display(request))
    if (column := TimeInState.for_list(bound, request)) not in columns:
        return {}
    has_checkboxes = bool(admin.get_actions(request))
    return {ORDER_VAR: f"-{columns.index(column) + has_checkboxes}"}
