"""A chart in Graphviz's DOT language."""

import html
import textwrap
from collections.abc import Iterator, Mapping

from ..nodes import Chart, Node
from .captions import Arrow, Captions, history_mark, printable

_INK, _MUTED, _LINE = "#1f2933", "#52606d", "#7b8794"
_STATE, _BOX, _LIT, _LIT_BOX, _LIT_LINE = "#ffffff", "#f5f7fa", "#ffe8a3", "#fffbeb", "#b7791f"
_FONT = 'fontname="Helvetica,Arial,sans-serif"'
_HEADER = [
    f'graph [compound=true, newrank=true, bgcolor="transparent", nodesep=0.45, ranksep=0.35, '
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


class Dot:
    """Graphviz joins only nodes, so an arrow to a box aims inside it and is cut at its border."""

    def __init__(self, chart: Chart, active: set[str], notes: Mapping[str, str]) -> None:
        self.chart = chart
        self.active = active
        self.notes = notes
        self.captions = Captions(chart)
        arrows = self.captions.arrows
        # These boxes hold an "any state" mark, from which arrows to their own states start.
        self.marked = {arrow.source for arrow in arrows if arrow.source.contains(arrow.target)}
        self.entered = {arrow.target for arrow in arrows if arrow.target.contains(arrow.source)}

    def text(self) -> str:
        root = self.chart.root
        plain = root.kind == "compound" and not (self.captions.lines[root] or "" in self.notes)
        body = self._inside(root) if plain else self._state(root)
        lines = [*_HEADER, *body, *self._defaults(), *map(self._arrow, self.captions.arrows)]
        return "digraph chart {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"

    def _label(self, node: Node) -> str:
        align = "left" if node.children else "center"
        rows = [f"<b>{_text(node.key or self.chart.name, 36)}</b>"]
        small = f'<font point-size="10" color="{_MUTED}">{{}}</font>'
        rows += (small.format(_text(line, 44)) for line in self.captions.lines[node])
        if node.path in self.notes:
            rows.append(f'<font point-size="11"><i>{_text(self.notes[node.path], 36)}</i></font>')
        cells = "".join(f'<tr><td align="{align}" balign="{align}">{row}</td></tr>' for row in rows)
        return f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>'

    def _state(self, node: Node) -> Iterator[str]:
        lit = node.path in self.active
        look = f'class="state {node.kind}{" active" if lit else ""}"'
        if node.children:
            region = node.parent and node.parent.kind == "parallel"
            yield f"subgraph cluster_{_id(node)} {{"
            yield (
                f"  graph [label={self._label(node)}, {look}, margin=14, "
                f'style="rounded,filled{",dashed" if region else ""}", '
                f'color="{_LIT_LINE if lit else _LINE}", fillcolor="{_LIT_BOX if lit else _BOX}"]'
            )
            yield from (f"  {line}" for line in self._inside(node))
            yield "}"
        elif node.kind == "history":
            circle = "shape=circle, fixedsize=true, width=0.36, height=0.36, fontsize=11"
            yield f'{_id(node)} [label="{history_mark(node)}", {circle}, {look}]'
        else:
            if lit:
                look += f', color="{_LIT_LINE}", fillcolor="{_LIT}", penwidth=2'
            if node.kind == "final":
                look += ", peripheries=2"
            yield f"{_id(node)} [label={self._label(node)}, {look}]"

    def _inside(self, node: Node) -> Iterator[str]:
        if self._has_dot(node):
            dot = f'shape=point, width=0.13, color="{_INK}", fillcolor="{_INK}"'
            yield f'{_id(node)}_in [{dot}, class="initial"]'
        if node in self.marked:
            mark = f'style="rounded,dotted", height=0.28, fontsize=10, fontcolor="{_MUTED}"'
            yield f'{_id(node)}_any [label="any state", {mark}, class="any"]'
        for child in (*node.children.values(), *node.histories.values()):
            yield from self._state(child)

    def _has_dot(self, node: Node) -> bool:
        return node.kind == "compound" or node in self.entered

    def _head(self, node: Node) -> str:
        if not node.children:
            return _id(node)
        if self._has_dot(node):
            return f"{_id(node)}_in"
        return self._head(list(node.children.values())[len(node.children) // 2])

    def _tail(self, node: Node) -> str:
        return self._tail(next(reversed(node.children.values()))) if node.children else _id(node)

    def _edge(self, tail: str, source: Node, target: Node, options: str) -> str:
        if target.children and not target.contains(source):
            options += f", lhead=cluster_{_id(target)}"
        return f"{tail} -> {self._head(target)} [{options}]"

    def _defaults(self) -> Iterator[str]:
        for node in self.chart.nodes.values():
            for first in node.initial:
                if node.kind == "history":
                    yield self._edge(_id(node), node, first, 'class="transition", style=dotted')
                else:
                    options = 'class="transition", weight=4' + (
                        ", minlen=2" if first.children else ""
                    )
                    yield self._edge(f"{_id(node)}_in", node, first, options)

    def _arrow(self, arrow: Arrow) -> str:
        source, target = arrow.source, arrow.target
        cell = (
            f'<table border="0" cellspacing="0" cellpadding="3"><tr><td>{_text(arrow.caption, 26)}'
        )
        options = f"label=<{cell}</td></tr></table>>, "
        options += 'class="transition timer", style=dashed' if arrow.timed else 'class="transition"'
        if source.contains(target):
            return self._edge(f"{_id(source)}_any", source, target, options)
        if source.children and not target.contains(source):
            options += ", minlen=2"  # keeps the caption outside the box
        if source.children:
            options += f", ltail=cluster_{_id(source)}"
        elif target.children and not target.contains(source):
            options += ", minlen=2"
        return self._edge(self._tail(source), source, target, options)
