"""Steps that run in order, and are undone in reverse if one fails."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from typing import Any
from uuid import uuid4

from django_statekit.charts.definition import (
    DEFAULT_RETRY,
    DEFAULT_TIMEOUT,
    BaseState,
    Final,
    Invoke,
    State,
    To,
)
from django_statekit.charts.names import plain
from django_statekit.charts.step import Step
from django_statekit.lifecycle.steps import UndoneByChart
from django_statekit.machine import Machine
from django_statekit.middleware import Call, Middleware, Proceed
from django_statekit.retry import Retry

from ._options import BadOption, duration, function

_ENDINGS = ("completed", "failed", "compensation_failed")


@dataclass(frozen=True)
class SagaStep:
    """`retry` and `timeout` replace the saga's, for both the action and the compensation."""

    name: str
    action: Callable[[Call], Any]
    compensation: Callable[[Call], Any] | None = None
    _: KW_ONLY
    retry: Retry | None = None
    timeout: timedelta | float | None = None


@dataclass
class SagaContext:
    id: str = ""
    payload: Any = None
    results: dict[str, Any] = field(default_factory=dict)
    compensated: list[str] = field(default_factory=list)
    failed_step: str | None = None
    error: Any = None
    compensation_error: Any = None


def saga(
    steps: Sequence[SagaStep | Sequence[Any]] | Mapping[str, Any],
    *,
    retry: Retry = DEFAULT_RETRY,
    timeout: timedelta | float = DEFAULT_TIMEOUT,
    middleware: Sequence[Middleware] = (),
    name: str = "saga",
) -> Machine:
    """Each step is a `SagaStep` or a `(name, action, compensation)` tuple."""
    parts = _read_steps(steps)
    names = [part.name for part in parts]
    states: dict[str, BaseState] = {"idle": State(on={"start": To(names[0], do=begin)})}
    unwind = "failed"
    for part, following in zip(parts, [*names[1:], "completed"], strict=True):
        limit = duration("saga", "timeout", timeout if part.timeout is None else part.timeout)
        shared = Invoke(part.action, part.retry or retry, limit, middleware=middleware)
        states[part.name] = _action_state(part, shared, following, unwind)
        if part.compensation:
            states[_undo_state(part)] = _compensation_state(part, part.compensation, shared, unwind)
            unwind = _undo_state(part)
    states |= dict.fromkeys(_ENDINGS, Final())
    return Machine(name, initial="idle", context=SagaContext, states=states)


def _read_steps(steps: Any) -> list[SagaStep]:
    shape = "Give a list of (name, action, compensation) tuples or SagaStep objects."
    if isinstance(steps, Mapping):
        steps = [(n, *(f if isinstance(f, list | tuple) else [f])) for n, f in steps.items()]
    if not isinstance(steps, list | tuple) or not steps:
        raise BadOption("saga", "steps", steps, shape)
    parts, taken = [], {"idle", *_ENDINGS}
    for given in steps:
        part = SagaStep(*given) if isinstance(given, list | tuple) and 1 < len(given) < 4 else given
        if not isinstance(part, SagaStep) or not isinstance(plain(part.name), str):
            raise BadOption("saga", "steps", [given], shape)
        part = replace(part, name=plain(part.name))
        function("saga", f"steps: the action of {part.name}", part.action)
        if part.compensation is not None:
            function("saga", f"steps: the compensation of {part.name}", part.compensation)
        for state in (part.name, _undo_state(part)):
            if state in taken:
                advice = f'The saga already has a state "{state}". Rename the step.'
                raise BadOption("saga", "steps", [part.name], advice)
            taken.add(state)
        parts.append(part)
    return parts


def _undo_state(part: SagaStep) -> str:
    return f"compensating_{part.name}"


def begin(step: Step) -> None:
    step.context = SagaContext(uuid4().hex, step.payload)


def outcome_unknown(step: Step) -> bool:
    return bool(step.payload.get("uncertain"))


def _for_step(call: Call, name: str, result: Any = None) -> Call:
    """A compensation has its action's key, so that it can find an effect with no known result."""
    key = f"{call.context.id}-{name}" if call.context.id else call.key
    return replace(call, key=key, payload=call.context.payload, result=result)


def _wrap_result(call: Call, proceed: Proceed) -> dict[str, Any]:
    """Wraps the result, to tell an action that returned None from one that never returned."""
    return {"result": proceed(call)}


def _action_state(part: SagaStep, shared: Invoke, following: str, unwind: str) -> State:
    def act(call: Call) -> Any:
        return part.action(_for_step(call, part.name))

    def undo_outside_chart(call: Call) -> Any:
        """For an attempt that ends after the chart has compensated, or a step left by force."""
        assert part.compensation
        return part.compensation(_for_step(call, part.name, call.result and call.result["result"]))

    def keep_result(step: Step) -> None:
        step.context.results[part.name] = (step.payload or {}).get("result")

    def keep_error(step: Step) -> None:
        step.context.failed_step, step.context.error = part.name, step.payload

    on_error = [To(unwind, do=keep_error)]
    if part.compensation:
        on_error.insert(0, To(_undo_state(part), guard=outcome_unknown, do=keep_error))
    invoke = UndoneByChart(
        act,
        shared.retry,
        shared.timeout,
        name=part.name,
        on_done=To(following, do=keep_result),
        on_error=on_error,
        compensate=undo_outside_chart if part.compensation else None,
        middleware=(_wrap_result, *shared.middleware),
    )
    return State(invoke=invoke)


def _drop_result(call: Call, proceed: Proceed) -> None:
    """What a compensation returns is not kept, so it need not be storable."""
    proceed(call)


def _compensation_state(
    part: SagaStep, compensation: Callable[[Call], Any], shared: Invoke, unwind: str
) -> State:
    def undo(call: Call) -> Any:
        return compensation(_for_step(call, part.name, call.context.results.get(part.name)))

    def mark_undone(step: Step) -> None:
        step.context.compensated.append(part.name)
        step.context.compensation_error = None

    def keep_error(step: Step) -> None:
        step.context.compensation_error = step.payload

    invoke = replace(
        shared,
        fn=undo,
        name=f"undo {part.name}",
        on_done=To(unwind, do=mark_undone),
        on_error=To("compensation_failed", do=keep_error),
        middleware=(_drop_result, *shared.middleware),
    )
    return State(invoke=invoke)
