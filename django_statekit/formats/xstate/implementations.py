"""Finds the Python behind the names of actions, guards, services and delays in a config."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, NoReturn

from django_statekit.charts.compiler import is_async, listed
from django_statekit.charts.definition import At, Children, Every, Invoke
from django_statekit.charts.errors import ChartError
from django_statekit.charts.step import Step
from django_statekit.charts.ticks import as_period
from django_statekit.retry import Retry, as_timedelta

from .events import RESERVED
from .tree import ConfigTree, StateConfig

Provided = Mapping[str, Mapping[str, Any]]  # by "actions", "guards", "services" and "delays"

_COMBINERS: dict[str, Callable[[Any], bool]] = {"and": all, "or": any, "not": lambda a: not any(a)}


class NamedFunction:
    """A function under the name that a config gave it, with the JSON to export it as."""

    def __init__(
        self,
        name: str,
        call: Callable[[Any], Any],
        written: Any = None,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        self.__name__ = name
        self.call = call
        self.written = written
        self.given = given or {}  # the implementations that it uses, by name

    def __call__(self, step: Any) -> Any:
        return self.call(step)


def _with_params(function: Callable[..., Any], params: Any) -> Callable[[Step], Any]:
    try:
        second = list(inspect.signature(function).parameters.values())[1]
    except (IndexError, ValueError):
        return function
    required = second.default is second.empty and second.kind is second.POSITIONAL_OR_KEYWORD
    if not required and second.name != "params":
        return function

    def call(step: Step) -> Any:
        return function(step, **{second.name: deepcopy(params)})

    return call


class Implementations:
    def __init__(self, tree: ConfigTree, given: Provided) -> None:
        self.tree = tree
        self.given = given
        self.missing: dict[str, dict[str, None]] = {}
        self._plain: dict[tuple[str, str], NamedFunction] = {}

    def require_all(self) -> None:
        if not self.missing:
            return
        lists = "; ".join(
            f"{kind}: " + ", ".join(f'"{name}"' for name in names)
            for kind, names in self.missing.items()
        )
        built_in = f'"{RESERVED}' in lists
        self.tree.fail(
            f"these have no implementation. {lists}. Pass them to from_xstate(), or pass "
            "strict=False to draw or lint the chart without them."
            + (" Of XState's own actions, only an immediate raise is built in." if built_in else "")
        )

    def _find(self, kind: str, name: str) -> Any:
        given = self.given[kind]
        try:
            # A catch-all mapping does not know what XState's own actions mean.
            found = given[name] if name in given or not name.startswith(RESERVED) else None
        except KeyError:
            found = None
        if found is None:
            self.missing.setdefault(kind, {})[name] = None
        elif kind != "services" and is_async(found):
            self.tree.fail(
                f'"{name}" in {kind}= is async, but a step cannot wait. Make it a plain function, '
                "or move the work to a service."
            )
        return found

    def _placeholder(self, kind: str, name: str, written: Any = None) -> NamedFunction:
        machine = self.tree.name

        def fail(_: object) -> NoReturn:
            raise ChartError(
                f'Machine "{machine}" reached "{name}", which has no implementation. Pass it to '
                f"from_xstate() in {kind}=."
            )

        return NamedFunction(name, fail, written)

    def _reference(self, written: Any, what: str) -> tuple[str, Any]:
        """The name and params. XState 4 puts the params beside `type`."""
        if not isinstance(written, Mapping):
            return self.tree.text(written, what), {}
        beside = {key: value for key, value in written.items() if key not in ("type", "params")}
        params = written.get("params")
        if params is None or isinstance(params, Mapping):
            params = {**beside, **(params or {})}
        return self.tree.text(written.get("type", written.get("name")), what), deepcopy(params)

    def _function(self, kind: str, name: str, params: Any) -> NamedFunction:
        if params == {} and (known := self._plain.get((kind, name))):
            return known
        written = name if params == {} else {"type": name, "params": params}
        function = self._find(kind, name)
        if function is None:
            return self._placeholder(kind, name, written)
        if not callable(function):
            self.tree.fail(f'"{name}" in {kind}= is {function!r}, which is not a function.')
        named = NamedFunction(name, _with_params(function, params), written, {name: function})
        return self._plain.setdefault((kind, name), named) if params == {} else named

    def actions(self, state: StateConfig, written: Any) -> list[NamedFunction]:
        return [self._action(state, action) for action in listed(written or ())]

    def _action(self, state: StateConfig, written: Any) -> NamedFunction:
        name, params = self._reference(written, f"an action of {state}")
        is_raise = name.removeprefix(RESERVED) == "raise" and isinstance(params, dict)
        if not is_raise or "event" not in params:
            return self._function("actions", name, params)
        event, payload = self._reference(params["event"], f"the event that {state} raises")
        # Exports save JavaScript as "{{...}}".
        if params.get("delay") is not None or event.startswith("{{"):
            return self._function("actions", "xstate.raise", params)
        return NamedFunction(
            f"raise {event}",
            lambda step: step.raise_event(event, payload or None),
            {"type": "xstate.raise", "params": {"event": params["event"]}},
        )

    def guard(self, state: StateConfig, written: Any) -> NamedFunction:
        name, params = self._reference(written, f"a guard of {state}")
        short = name.removeprefix(RESERVED)
        options = params if isinstance(params, dict) else {}
        operands = options.get("guards") or options.get("children") or options.get("guard")
        if short in _COMBINERS and operands:
            return self.combine(short, [self.guard(state, each) for each in listed(operands)])
        if short == "stateIn" and (value := options.get("stateValue") or options.get("state")):
            subject = f"{state} tests for"
            return self.state_in(self.tree.states_in(self.tree.root, value, subject))
        return self._function("guards", name, params)

    def combine(self, word: str, guards: list[NamedFunction]) -> NamedFunction:
        if len(guards) == 1 and word != "not":
            return guards[0]
        combiner = _COMBINERS[word]
        return NamedFunction(
            f"{word}({', '.join(guard.__name__ for guard in guards)})",
            lambda step: combiner(guard(step) for guard in guards),
            {"type": RESERVED + word, "params": {"guards": [guard.written for guard in guards]}},
            {name: function for guard in guards for name, function in guard.given.items()},
        )

    def state_in(self, states: list[StateConfig]) -> NamedFunction:
        return self.combine("and", [_is_in(state.path) for state in states])

    def delay(self, name: str) -> NamedFunction | At | Every:
        delay = self._find("delays", name)
        if delay is None:
            return self._placeholder("delays", name, name)
        if isinstance(delay, Every):
            try:
                as_period(delay.period)
            except (TypeError, ValueError) as error:
                self.tree.fail(f'the delay "{name}" cannot be used: {error}')
        if isinstance(delay, At | Every):
            return delay
        if callable(delay):
            return NamedFunction(name, delay, name, {name: delay})
        try:
            duration = as_timedelta(delay)
        except (TypeError, ValueError) as error:
            self.tree.fail(f'the delay "{name}" cannot be used: {error}')
        return NamedFunction(name, lambda step: duration, name, {name: delay})

    def service(self, name: str, given_input: Any) -> Invoke | Children:
        service = self._find("services", name)
        if service is None:
            # Fail in the input, on entry. If only the call failed, onError would hide the cause.
            return Invoke(
                self._placeholder("services", name),
                input=self._placeholder("services", name, given_input),
            )
        if isinstance(service, Children):
            if service.on_done:
                self.tree.fail(f'the service "{name}" has transitions. Put them in the config.')
            return service
        # XState calls a service once, and charts do their own retrying through onError.
        invoke = service if isinstance(service, Invoke) else Invoke(service, Retry(attempts=1))
        if invoke.on_done or invoke.on_error:
            self.tree.fail(f'the service "{name}" has transitions. Put them in the config.')
        if given_input is None or (given_input == {} and invoke.input is not None):
            return invoke
        return replace(invoke, input=deepcopy(given_input))


def _is_in(path: str) -> NamedFunction:
    value = ".".join(key.replace("\\", "\\\\") for key in path.split("."))
    written = {"type": "xstate.stateIn", "params": {"stateValue": value or {}}}
    return NamedFunction(f"in {path}", lambda step: step.matches(path), written)
