"""A span for each step: opened ahead of its guards, and filled in by its write."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from django_statekit import tracing
from django_statekit.charts import adopt_and_force
from django_statekit.charts.errors import EventRefused, Stranded
from django_statekit.charts.machine import CREATED, DROPPED
from django_statekit.charts.nodes import INTERNAL
from django_statekit.tables import Entry, Job

from .bound_machine import BoundMachine
from .locked_row import LastStepUndone, LockedRow

# These can come ahead of the step that a span was opened for.
_FITTING = frozenset({CREATED, adopt_and_force.ADOPTED, adopt_and_force.SETTLED})
_WAITING_KINDS = (Job.Kind.TIMER, Job.Kind.JOIN, Job.Kind.EVENT)
_UNTRACED = nullcontext()


def event_label(bound: BoundMachine, event: str) -> str:
    """A wildcard takes names without limit, but a metric's labels and span names must be few."""
    return event if event in bound.machine.events or event.startswith(INTERNAL) else "*"


def step_span(
    row: LockedRow, bound: BoundMachine, event: str | None = None, job: Job | None = None
) -> AbstractContextManager[tracing.Span | None]:
    """Give the event, or the job that causes the step."""
    return _step_span(row, bound, event, job) if row.writes.is_traced else _UNTRACED


@contextmanager
def _step_span(
    row: LockedRow, bound: BoundMachine, event: str | None, job: Job | None = None
) -> Iterator[tracing.Span]:
    machine, stored, linked = bound.machine, None, False
    attributes = {
        "machine": machine.name,
        "field": bound.label,
        "row": str(row.key),
        "source": vars(row.instance).get(bound.field.attname),
    }
    if job:
        stored = job.data.get(tracing.JOB_KEY)
        linked = job.kind in _WAITING_KINDS and tracing.is_far(stored, job.due_since or row.now)
        attributes |= {"job.kind": str(job.kind), "job.id": job.id.hex}
        if timer := machine.chart.timers.get(job.name):
            event = timer.event
    name = f"{machine.name} {event_label(bound, event) if event else attributes['job.kind']}"
    outer = row.open_span
    with tracing.span(name, attributes | {"event": event}, stored, linked=linked) as span:
        row.open_span = span
        try:
            yield span
        except Exception as error:
            _note_error(span, error.error if isinstance(error, LastStepUndone) else error)
            raise
        finally:
            row.open_span = outer
        span.outcome = span.outcome or "unchanged"


def _note_error(span: tracing.Span, error: Exception) -> None:
    if span.has_written or isinstance(error, Stranded) or not isinstance(error, EventRefused):
        span.fail("failed", error)
    else:
        span.outcome = "refused"
        span.set(refusal=error.code)
    span.has_written = False


def traced_write(
    row: LockedRow, bound: BoundMachine, event: str, write: Callable[[], Entry]
) -> Entry:
    span = row.open_span
    if span is None or span.has_written or event in _FITTING:
        with _step_span(row, bound, event) as own:
            return _write(own, bound, write)
    return _write(span, bound, write)


def _write(span: tracing.Span, bound: BoundMachine, write: Callable[[], Entry]) -> Entry:
    span.has_written = True
    entry = write()
    span.inner.update_name(f"{bound.machine.name} {event_label(bound, entry.event)}")
    span.set(event=entry.event, source=entry.source, target=entry.target, version=entry.version)
    if entry.event == DROPPED:
        span.outcome = "dropped"
    else:
        span.outcome = "deferred" if entry.deferred else "applied"
    return entry
