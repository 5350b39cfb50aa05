"""Steps that run in order, and are undone in reverse if one fails."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Annotated, Any, NamedTuple
from uuid import uuid4

from pydantic import AfterValidator

from django_statekit.charts.adopt_and_force import FORCED
from django_statekit.charts.definition import (
    DEFAULT_RETRY,
    DEFAULT_TIMEOUT,
    BaseState,
    Event,
    Final,
    Invoke,
    State,
    To,
)
from django_statekit.charts.names import duration_name, plain
from django_statekit.charts.step import Refuse, Step
from django_statekit.lifecycle.hooks import Adapted
from django_statekit.lifecycle.steps import UndoneByChart
from django_statekit.machine import Machine
from django_statekit.middleware import Call, Middleware, Proceed
from django_statekit.retry import Retry

from ._options import BadOption, duration, function

_ENDINGS = ("completed", "failed", "compensation_failed")
_ANSWERS = ("success", "failure")


@dataclass(frozen=True)
class SagaStep:
    """`retry` and `timeout` replace the saga's, for both the action and the compensation.

    `wait` is how long to wait for a `success` or `failure` event after the action, if there is one.
    `wait_compensated` is how long to wait for a `compensated` event after the compensation.
    """

    name: str
    action: Callable[[Call], Any] | None = None
    compensation: Callable[[Call], Any] | None = None
    _: KW_ONLY
    retry: Retry | None = None
    timeout: timedelta | float | None = None
    wait: timedelta | float | None = None
    wait_compensated: timedelta | float | None = None


@dataclass
class SagaContext:
    id: str = ""
    payload: Any = None
    results: dict[str, Any] = field(default_factory=dict)
    compensated: list[str] = field(default_factory=list)
    failed_step: str | None = None
    error: Any = None
    compensation_error: Any = None
    answers: dict[str, Any] = field(default_factory=dict)  # the payload of each step's `success`
    keys: dict[str, int] = field(default_factory=dict)  # how many keys each step has had
    undoing: list[str] = field(
        default_factory=list
    )  # steps whose key a compensation has been given


class _CallOptions(NamedTuple):
    retry: Retry
    timeout: timedelta
    middleware: Sequence[Middleware]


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
    for index, part in enumerate(parts):
        following = [*names, "completed"][index + 1]
        limit = duration("saga", "timeout", timeout if part.timeout is None else part.timeout)
        options = _CallOptions(part.retry or retry, limit, middleware)
        # An answer may come before its step is ready for it.
        is_awaited = [later.wait is not None for later in parts[index:]]
        if part.action:
            after_call = following if part.wait is None else _waiting_state(part)
            state = _action_state(part, part.action, options, after_call, unwind)
            states[part.name] = replace(state, defer=_ANSWERS if any(is_awaited) else ())
        if part.wait is not None:
            state = _answer_state(part, part.wait, following, unwind)
            states[_waiting_state(part)] = replace(
                state, defer=_ANSWERS if any(is_awaited[1:]) else ()
            )
        if part.compensation:
            states |= _compensation_states(part, part.compensation, options, unwind)
            unwind = _undo_state(part)
    states |= dict.fromkeys(_ENDINGS, Final())
    return Machine(name, initial="idle", context=SagaContext, events=_events(parts), states=states)


def _events(parts: Sequence[SagaStep]) -> dict[str, Event]:
    """If several steps wait for an event, a repeat of one's answer must not pass for another's."""
    answered = [part.name for part in parts if part.wait is not None]
    confirmed = [part.name for part in parts if part.wait_compensated is not None]
    waiting = dict.fromkeys(_ANSWERS, answered) | {"compensated": confirmed}
    return {
        event: Event(payload=Annotated[Any, AfterValidator(partial(_naming_a_step, names))])
        for event, names in waiting.items()
        if len(names) > 1
    }


def _naming_a_step(names: Sequence[str], payload: Any) -> Any:
    if not (isinstance(payload, dict) and payload.get("step") in names):
        raise ValueError(f'Several steps wait for this event. Set "step" to one of {names}.')
    return payload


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
        if part.action is not None or part.wait is None:
            function("saga", f"steps: the action of {part.name}", part.action)
        if part.compensation is not None or part.wait_compensated is not None:
            function("saga", f"steps: the compensation of {part.name}", part.compensation)
        states = [part.name, _undo_state(part)]
        if part.action and part.wait is not None:
            states.append(_waiting_state(part))
        if part.wait_compensated is not None:
            states.append(_confirming_state(part))
        for state in states:
            if state in taken:
                advice = f'The saga already has a state "{state}". Rename the step.'
                raise BadOption("saga", "steps", [part.name], advice)
            taken.add(state)
        parts.append(part)
    return parts


def _undo_state(part: SagaStep) -> str:
    return f"compensating_{part.name}"


def _waiting_state(part: SagaStep) -> str:
    return f"awaiting_{part.name}" if part.action else part.name


def _confirming_state(part: SagaStep) -> str:
    return f"awaiting_compensated_{part.name}"


def begin(step: Step) -> None:
    step.context = SagaContext(uuid4().hex, step.payload)


def _for_step(call: Call, name: str, result: Any = None) -> Call:
    """A compensation has its action's key, so that it can find an effect with no known result."""
    context, number = call.context, call.context.keys.get(name, 1)
    saga_id = context.id if number == 1 else f"{context.id}.{number}"
    key = f"{saga_id}-{name}" if context.id else call.key
    return replace(call, key=key, payload=context.payload, result=result)


def _stands(context: SagaContext, name: str) -> bool:
    """Whether the step has taken effect, and nothing has set out to undo it."""
    return name in context.results and name not in (*context.undoing, *context.compensated)


def _choose_key(part: SagaStep, step: Step) -> None:
    """A step that runs again keeps its key, unless what was done under it is being undone.

    This is the call's `input`, since `force` runs no entry action.
    """
    context, name = step.context, part.name
    # A saga that 0.1.0 began has no record of its keys.
    is_unrecorded = step.event == FORCED and not context.keys
    has_run = is_unrecorded or name in (*context.keys, *context.undoing, *context.compensated)
    context.keys.setdefault(name, 1)
    if has_run and part.compensation and not _stands(context, name):
        context.keys[name] += 1
        context.results.pop(name, None)
        context.undoing = [other for other in context.undoing if other != name]
        context.compensated = [other for other in context.compensated if other != name]


def _wrap_result(call: Call, proceed: Proceed) -> dict[str, Any]:
    """Wraps the result, to tell an action that returned None from one that never returned."""
    return {"result": proceed(call)}


def _action_state(
    part: SagaStep,
    action: Callable[[Call], Any],
    options: _CallOptions,
    following: str,
    unwind: str,
) -> State:
    def act(call: Call, proceed: Proceed) -> Any:
        return proceed(_for_step(call, part.name))

    def undo_outside_chart(call: Call, proceed: Proceed) -> Any:
        """For an attempt that ends after the chart has compensated, or a step left by force."""
        if _stands(call.context, part.name):
            return None  # It only repeated a finished step, under the same key.
        return proceed(_for_step(call, part.name, call.result and call.result["result"]))

    def outcome_unknown(step: Step) -> bool:
        return bool(step.payload.get("uncertain")) or _stands(step.context, part.name)

    def keep_result(step: Step) -> None:
        step.context.results[part.name] = (step.payload or {}).get("result")

    def keep_error(step: Step) -> None:
        step.context.failed_step, step.context.error = part.name, step.payload

    on_error = [To(unwind, do=keep_error)]
    if part.compensation:
        on_error.insert(0, To(_undo_state(part), guard=outcome_unknown, do=keep_error))
    invoke = UndoneByChart(
        Adapted(action, act),
        options.retry,
        options.timeout,
        name=part.name,
        input=partial(_choose_key, part),
        on_done=To(following, do=keep_result),
        on_error=on_error,
        compensate=Adapted(part.compensation, undo_outside_chart) if part.compensation else None,
        middleware=(_wrap_result, *options.middleware),
    )
    return State(invoke=invoke)


def _answer_guard(part: SagaStep) -> Callable[[Step], object]:
    def is_for_this_step(step: Step) -> bool | Refuse:
        named = step.payload.get("step", part.name) if isinstance(step.payload, dict) else part.name
        return named == part.name or Refuse(f'The saga is waiting for the step "{part.name}".')

    return is_for_this_step


def _timeout_error(event: str, wait: timedelta) -> dict[str, Any]:
    message = f'No "{event}" came within {duration_name(wait)}.'
    return {"type": "TimeoutError", "message": message, "uncertain": True}


def _answer_state(part: SagaStep, wait: timedelta | float, following: str, unwind: str) -> State:
    limit, guard = duration("saga", "wait", wait), _answer_guard(part)

    def keep_answer(step: Step) -> None:
        step.context.answers[part.name] = step.payload

    def keep_failure(step: Step) -> None:
        step.context.results.pop(part.name, None)
        step.context.failed_step, step.context.error = part.name, step.payload

    def keep_timeout(step: Step) -> None:
        step.context.failed_step, step.context.error = part.name, _timeout_error("success", limit)

    return State(
        on={
            "success": To(following, guard, keep_answer),
            "failure": To(unwind, guard, keep_failure),
        },
        # Silence proves nothing, so this step is undone too.
        after={limit: To(_undo_state(part) if part.compensation else unwind, do=keep_timeout)},
    )


def _drop_result(call: Call, proceed: Proceed) -> None:
    """What a compensation returns is not kept, so it need not be storable."""
    proceed(call)


def _compensation_states(
    part: SagaStep, compensation: Callable[[Call], Any], options: _CallOptions, unwind: str
) -> dict[str, State]:
    def undo(call: Call, proceed: Proceed) -> Any:
        return proceed(_for_step(call, part.name, call.context.results.get(part.name)))

    def mark_undoing(step: Step) -> None:
        if part.name not in step.context.undoing:
            step.context.undoing.append(part.name)

    def mark_undone(step: Step) -> None:
        step.context.compensated.append(part.name)
        step.context.compensation_error = None

    def keep_error(step: Step) -> None:
        step.context.compensation_error = step.payload

    invoke = Invoke(
        Adapted(compensation, undo),
        options.retry,
        options.timeout,
        name=f"undo {part.name}",
        input=mark_undoing,
        on_done=To(unwind, do=mark_undone),
        on_error=To("compensation_failed", do=keep_error),
        middleware=(_drop_result, *options.middleware),
    )
    if part.wait_compensated is None:
        return {_undo_state(part): State(invoke=invoke)}
    limit = duration("saga", "wait_compensated", part.wait_compensated)

    def keep_timeout(step: Step) -> None:
        step.context.compensation_error = _timeout_error("compensated", limit)

    invoke = replace(invoke, on_done=_confirming_state(part))
    return {
        _undo_state(part): State(invoke=invoke, defer="compensated"),
        _confirming_state(part): State(
            on={"compensated": To(unwind, _answer_guard(part), mark_undone)},
            after={limit: To("compensation_failed", do=keep_timeout)},
        ),
    }
