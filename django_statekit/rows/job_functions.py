"""From a stored job to the project's function, and the `Call` that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.db.models import Model

from django_statekit.charts.values import decode
from django_statekit.conf import options
from django_statekit.db import clock
from django_statekit.db.querysets import all_rows
from django_statekit.middleware import Call, Middleware
from django_statekit.retry import Retry
from django_statekit.tables import Job

from .bound_machine import BoundMachine
from .circuits import TableCircuitStore


class Missing(Exception):
    """The chart no longer has what a job names."""


@dataclass(frozen=True)
class JobFunction:
    bound: BoundMachine
    name: str
    fn: Callable[[Call], Any]
    retry: Retry
    timeout: timedelta
    middleware: Sequence[Middleware] = ()

    def call(
        self, db: str, job: Job, instance: Model | None, now: datetime, attempt: int = 1
    ) -> Call:
        machine, data = self.bound.machine, job.data
        invoked = job.kind in (Job.Kind.INVOCATION, Job.Kind.COMPENSATION)
        load_payload = partial(machine.load_payload, data["event"]) if invoked else decode
        return Call(
            machine=machine.name,
            name=self.name,
            instance=instance,
            context=machine.context_codec.load(data["context"]) if "context" in data else None,
            payload=load_payload(data["payload"]),
            input=decode(data.get("input")),
            attempt=attempt,
            key=job.id.hex,
            deadline=now + self.timeout,
            result=decode(job.result.get("value")) if job.abandoned else None,
            compensating=job.kind == Job.Kind.COMPENSATION,
            retry=self.retry,
            started_at=job.started_at or now,
            clock=partial(clock.estimate, db),
            is_cancelled=partial(_is_cancelled, db, self.bound, job),
            circuits=TableCircuitStore(db),
        )


def _is_cancelled(db: str, bound: BoundMachine, job: Job) -> bool:
    if job.kind != Job.Kind.INVOCATION:
        return False
    row = all_rows(bound.model, db).filter(pk=bound.key_from(job.object_id))
    data = row.values_list(bound.data_field.attname, flat=True).first() or {}
    return job.id.hex not in data.get("jobs", {}).values()


def invocation_callable(bound: BoundMachine, job: Job) -> JobFunction:
    """The function of an invocation, or of its compensation."""
    invocation = bound.machine.chart.invocations.get(job.name)
    if invocation is None:
        raise Missing(f'The chart has no invocation "{job.name}".')
    invoke = invocation.definition
    fn = invoke.fn if job.kind == Job.Kind.INVOCATION else invoke.compensate
    if fn is None:
        raise Missing(f'The invocation "{job.name}" has no compensation.')
    middleware = (*options().middleware, *invocation.middleware)
    return JobFunction(bound, invocation.label, fn, invoke.retry, invocation.timeout, middleware)


def listener_callable(bound: BoundMachine, job: Job) -> JobFunction:
    listener = bound.machine.listeners.get(job.data["event"], {}).get(job.name)
    if listener is None:
        raise Missing(f'The output "{job.data["event"]}" has no listener "{job.name}".')
    return JobFunction(bound, job.name, listener.fn, listener.retry, listener.timeout)
