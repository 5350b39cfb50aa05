"""A chart in Graphviz's DOT language."""

import html
import textwrap
from collections.abc import Iterable, Iterator, Mapping

from django_statekit.charts.nodes import Chart, Node

from .captions import Arrow, Captions, history_mark, printable
from .flow import backward_arrows

_INK, _MUTED, _LINE = "#1f2933", "#52606d", "#7b8794"
_STATE, _BOX, _ACTIVE, _ACTIVE_BOX, _ACTIVE_LINE = (
    "#ffffff",
    "#f5f7fa",
    "#ffe8a3",
    "#fffbeb",
    "#b7791f",
)
_FONT = 'fontname="Helvetica,Arial,sans-serif"'
_ANCHOR = "shape=point, style=invis, width=0.01, height=0.01"
# Past this, polishing the layout takes minutes.
_MANY_ARROWS = 100
_FAST_LAYOUT = "graph [nslimit=1, mclimit=0.1]"
_HEADER = [
    f'graph [compound=true, newrank=true, bgcolor="transparent", nodesep=0.45, ranksep=0.3, '
    f'pad=0.15, labelloc=t, labeljust=l, fontsize=13, fontcolor="{_INK}", {_FONT}]',
    f'node [shape=box, style="rounded,filled", margin="0.18,0.08", height=0.42, fontsize=13, '
    f'color="{_LINE}", fillcolor="{_STATE}", fontcolor="{_INK}", {_FONT}]',
    f'edge [arrowsize=0.7, fontsize=11, color="{_LINE}", fontcolor="{_MUTED}", {_FONT}]',
]


def _text(text: str, width: int) -> str:
    """For an HTML-like label, in which Graphviz still expands escapes such as \\N."""
    lines = textwrap.wrap(printable(text), width) or [" "]
    escaped = (html.escape(line).replace("\\", "\\\\").replace("]", "&#93;") for line in lines)
    return "<br/>".join(escaped)


def _id(node: Node) -> str:
    return f"s{node.order}"


def _top(node: Node) -> str:
    return f"{_id(node)}_top" if node.children else _id(node)


def _bottom(node: Node) -> str:
    return f"{_id(node)}_bottom" if node.children else _id(node)


def _table(cells: Iterable[str]) -> str:
    rows = "".join(f"<tr>{cell}</tr>" for cell in cells)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{rows}</table>>'


class Dot:
    """Graphviz joins only nodes, so an arrow meets a box at an anchor just inside its top or
    bottom, and is cut at the border. That keeps the caption outside the box."""

    def __init__(self, chart: Chart, active: set[str], notes: Mapping[str, str]) -> None:
        self.chart = chart
        self.active = active
        self.notes = notes
        self.captions = Captions(chart)
        arrows = self.captions.arrows
        # These boxes hold an "any state" mark, from which arrows to their own states start.
        self.marked = {arrow.source for arrow in arrows if arrow.source.contains(arrow.target)}
        self.entered = {arrow.target for arrow in arrows if arrow.target.contains(arrow.source)}
        self.backward = backward_arrows(chart, arrows)
        ends = [self._ends(arrow) for arrow in arrows]
        self.has_successor = {up for up, low in ends if up.parent is low.parent and up is not low}
        self.left_at_bottom = {up for up, low in ends if up.children and not up.contains(low)}
        for node in chart.nodes.values():
            if node.children and node.parent in self.left_at_bottom:
                self.left_at_bottom.add(node)

    def text(self) -> str:
        root = self.chart.root
        plain = root.kind == "compound" and not (self.captions.lines[root] or "" in self.notes)
        body = self._inside(root) if plain else self._state(root)
        lines = [*_HEADER, *body, *self._spacer_edges(), *self._defaults()]
        lines += map(self._arrow, self.captions.arrows)
        if len(self.captions.arrows) > _MANY_ARROWS:
            lines.insert(0, _FAST_LAYOUT)
        return "digraph chart {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"

    def _label(self, node: Node) -> str:
        align = "left" if node.children else "center"
        rows = [f"<b>{_text(node.key or self.chart.name, 36)}</b>"]
        small = f'<font point-size="10" color="{_MUTED}">{{}}</font>'
        rows += (small.format(_text(line, 44)) for line in self.captions.lines[node])
        if node.path in self.notes:
            rows.append(f'<font point-size="11"><i>{_text(self.notes[node.path], 36)}</i></font>')
        return _table(f'<td align="{align}" balign="{align}">{row}</td>' for row in rows)

    def _state(self, node: Node) -> Iterator[str]:
        active = node.path in self.active
        look = f'class="state {node.kind}{" active" if active else ""}"'
        if node.children:
            region = node.parent and node.parent.kind == "parallel"
            yield f"subgraph cluster_{_id(node)} {{"
            yield (
                f"  graph [label={self._label(node)}, {look}, margin=12, "
                f'style="rounded,filled{",dashed" if region else ""}", '
                f'color="{_ACTIVE_LINE if active else _LINE}", '
                f'fillcolor="{_ACTIVE_BOX if active else _BOX}"]'
            )
            yield from (f"  {line}" for line in self._inside(node))
            yield "}"
        elif node.kind == "history":
            circle = "shape=circle, fixedsize=true, width=0.36, height=0.36, fontsize=11"
            yield f'{_id(node)} [label="{history_mark(node)}", {circle}, {look}]'
        else:
            if active:
                look += f', color="{_ACTIVE_LINE}", fillcolor="{_ACTIVE}", penwidth=2'
            if node.kind == "final":
                look += ", peripheries=2"
            yield f"{_id(node)} [label={self._label(node)}, {look}]"

    def _inside(self, node: Node) -> Iterator[str]:
        if node.kind == "compound" or node in self.entered:
            dot = f'shape=point, width=0.13, color="{_INK}", fillcolor="{_INK}"'
            yield f'{_top(node)} [{dot}, class="initial"]'
        elif node.children:
            yield f"{_top(node)} [{_ANCHOR}]"
        if node in self.marked:
            mark = f'style="rounded,dotted", height=0.28, fontsize=10, fontcolor="{_MUTED}"'
            yield f'{_id(node)}_any [label="any state", {mark}, class="any"]'
        if node in self.left_at_bottom:
            yield f"{_bottom(node)} [{_ANCHOR}]"
        for child in (*node.children.values(), *node.histories.values()):
            yield from self._state(child)

    def _spacer_edges(self) -> Iterator[str]:
        """Invisible edges that keep the anchors of a box above and below its states."""
        for node in self.chart.nodes.values():
            for child in node.children.values():
                if node.kind == "parallel":
                    yield f"{_top(node)} -> {_top(child)} [style=invis]"
                if node in self.left_at_bottom and child not in self.has_successor:
                    yield f"{_bottom(child)} -> {_bottom(node)} [style=invis]"

    def _defaults(self) -> Iterator[str]:
        for node in self.chart.nodes.values():
            for first in node.initial:
                style = "style=dotted" if node.kind == "history" else "weight=4"
                cut = f", lhead=cluster_{_id(first)}" if first.children else ""
                yield f'{_top(node)} -> {_top(first)} [class="transition", {style}{cut}]'

    def _ends(self, arrow: Arrow) -> tuple[Node, Node]:
        """The upper end, then the lower."""
        if arrow in self.backward or arrow.target.contains(arrow.source):
            return arrow.target, arrow.source
        return arrow.source, arrow.target

    def _arrow(self, arrow: Arrow) -> str:
        upper, lower = self._ends(arrow)
        caption = _table([f'<td cellpadding="3">{_text(arrow.caption, 26)}</td>'])
        options = [f"label={caption}"]
        options += [
            'class="transition timer", style=dashed' if arrow.timed else 'class="transition"'
        ]
        if upper is not arrow.source:
            options.append("dir=back")
        if lower.children:
            options.append(f"lhead=cluster_{_id(lower)}")
        tail = _bottom(upper)
        if upper.contains(lower):
            tail = f"{_id(upper)}_any" if upper is arrow.source else _top(upper)
        elif upper.children:
            options.append(f"ltail=cluster_{_id(upper)}")
        return f"{tail} -> {_top(lower)} [{', '.join(options)}]"
