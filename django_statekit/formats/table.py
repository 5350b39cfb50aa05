"""A flat chart from rows of (event, sources, target)."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from django_statekit.charts.definition import BaseState, Final, State, To
from django_statekit.charts.errors import ChartError, suggestion
from django_statekit.charts.names import name_problem, plain

Row = tuple[str, str | Iterable[str], str | To]


def table_states(machine: str, initial: str, rows: Iterable[Row]) -> dict[Any, BaseState]:
    """The states in order of first mention. One that no row leaves is final."""

    def fail(problem: str) -> NoReturn:
        raise ChartError(f'Machine "{machine}": {problem}')

    keys: dict[str, Any] = {}  # as first written, since an enum member carries a label
    on: dict[str, dict[Any, list[To]]] = {}

    def mention(state: Any, number: int) -> str:
        name: str = plain(state)
        if problem := name_problem(name, reserved=".|"):
            fail(f"a state in row {number} {problem}")
        keys.setdefault(name, state)
        return name

    for number, row in enumerate(rows, 1):
        if isinstance(row, str) or not isinstance(row, Sequence) or len(row) != 3:
            fail(f"row {number} is {row!r}. It must be (event, sources, target).")
        event, sources, target = row
        if problem := name_problem(plain(event)):
            fail(f"the event in row {number} {problem}")
        several = isinstance(sources, Iterable) and not isinstance(sources, str)
        names = [mention(source, number) for source in (sources if several else [sources])]
        if not names:
            fail(f'row {number} has no source states, so "{plain(event)}" could never be sent.')
        to = target if isinstance(target, To) else To(target)
        if to.target is not None or to is not target:
            mention(to.target, number)
        for name in dict.fromkeys(names):
            on.setdefault(name, {}).setdefault(event, []).append(to)
    if (start := plain(initial)) not in keys:
        fail(f'it starts in "{start}", which no row mentions.{suggestion(str(start), keys)}')
    return {key: State(on=on[name]) if name in on else Final() for name, key in keys.items()}
