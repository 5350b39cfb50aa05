"""Which states and transitions the runs reached."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from django_statekit.charts.configuration import Plan
from django_statekit.charts.macrostep import Macrostep
from django_statekit.charts.nodes import Node, Transition
from django_statekit.formats.diagrams.captions import Captions
from django_statekit.rows.bound_machine import BoundMachine


class Unreached(NamedTuple):
    """What no run reached, in the chart's order. A later machine's are led by its field's name."""

    states: list[str]
    transitions: list[str]


class Coverage:
    def __init__(self) -> None:
        self.reached: set[Node | Transition] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """History lacks what a step passes through, and a hook would slow every real step."""
        take, follow = Macrostep.take, Macrostep.follow

        def noting_take(step: Macrostep, selected: tuple[Transition, ...]) -> None:
            self.reached.update(selected)
            take(step, selected)

        def noting_follow(step: Macrostep, plan: Plan, *args: Any, **kwargs: Any) -> None:
            self.reached.update(plan.target.nodes)
            follow(step, plan, *args, **kwargs)

        with mock.patch.multiple(Macrostep, take=noting_take, follow=noting_follow):
            yield

    def unreached(
        self, machines: Sequence[BoundMachine], lacks_payload: Callable[[BoundMachine, str], bool]
    ) -> Unreached:
        found = Unreached([], [])
        for bound in machines:
            chart = bound.machine.chart
            captions, prefix = Captions(chart), "" if bound is machines[0] else f"{bound.name}: "
            for node in chart.nodes.values():
                if node.kind != "history" and node not in self.reached:
                    found.states.append(prefix + node.path)
                for transition in node.transitions():
                    if transition in self.reached:
                        continue
                    text = f"{prefix}{node.path or '#'}: {captions.caption(transition)}"
                    if transition.targets:
                        text += f" -> {', '.join(to.path or '#' for to in transition.targets)}"
                    if lacks_payload(bound, transition.event):
                        text += " (needs a payload)"
                    found.transitions.append(text)
        return found
