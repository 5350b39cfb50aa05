"""Showing states: badges, the tree with its counts, the diagram and the list filter."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from django.contrib.admin import FieldListFilter
from django.contrib.admin.options import IS_FACETS_VAR
from django.contrib.admin.views.main import ChangeList
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe
from django.utils.translation import gettext as _

from django_statekit.charts.errors import ChartError
from django_statekit.charts.nodes import Node
from django_statekit.facade import BoundMachine, all_rows, machine_of
from django_statekit.machine import Machine

from . import counting


class StateCounts(NamedTuple):
    by_path: Counter[str]  # a row counts for each of its active states, parents included; "" is all
    stranded: dict[str, int]  # by stored value


def badge(machine: Machine, value: str) -> SafeString:
    configuration = machine.configurations.parse(value)
    if configuration is None:
        markup = '<span class="statekit-badge stranded" title="{}">{}</span>'
        return format_html(markup, _("This state is no longer in the chart."), value)
    kind = "done" if configuration.done else "active"
    leaves = ((kind, full_label(leaf)) for leaf in configuration.leaf_nodes)
    return format_html_join(" ", '<span class="statekit-badge {}">{}</span>', leaves)


def full_label(node: Node) -> str:
    """A state's label after those of its parents, which tell two of the same name apart."""
    nodes = [up for up in (node, *node.ancestors()) if up.parent] or [node]
    return " \N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} ".join(
        str(up.label) for up in reversed(nodes)
    )


def states_of(machine: Machine) -> list[Node]:
    """In document order, without the root and history states."""
    return [n for n in machine.chart.nodes.values() if n.parent and n.kind != "history"]


def indent(node: Node) -> str:
    return "\N{EM SPACE}" * node.path.count(".")


def diagram(machine: Machine, active: str = "", notes: Mapping[str, str] | None = None) -> str:
    """Empty without the `diagrams` extra, or if the chart is too large to draw."""
    try:
        svg = machine.to_svg(active, notes)
    except (ImportError, ChartError):
        return ""
    name = _("Diagram of the states of “%s”.") % machine.name
    if active:
        name += " " + _("Now in: %s.") % machine.label(active)
    rest = mark_safe(svg.removeprefix("<svg"))
    return format_html('<svg role="img" aria-label="{}"{}', name, rest)


def ungrouped(rows: QuerySet[Any]) -> QuerySet[Any]:
    """The same rows without a project's GROUP BY or DISTINCT, which would change the counts."""
    query, everything = rows.query, all_rows(rows.model, rows.db).order_by()
    if not (query.where or query.distinct_fields):
        return everything
    if query.distinct or query.group_by:
        return everything.filter(pk__in=rows.values("pk"))
    return rows.order_by()


def count_states(bound: BoundMachine, counts: Iterable[tuple[str | None, int]]) -> StateCounts:
    """From the number of rows that hold each stored value."""
    parts, stranded = defaultdict(list), {}
    for value, count in counts:
        configuration = bound.machine.configurations.parse(value or "")
        for path in configuration.paths if configuration else [""]:
            parts[path].append(count)
        if not configuration:
            stranded[str(value)] = count
    return StateCounts(
        Counter({path: counting.total(each) for path, each in parts.items()}), stranded
    )


def _counts_by_default(changelist: ChangeList, request: HttpRequest) -> bool:
    """States are cheap to count, so they do not wait for "Show counts" as other filters do."""
    return changelist.is_facets_optional and IS_FACETS_VAR not in request.GET


def choose_counts(changelist: ChangeList, request: HttpRequest) -> None:
    """Have the list's link offer to show or to hide counts, whichever would change something."""
    if not changelist.is_facets_optional:
        return
    changelist.remove_facet_link = changelist.get_query_string({IS_FACETS_VAR: "False"})
    if _counts_by_default(changelist, request):
        changelist.add_facets = all(isinstance(f, StateFilter) for f in changelist.filter_specs)
    elif request.GET[IS_FACETS_VAR] == "False":
        changelist.add_facets = False


class StateFilter(FieldListFilter):
    """A parent state stands for everything inside it."""

    def expected_parameters(self) -> list[str | None]:
        return [f"{self.field_path}__matches", f"{self.field_path}__exact"]

    def choices(self, changelist: ChangeList) -> Iterator[Any]:
        matches, exact = parameters = list(map(str, self.expected_parameters()))
        bound = machine_of(changelist.model, self.field_path)
        counted = changelist.add_facets or _counts_by_default(changelist, self.request)
        found = StateCounts(Counter(), {})
        if counted:
            rows = ungrouped(changelist.get_queryset(self.request, [*parameters]))
            # Under another filter, the state's index would save nothing.
            tally = counting.count_values if rows.query.where else counting.count_values_up_to_cap
            found = count_states(bound, tally(rows, bound.name))

        def choice(label: str, count: int, chosen: dict[str, str]) -> dict[str, Any]:
            return {
                "selected": self.used_parameters == {k: [v] for k, v in chosen.items()},
                "query_string": changelist.get_query_string(chosen, parameters),
                "display": f"{label} ({count!s})" if counted else label,
            }

        yield choice(_("All"), found.by_path[""], {})
        for node in states_of(bound.machine):
            label = f"{indent(node)}{node.label}"
            yield choice(label, found.by_path[node.path], {matches: node.path})
        for value, count in sorted(found.stranded.items()):
            yield choice(_("Not in the chart: %s") % value, count, {exact: value})
