"""`calls=`: the functions that a test puts in place of a chart's."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from django_statekit.charts.names import function_name
from django_statekit.lifecycle.hooks import Adapted
from django_statekit.middleware import Call
from django_statekit.rows.bound_machine import all_machines

Function: TypeAlias = Callable[[Call], Any]
Calls: TypeAlias = Mapping[Any, Function]


def check_calls(calls: Calls) -> None:
    """A key that matched nothing would let the test reach the real service."""
    known = [fn.fn if isinstance(fn, Adapted) else fn for fn in _functions()] if calls else []
    for real, fake in calls.items():
        name = getattr(real, "__qualname__", repr(real))
        if real not in known:
            names = ", ".join(sorted(set(filter(None, map(function_name, known)))))
            raise ValueError(
                f"calls= cannot replace {name}: no model's chart invokes it, compensates with it "
                f"or has it as a listener. Use one of those functions itself as the key: {names}."
            )
        if not callable(fake):
            raise TypeError(
                f"calls= cannot replace {name} with {fake!r}. Give a function of the call, such "
                f"as lambda call: {fake!r}."
            )


def _functions() -> Iterator[Function]:
    for bound in all_machines():
        for invocation in bound.machine.chart.invocations.values():
            yield invocation.definition.fn
            if invocation.definition.compensate:
                yield invocation.definition.compensate
        for listeners in bound.machine.listeners.values():
            yield from (listener.fn for listener in listeners.values())


def replaced(fn: Function, calls: Calls) -> Function:
    if isinstance(fn, Adapted):
        return Adapted(replaced(fn.fn, calls), fn.wrapper)
    # Not by lookup, since a chart's function need not be hashable.
    return next((fake for real, fake in calls.items() if real == fn), fn)
