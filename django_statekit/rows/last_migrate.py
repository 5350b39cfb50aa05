"""What the last `migrate` knew of a chart, which this process may not."""

from collections.abc import Iterator
from typing import Any

from django_statekit.charts.nodes import is_wildcard, wildcard_matches
from django_statekit.charts.snapshot import Result
from django_statekit.db import select_sql
from django_statekit.lifecycle.functions import listener_data
from django_statekit.tables import FittedChart

from .bound_machine import BoundMachine
from .pending_writes import PendingWrites

UNKNOWN = "unknown_listener"  # in the job's data; `migrate` deletes it if the listener has gone


def _fitted_chart(writes: PendingWrites, bound: BoundMachine) -> FittedChart:
    """Read once in a transaction. Any longer, and outputs could be missed."""
    if bound.label not in writes.charts:
        with writes.own_queries():
            key = FittedChart._meta.pk
            found, _ = select_sql.select(writes.db, FittedChart, key, [bound.label], "none")
        writes.charts[bound.label] = found[0] if found else FittedChart()
    return writes.charts[bound.label]


def retired_timers(writes: PendingWrites, bound: BoundMachine) -> list[str]:
    """Those known to have left the chart. Any other that a process lacks may be newer code's."""
    return list(_fitted_chart(writes, bound).retired)


def listeners_of(bound: BoundMachine) -> list[list[str]]:
    """Each one's output, name and queue."""
    listeners = (each for named in bound.machine.listeners.values() for each in named.values())
    return sorted([each.output, each.name, each.queue or ""] for each in listeners)


def unheard_outputs(
    writes: PendingWrites, bound: BoundMachine, result: Result
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """A name, a queue and data for each job that this process would not otherwise make."""
    closest_first = sorted(_fitted_chart(writes, bound).listeners, key=lambda each: -len(each[0]))
    for output in result.outputs:
        heard = {listener.name for listener in bound.machine.listeners_for(output.name)}
        for key, name, queue in closest_first:
            matches = key == output.name or (
                is_wildcard(key) and wildcard_matches(key, output.name)
            )
            if matches and name not in heard:
                heard.add(name)
                yield name, queue, listener_data(key, output, result) | {UNKNOWN: True}
