"""What a job stores in order to call the project's function, and the call that is made from it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django_statekit import tracing
from django_statekit.charts import limits
from django_statekit.charts.codecs import ANY_PAYLOAD
from django_statekit.charts.errors import Unstorable
from django_statekit.charts.machine import TRANSITION, BaseMachine
from django_statekit.charts.nodes import Listener
from django_statekit.charts.snapshot import InvocationState, Output, Result, Snapshot
from django_statekit.charts.storage import dump_context
from django_statekit.charts.values import decode, encode
from django_statekit.middleware import Call, Failed, Limit, Middleware, Outcome, Succeeded
from django_statekit.middleware.compose import flatten
from django_statekit.middleware.runner import (
    Canceller,
    Wait,
    arun_attempt,
    needs_no_thread,
    run_attempt,
    wait_on_new_loop,
)
from django_statekit.retry import Retry

from . import hooks
from .attempt_spans import attempt_span
from .phases import JobState, Kind


class Missing(Exception):
    """The chart no longer has what a job names."""


def invocation_data(
    machine: BaseMachine, name: str, started_with: InvocationState, snapshot: Snapshot
) -> dict[str, Any]:
    """Every attempt and the compensation get these arguments, even if the row is deleted."""
    return started_with._asdict() | {
        "context": dump_context(snapshot),
        "compensates": machine.chart.invocations[name].definition.compensate is not None,
    }


def output_data(machine: BaseMachine, result: Result) -> Iterator[tuple[Listener, dict[str, Any]]]:
    """One job's worth for each output of a step and each listener that hears it."""
    for output in result.outputs:
        for listener in machine.listeners_for(output.name):
            yield listener, listener_data(listener.output, output, result)


def listener_data(registered_for: str, output: Output, result: Result) -> dict[str, Any]:
    data = {
        "event": output.name,
        "payload": ANY_PAYLOAD.store(output.payload),
        "context": dump_context(result.snapshot),
    }
    return data if registered_for == output.name else data | {"wildcard": registered_for}


def transition_data(
    machine: BaseMachine, snapshot: Snapshot, event: str, stored_payload: Any, **step: Any
) -> Iterator[tuple[Listener, dict[str, Any]]]:
    """One job's worth for each listener of every step. The driver makes `call.entry` of `step`."""
    for listener in machine.listeners[TRANSITION].values():
        data = {"event": event, "payload": stored_payload, "context": dump_context(snapshot)}
        yield listener, data | {"wildcard": TRANSITION, "step": step}


@dataclass(frozen=True)
class JobFunction:
    machine: BaseMachine
    kind: str
    name: str
    fn: Callable[[Call], Any]
    retry: Retry
    timeout: timedelta
    middleware: Sequence[Middleware] = ()

    def next_call(self, job: JobState, now: datetime, **from_driver: Any) -> Call:
        """The driver gives the call's `key`, `instance`, `clock`, `is_cancelled` and `circuits`."""
        machine, data = self.machine, job.data
        compensating = self.kind == Kind.COMPENSATION
        if compensating or self.kind == Kind.INVOCATION or "step" in data:
            payload = machine.load_payload(data["event"], data["payload"])
        else:
            payload = decode(data["payload"])
        return Call(
            machine=machine.name,
            name=self.name,
            event=data["event"],
            context=machine.context_codec.load(data["context"]) if "context" in data else None,
            payload=payload,
            input=decode(data.get("input")),
            attempt=job.attempts + 1,
            deadline=now + self.timeout,
            result=decode(job.result.get("value")) if compensating else None,
            compensating=compensating,
            retry=self.retry,
            started_at=job.started_at or now,
            _trace=data.get(tracing.JOB_KEY),
            **from_driver,
        )

    def run(self, call: Call) -> Outcome:
        """One attempt, outside any lock. An invocation's result comes back in stored form."""
        return hooks.active.run(self, call) if hooks.active else self.attempt(call)

    def attempt(
        self, call: Call, wait: Wait = wait_on_new_loop, canceller: Canceller | None = None
    ) -> Outcome:
        with attempt_span(self.kind, call) as ended:
            return ended(self._stored(run_attempt(self.fn, call, self.middleware, wait, canceller)))

    @property
    def needs_no_thread(self) -> bool:
        return needs_no_thread(self.fn, self.middleware)

    async def arun(self, call: Call, canceller: Canceller) -> Outcome:
        """`attempt`, for a function that needs no thread."""
        with attempt_span(self.kind, call) as ended:
            return ended(self._stored(await arun_attempt(self.fn, call, canceller)))

    def _stored(self, outcome: Outcome) -> Outcome:
        if self.kind != Kind.INVOCATION or not isinstance(outcome, Succeeded):
            return outcome
        try:
            return Succeeded(encode(outcome.value, "The result", limits.PAYLOAD_SIZE))
        except Unstorable as error:
            # The call took effect, so it is not repeated, and its compensation is owed.
            return Failed(error, uncertain=True)


def limits_in(middleware: Sequence[Middleware]) -> dict[str, Limit]:
    return {layer.name: layer for layer in flatten(middleware) if isinstance(layer, Limit)}


def find_function(
    machine: BaseMachine, name: str, job: JobState, outer: Sequence[Middleware] = ()
) -> JobFunction:
    """For an invocation, compensation or output. `outer` is the project's own middleware."""
    if job.kind == Kind.OUTPUT:
        output = job.data.get("wildcard", job.data["event"])
        listener = machine.listeners.get(output, {}).get(name)
        if listener is None:
            raise Missing(f'The output "{output}" has no listener "{name}".')
        return JobFunction(
            machine,
            job.kind,
            name,
            listener.fn,
            listener.retry,
            listener.timeout,
            listener.middleware,
        )
    found = machine.chart.invocations.get(name)
    if found is None:
        raise Missing(f'The chart has no invocation "{name}".')
    invoke = found.definition
    fn = invoke.fn if job.kind == Kind.INVOCATION else invoke.compensate
    if fn is None:
        raise Missing(f'The invocation "{name}" has no compensation.')
    middleware = (*outer, *found.middleware)
    return JobFunction(machine, job.kind, found.label, fn, invoke.retry, found.timeout, middleware)
