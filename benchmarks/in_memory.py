"""One event in memory, beside other libraries: `python benchmarks/in_memory.py`.

Every library runs the same charts, in which "go" flips between two states, through its
ordinary synchronous interface. The peers' logging is off, and only statekit takes a lock.
"""

import logging
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from statistics import median
from timeit import timeit
from typing import Any, NamedTuple

import statemachine
import transitions
import xstate_statemachine as xsm
from transitions.extensions import HierarchicalMachine

from django_statekit import Executor, Machine, Parallel, State, To

SHAPES = ("flat", "nested", "parallel", "guard and action")
# The last chart again. statekit copies its context and checks the changes, and peers do neither.
HARDER = {
    "counting in Decimal": {"count": Decimal(0)},
    "with 100 records": {"count": 0, "records": [{"sku": str(n), "n": n} for n in range(100)]},
}
SECONDS_PER_SAMPLE = 0.02


class Subject(NamedTuple):
    send: Callable[[], object]
    observe: Callable[[], object]


class Row(NamedTuple):
    shape: str
    microseconds: dict[str, float]  # the median for each library
    fastest_peer: str
    ratio: float


def with_statekit(shape: str, context: dict[str, Any]) -> Subject:
    def count(step: Any) -> None:
        step.context["count"] += 1

    def flip(**options: Any) -> dict[str, Any]:
        a, b = (State(on={"go": To(target, **options)}) for target in "ba")
        return {"initial": "a", "states": {"a": a, "b": b}}

    def branch(other: str) -> State:
        inner = State(initial="leaf", states={"leaf": State()})
        return State(initial="inner", states={"inner": inner}, on={"go": other})

    regions = Parallel(states={"x": State(**flip()), "y": State(**flip())})
    charts = {
        "flat": flip(),
        "nested": {"initial": "a", "states": {"a": branch("b"), "b": branch("a")}},
        "parallel": {"initial": "p", "states": {"p": regions}},
        "guard and action": flip(guard=lambda step: step.context["count"] >= 0, do=count),
    }
    executor = Executor(Machine("bench", context=context, **charts[shape]))
    return Subject(
        partial(executor.send, "go"),
        lambda: (executor.snapshot.value, executor.snapshot.context["count"]),
    )


def with_transitions(shape: str, context: dict[str, Any]) -> Subject:
    class Model:
        count = 0

        def allowed(self) -> bool:
            return self.count >= 0

        def add(self) -> None:
            self.count += 1

    model: Any = Model()
    vars(model).update(context)
    extra = {"conditions": "allowed", "after": "add"} if shape == "guard and action" else {}
    moves = [{"trigger": "go", "source": s, "dest": d, **extra} for s, d in ("ab", "ba")]
    build = partial(HierarchicalMachine, model, auto_transitions=False)
    if shape == "nested":
        inner = {"name": "inner", "initial": "leaf", "children": ["leaf"]}
        states = [{"name": name, "initial": "inner", "children": [inner]} for name in "ab"]
        build(states=states, transitions=moves, initial="a")
    elif shape == "parallel":
        region = {"initial": "a", "children": ["a", "b"], "transitions": moves}
        build(states=[{"name": "p", "parallel": [region | {"name": n} for n in "xy"]}], initial="p")
    else:
        transitions.Machine(model, ["a", "b"], "a", moves, auto_transitions=False)
    return Subject(model.go, lambda: (str(model.state), model.count))


def with_xstate_statemachine(shape: str, context: dict[str, Any]) -> Subject:
    def count(interpreter: Any, context: Any, event: Any, action: Any) -> None:
        context["count"] += 1

    def flip(**options: Any) -> dict[str, Any]:
        a, b = ({"on": {"go": {"target": target, **options}}} for target in "ba")
        return {"initial": "a", "states": {"a": a, "b": b}}

    def branch(other: str) -> dict[str, Any]:
        inner = {"initial": "leaf", "states": {"leaf": {}}}
        return {"initial": "inner", "states": {"inner": inner}, "on": {"go": other}}

    regions = {"type": "parallel", "states": {"x": flip(), "y": flip()}}
    charts = {
        "flat": flip(),
        "nested": {"initial": "a", "states": {"a": branch("b"), "b": branch("a")}},
        "parallel": {"initial": "p", "states": {"p": regions}},
        "guard and action": flip(guard="allowed", actions="count"),
    }
    guards = {"allowed": lambda context, event: context["count"] >= 0}
    logic = xsm.MachineLogic(actions={"count": count}, guards=guards)
    config = {"id": "bench", "context": context, **charts[shape]}
    running = xsm.SyncInterpreter(xsm.create_machine(config, logic=logic)).start()
    return Subject(
        partial(running.send, "go"),
        lambda: (sorted(running.current_state_ids), running.context["count"]),
    )


def with_python_statemachine(shape: str, context: dict[str, Any]) -> Subject:
    state = statemachine.State

    class Flat(statemachine.StateChart):
        a, b = state(initial=True), state()
        go = a.to(b) | b.to(a)

    class Nested(statemachine.StateChart):
        class a(state.Compound, initial=True):
            class a_inner(state.Compound, initial=True):
                a_leaf = state(initial=True)

        class b(state.Compound):
            class b_inner(state.Compound, initial=True):
                b_leaf = state(initial=True)

        go = a.to(b) | b.to(a)

    class Regions(statemachine.StateChart):
        class p(state.Parallel, initial=True):
            class x(state.Compound):
                xa, xb = state(initial=True), state()
                go = xa.to(xb) | xb.to(xa)

            class y(state.Compound):
                ya, yb = state(initial=True), state()
                go = ya.to(yb) | yb.to(ya)

    class Guarded(statemachine.StateChart):
        count = 0
        a, b = state(initial=True), state()
        go = a.to(b, cond="allowed", on="add") | b.to(a, cond="allowed", on="add")

        def allowed(self) -> bool:
            return self.count >= 0

        def add(self) -> None:
            self.count += 1

    chart = dict(zip(SHAPES, (Flat, Nested, Regions, Guarded), strict=True))[shape]()
    vars(chart).update(context)
    return Subject(
        partial(chart.send, "go"),
        lambda: (sorted(chart.configuration_values), getattr(chart, "count", 0)),
    )


LIBRARIES = {
    "statekit": with_statekit,
    "transitions": with_transitions,
    "xstate-statemachine": with_xstate_statemachine,
    "python-statemachine": with_python_statemachine,
}


def check(library: str, shape: str, subject: Subject) -> None:
    """A library that ignored the event would look very fast."""
    seen: list[Any] = [subject.observe()]
    for _ in range(2):
        subject.send()
        seen.append(subject.observe())
    (first, _), (second, _), (third, count) = seen
    if not (first == third != second and count == (2 if shape == "guard and action" else 0)):
        raise RuntimeError(f"{library} does not run the {shape} chart as meant: {seen}")


def measure(rounds: int = 25) -> list[Row]:
    """Time each shape, with the libraries taking turns in every round."""
    rows = []
    cases = [(shape, shape, {"count": 0}) for shape in SHAPES]
    cases += [(name, "guard and action", context) for name, context in HARDER.items()]
    for name, shape, context in cases:
        subjects = {library: make(shape, context) for library, make in LIBRARIES.items()}
        events = {}
        for library, subject in subjects.items():
            check(library, shape, subject)
            events[library] = 1 + int(SECONDS_PER_SAMPLE * 100 / timeit(subject.send, number=100))
        samples: dict[str, list[float]] = {library: [] for library in subjects}
        for _ in range(rounds):
            for library, subject in subjects.items():
                seconds = timeit(subject.send, "import gc; gc.enable()", number=events[library])
                samples[library].append(seconds / events[library] * 1e6)
        medians = {library: median(times) for library, times in samples.items()}
        peer = min(medians.keys() - {"statekit"}, key=medians.__getitem__)
        rows.append(Row(name, medians, peer, medians[peer] / medians["statekit"]))
    return rows


if __name__ == "__main__":
    logging.disable()
    print(f"{'µs per event':18}", *(f"{name:>20}" for name in LIBRARIES), "  ratio")
    for row in measure():
        times = (f"{time:20.2f}" for time in row.microseconds.values())
        print(f"{row.shape:18}", *times, f"{row.ratio:6.2f}x")
