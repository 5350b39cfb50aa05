"""Decides which arrows run down the page and which run back up."""

from collections import defaultdict

from django_statekit.charts.nodes import Chart, Node

from .captions import Arrow


def _siblings(arrow: Arrow) -> tuple[Node, Node] | None:
    """The two children of one state that the arrow runs between, if it does."""
    source, target = arrow.source, arrow.target
    if source is target or source.contains(target) or target.contains(source):
        return None
    while source.parent and not source.parent.contains(target):
        source = source.parent
    while target.parent and target.parent is not source.parent:
        target = target.parent
    return source, target


def backward_arrows(chart: Chart, arrows: list[Arrow]) -> set[Arrow]:
    """Those that close a loop, in a depth-first walk from the initial states."""
    following: dict[Node, list[tuple[Node, Arrow]]] = defaultdict(list)
    for arrow in arrows:
        if pair := _siblings(arrow):
            following[pair[0]].append((pair[1], arrow))
    backward = set()
    on_path: dict[Node, bool] = {}
    nodes = chart.nodes.values()
    for start in (*(first for node in nodes for first in node.initial), *nodes):
        path = [] if start in on_path else [start]
        while path:
            node = path[-1]
            on_path[node] = bool(following[node])
            if not following[node]:
                path.pop()
                continue
            successor, arrow = following[node].pop()
            if on_path.get(successor):
                backward.add(arrow)
            elif successor not in on_path:
                path.append(successor)
    return backward
