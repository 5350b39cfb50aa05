"""A chart as a Mermaid state diagram."""

import re
from collections.abc import Iterator

from django_statekit.charts.nodes import Chart, Node

from .captions import Captions, history_mark, printable

# Mermaid reads labels as Markdown and HTML, and finds "direction LR" anywhere in a line.
_SPECIAL = re.compile(r"[^\w ,]|(?<![^\W_])_|_(?![^\W_])|(?<=direction)\s|^ | $", re.IGNORECASE)


def _text(text: str) -> str:
    return _SPECIAL.sub(lambda found: f"#{ord(found[0])};", printable(text))


def _id(node: Node) -> str:
    return f"s{node.order}"


def to_mermaid(chart: Chart, active: set[str]) -> str:
    captions = Captions(chart)
    root = chart.root
    boxed = root.kind != "compound" or bool(captions.lines[root])
    boxed = boxed or any(root in (arrow.source, arrow.target) for arrow in captions.arrows)

    def state(node: Node) -> Iterator[str]:
        name = history_mark(node) if node.kind == "history" else _text(node.key or chart.name)
        lines = [_text(line) for line in captions.lines[node]]
        if node.children:
            # A box has room for one line of title.
            title = f"{name} ({', '.join(lines)})" if lines else name
            yield f'state "{title}" as {_id(node)} {{'
            yield from (f"    {line}" for line in inside(node))
            yield "}"
        else:
            yield f'state "{name}" as {_id(node)}'
            yield from (f"{_id(node)} : {line}" for line in lines)

    def inside(node: Node) -> Iterator[str]:
        for child in node.histories.values():
            yield from state(child)
        for index, child in enumerate(node.children.values()):
            if index and node.kind == "parallel":
                yield "--"
            yield from state(child)
        yield from (f"[*] --> {_id(first)}" for first in node.initial if first.parent is node)
        if node.kind == "compound":
            yield from (f"{_id(final)} --> [*]" for final in node.finals)

    # Arrows go at the top level: a state named inside a box would be moved into that box.
    lines = list(state(root) if boxed else inside(root))
    for node in chart.nodes.values():
        for first in node.initial:
            if first.parent is not node:
                word = "default" if node.kind == "history" else "initial"
                lines.append(f"{_id(node)} --> {_id(first)} : {word}")
    lines += (f"{_id(a.source)} --> {_id(a.target)} : {_text(a.caption)}" for a in captions.arrows)
    highlighted = [node for node in chart.nodes.values() if node.path in active]
    for name, fill, is_box in (("activeBox", "#fffbeb", True), ("active", "#ffe8a3", False)):
        if ids := [_id(node) for node in highlighted if bool(node.children) is is_box]:
            lines.append(f"classDef {name} fill:{fill},stroke:#b7791f,color:#1f2933")
            lines.append(f"class {','.join(ids)} {name}")
    return "stateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines)
