"""`payloads=`: what `explore` sends with each event."""

from collections.abc import Mapping, Sequence
from typing import Any

from django_statekit.charts.errors import EventRefused, suggestion
from django_statekit.charts.names import plain
from django_statekit.machine import Machine
from django_statekit.rows.bound_machine import BoundMachine, all_machines


class Payloads:
    def __init__(self, given: Mapping[Any, Sequence[Any]]) -> None:
        self._given = {plain(event): payloads for event, payloads in given.items()}
        self._usable: dict[Machine, dict[str, list[Any]]] = {}
        for event, payloads in self._given.items():
            if not isinstance(payloads, list | tuple):
                raise TypeError(
                    f'explore() takes a list of payloads for "{event}", not a '
                    f"{type(payloads).__name__}. Write [{payloads!r}]."
                )

    def check(self, own: Sequence[BoundMachine]) -> None:
        """Raise for what would never be sent. An event may belong to a relative of the row."""
        for event, payloads in self._given.items():
            machines = [bound.machine for bound in own if _knows(bound.machine, event)]
            machines = machines or [b.machine for b in all_machines() if _knows(b.machine, event)]
            if not machines:
                hint = suggestion(str(event), [name for b in own for name in b.machine.events])
                raise ValueError(f'explore() has payloads for "{event}", which no chart has.{hint}')
            for payload in payloads:
                refusals = [_refusal(machine, event, payload) for machine in machines]
                if all(refusals):
                    raise ValueError(f"explore() cannot send {payload!r}. {refusals[0]}")

    def of(self, machine: Machine) -> dict[str, list[Any]]:
        """Each of the machine's events, with the payloads that it takes."""
        if machine not in self._usable:
            named = [event for event in self._given if _knows(machine, event)]
            self._usable[machine] = {
                event: [
                    p for p in self._given.get(event, [None]) if not _refusal(machine, event, p)
                ]
                for event in (*machine.events, *named)
            }
        return self._usable[machine]

    def is_lacking(self, bound: BoundMachine, event: str) -> bool:
        return event not in self._given and self.of(bound.machine).get(event) == []


def _knows(machine: Machine, event: str) -> bool:
    try:
        machine.known_event(event)
    except EventRefused:
        return False
    return True


def _refusal(machine: Machine, event: str, payload: Any) -> EventRefused | None:
    try:
        if not callable(payload):
            machine.parse(event, payload)
    except EventRefused as refusal:
        return refusal
    return None
