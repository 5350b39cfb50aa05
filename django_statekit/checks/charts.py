"""Whether a chart fits its model and project, and what its lint finds."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.core.checks import CheckMessage
from django.db.models import DateField, GeneratedField

from django_statekit.charts.definition import At
from django_statekit.charts.errors import ChartError, suggestion
from django_statekit.charts.nodes import Node
from django_statekit.conf import options
from django_statekit.middleware import check_middleware
from django_statekit.rows.access import model_permission
from django_statekit.rows.bound_machine import BoundMachine
from django_statekit.rows.child_relations import relation_of

from .messages import Apps, machines_in, message

_LINT = {
    "unreachable": "W101",
    "dead_end": "W102",
    "timer_restarted": "W103",
    "timer_swallowed": "W104",
    "result_swallowed": "W104",
    "misspelt_event": "W106",
    "done_but_compensated": "W107",
    "never_released": "W108",
}
_IMPORTED = "W105"


def check_charts(app_configs: Apps = None, **kwargs: Any) -> list[CheckMessage]:
    machines, permissions = machines_in(app_configs), _permissions()
    found = list(_middleware(machines))
    for bound in machines:
        found += [*_deadlines(bound), *_joins(bound), *_length(bound), *_events(bound, permissions)]
    for bound in {bound.machine: bound for bound in reversed(machines)}.values():
        for finding in bound.machine.lint():
            code = _LINT.get(finding.code, _IMPORTED)
            found.append(message(code, finding.message, "", bound.field))
    return found


def _deadlines(bound: BoundMachine) -> Iterator[CheckMessage]:
    dates = [
        field.name
        for field in bound.model._meta.concrete_fields
        if isinstance(field.output_field if isinstance(field, GeneratedField) else field, DateField)
    ]
    timers = bound.machine.chart.timers.values()
    for name in sorted(bound.deadline_fields.difference(dates)):
        is_at = any(isinstance(t.delay, At) and t.field == name for t in timers)
        written = f'At("{name}")' if is_at else f'Every(since="{name}")'
        yield message(
            "E005",
            f"{written} does not name a date or datetime field of {bound.model.__name__}.",
            f"Add the field, or follow another.{suggestion(name, dates)}",
            bound.field,
        )


def _joins(bound: BoundMachine) -> Iterator[CheckMessage]:
    for join in bound.machine.chart.joins.values():
        try:
            relation_of(bound, join)
        except ChartError as error:
            yield message("E020", str(error), "", bound.field)


def _longest_value(node: Node) -> int:
    inside = [_longest_value(child) for child in node.children.values()]
    if node.kind == "parallel" and inside:
        return sum(inside) + len(inside) - 1
    return max(inside, default=len(node.path))


def _length(bound: BoundMachine) -> Iterator[CheckMessage]:
    room, needed = bound.field.max_length, _longest_value(bound.machine.chart.root)
    if room and needed > room:
        yield message(
            "E006",
            f"The chart's longest value has {needed} characters, but max_length is {room}.",
            f"Set max_length={needed} or more on the StateField, and run makemigrations.",
            bound.field,
        )


def _middleware(machines: list[BoundMachine]) -> Iterator[CheckMessage]:
    hint = "A call runs inside the project's middleware, then the machine's, then its own."
    try:
        check_middleware(project := options().middleware)
    except (ImportError, ValueError) as error:
        yield message("E007", f'STATEKIT["MIDDLEWARE"] cannot be used: {error}', hint)
        return
    for bound in machines:
        for call in bound.machine.chart.invocations.values():
            try:
                check_middleware((*project, *call.middleware))
            except ValueError as error:
                where = f'the middleware of "{call.label}" in {call.node}'
                text = f'STATEKIT["MIDDLEWARE"] cannot be combined with {where}: {error}'
                yield message("E007", text, hint, bound.field)


def _permissions() -> set[str]:
    names: set[str] = set()
    for model in apps.get_models():
        meta = model._meta
        names.update(model_permission(model, action) for action in meta.default_permissions)
        names.update(f"{meta.app_label}.{codename}" for codename, _ in meta.permissions)
    return names


def _events(bound: BoundMachine, permissions: set[str]) -> Iterator[CheckMessage]:
    for name, event in bound.machine.events.items():
        if isinstance(needed := event.permission, str) and needed not in permissions:
            yield message(
                "W002",
                f'The event "{name}" needs the permission "{needed}", which no model declares, so '
                "only superusers and SYSTEM can send it.",
                f"Add it to a model's Meta.permissions.{suggestion(needed, permissions)}",
                bound.field,
            )
