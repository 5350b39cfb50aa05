"""Statechart conformance cases, and a runner that plays one on any driver.

A case is `{name, machine, start, steps}`, where `machine` is an XState 5 config. A step is
`{"send": event}` or `{"advance": milliseconds}`, with what to `expect` after it. The cases kept
here are random charts whose expected results come from XState 5.33.4. To run other cases instead,
set STATEKIT_CONFORMANCE to a folder of `*.jsonl.gz` files.
"""

import gzip
import json
import os
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from django_statekit import EventRefused, Executor, Machine, Snapshot, VirtualClock


class Driver(Protocol):
    def start(self, machine: Machine) -> None: ...

    def send(self, event: str) -> None:
        """May raise `EventRefused`."""

    def advance(self, duration: timedelta) -> None: ...

    def observe(self) -> Snapshot: ...


def load_cases():
    folder = Path(os.environ.get("STATEKIT_CONFORMANCE") or Path(__file__).parent)
    cases = []
    for path in sorted(folder.glob("*.jsonl.gz")):
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            cases += map(json.loads, lines)
    if not cases:
        raise FileNotFoundError(f"{folder} holds no conformance cases.")
    return cases


class _ByName(dict):
    """Makes each implementation from its name, such as "lt:x:3"."""

    def __init__(self, kinds):
        self.kinds = kinds

    def __missing__(self, name):
        kind, _, argument = name.partition(":")
        return lambda step: self.kinds[kind](step, argument)


def build(config, trace, name=None, version=None):
    """The machine for a case's config. Its `log:` actions append to `trace`."""

    def increment(step, key):
        step.context[key] += 1

    def less_than(step, argument):
        key, limit = argument.split(":")
        return step.context[key] < int(limit)

    actions = {
        "log": lambda step, text: trace.append(text),
        "inc": increment,
        "raise": lambda step, event: step.raise_event(event),
    }
    guards = {
        "lt": less_than,
        "even": lambda step, key: step.context[key] % 2 == 0,
        "in": lambda step, path: step.matches(path),
        "never": lambda step, _: False,
    }
    return Machine.from_xstate(
        config, _ByName(actions), _ByName(guards), name=name, version=version
    )


def run_case(case, driver: Driver):
    trace = []

    def compare(expected, where):
        snapshot = driver.observe()
        seen = {
            "leaves": snapshot.leaves,
            "context": snapshot.context,
            "done": snapshot.done,
            "trace": trace.copy(),
        }
        trace.clear()
        seen = {key: seen[key] for key in expected}
        assert seen == expected, f"{case['name']}, {where}: got {seen}, expected {expected}"

    driver.start(build(case["machine"], trace))
    compare(case["start"], "at the start")
    for number, step in enumerate(case["steps"], 1):
        if "send" in step:
            with suppress(EventRefused):
                driver.send(step["send"])
        else:
            driver.advance(timedelta(milliseconds=step["advance"]))
        compare(step["expect"], f"step {number}")


class InMemory:
    def start(self, machine):
        self.clock = VirtualClock()
        self.executor = Executor(machine, clock=self.clock)

    def send(self, event):
        self.executor.send(event)

    def advance(self, duration):
        self.clock.advance(duration)

    def observe(self):
        assert self.executor.failures == []
        return self.executor.snapshot


class Resumed(InMemory):
    """Carries on in a new executor after every step, from the snapshot as JSON text."""

    def observe(self):
        machine = self.executor.machine
        stored = json.dumps(machine.dump(super().observe()))
        self.executor.stop()
        self.executor = Executor(machine, machine.load(json.loads(stored)), self.clock)
        return self.executor.snapshot
