"""Running the rows' jobs on a virtual clock, with no broker."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, TypeAlias

from django.db import connections
from django.test.testcases import DatabaseOperationForbidden, TestCase

from django_statekit.db import clock
from django_statekit.db.transaction import callback_count, drop_callbacks
from django_statekit.executor.virtual_clock import VirtualClock
from django_statekit.jobs import inline_worker
from django_statekit.jobs.databases import candidate_databases, is_served
from django_statekit.lifecycle import hooks
from django_statekit.lifecycle.functions import JobFunction
from django_statekit.maintenance.fitting import fit_moved_rows
from django_statekit.middleware import Call, Failed, Outcome, Proceed, Retrying
from django_statekit.middleware.errors import original
from django_statekit.retry import GaveUp, Permanent, RetryAfter

from .fakes import Calls, check_calls, replaced

Expected: TypeAlias = type[Exception] | Collection[type[Exception]]


def may_use(db: str) -> bool:
    try:
        connections[db].cursor().close()
    except DatabaseOperationForbidden:
        return False
    return True


class TableJobs:
    """The jobs of every database that the test may use, as work for a virtual clock."""

    def __init__(self) -> None:
        self.databases = [db for db in candidate_databases() if may_use(db) and is_served(db)]
        self.migrated = self.databases

    def next_due(self) -> datetime | None:
        self.migrated = [db for db in self.migrated if fit_moved_rows(db)]  # as the sweep would
        times = map(inline_worker.next_due, self.databases)
        return min(filter(None, times), default=None)

    def run_due(self) -> None:
        for db in self.databases:
            with self.as_if_committed():
                inline_worker.run_round(db)

    @contextmanager
    def as_if_committed(self) -> Iterator[None]:
        """A test's transaction never commits, but a worker's would have."""
        with ExitStack() as stack:
            for db in self.databases:
                connection = connections[db]
                stack.callback(drop_callbacks, connection, keep=callback_count(connection))
                stack.enter_context(TestCase.captureOnCommitCallbacks(using=db, execute=True))
            yield


class JobClock(VirtualClock):
    """What `virtual_time` gives. `errors` has all that the jobs raised, oldest first."""

    def __init__(
        self, start: datetime | None, strict: bool, expected: Expected, calls: Calls | None
    ) -> None:
        outer = hooks.active.calls if isinstance(hooks.active, JobClock) else {}
        super().__init__(start or (clock.virtual and clock.virtual()))
        self.errors: list[Exception] = []
        self.calls: Calls = {**outer, **(calls or {})}
        self.jobs = TableJobs()
        self.attach(self.jobs)
        self._strict = strict
        self._expected = (Permanent, RetryAfter, *_error_classes(expected))
        self._unexpected: Exception | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        outer = clock.virtual, clock.advance_virtual, hooks.active
        clock.virtual, clock.advance_virtual, hooks.active = self.now, self.advance, self
        try:
            yield
        finally:
            clock.virtual, clock.advance_virtual, hooks.active = outer

    def advance(self, duration: timedelta | float, until: Callable[[], bool] = bool) -> None:
        try:
            super().advance(duration, lambda: self._unexpected is not None or until())
        finally:
            # Also ahead of a later error: a failed query breaks the test's whole transaction.
            self.raise_unexpected()

    def raise_unexpected(self) -> None:
        error, self._unexpected = self._unexpected, None
        if error is not None:
            raise error

    def run(self, function: JobFunction, call: Call) -> Outcome:
        named_by_fail_on: list[Exception | None] = []

        def watch(call: Call, proceed: Proceed) -> Any:
            try:
                return proceed(call)
            finally:
                named_by_fail_on.append(call._notes.permanent)

        fn, middleware = replaced(function.fn, self.calls), (watch, *function.middleware)
        outcome = replace(function, fn=fn, middleware=middleware).attempt(call)
        if isinstance(outcome, Retrying | Failed):
            error = original(outcome.error)
            has_run_out_of_time = isinstance(error, GaveUp) and not named_by_fail_on
            where = f'the {function.kind} "{function.name}" of "{call.machine}"'
            self._record(where, error, has_run_out_of_time or error in named_by_fail_on)
        return outcome

    def step_raised(self, where: str, error: Exception) -> None:
        self._record(where, error, is_meant=False)

    def _record(self, where: str, error: Exception, is_meant: bool) -> None:
        self.errors.append(error)
        is_meant = is_meant or isinstance(error, self._expected)
        if self._strict and not is_meant and self._unexpected is None:
            error.add_note(
                f"Raised by {where}. If the test means it to be, pass "
                f"expected=[{type(error).__name__}] to virtual_time()."
            )
            self._unexpected = error


def _error_classes(expected: Expected) -> tuple[type[Exception], ...]:
    listed = expected if isinstance(expected, list | tuple | set | frozenset) else [expected]
    classes = tuple(each for each in listed if isinstance(each, type))
    if len(classes) < len(listed) or not all(issubclass(each, Exception) for each in classes):
        raise TypeError(
            f"virtual_time(expected={expected!r}) cannot match errors. Give an Exception class, "
            "or a list of them."
        )
    return classes


@contextmanager
def virtual_time(
    start: datetime | None = None,
    *,
    strict: bool = False,
    expected: Expected = (),
    calls: Calls | None = None,
) -> Iterator[JobClock]:
    """Stop the machines' clock. `advance()` runs whatever falls due, in order, with no broker.

    With `strict`, it raises what a job raises, unless that is deliberate or `expected`. `calls`
    maps invoked functions, compensations and listeners to the functions to run in their place.
    """
    check_calls(calls or {})
    virtual = JobClock(start, strict, expected, calls)
    with virtual.installed():
        yield virtual
        virtual.raise_unexpected()  # A send fires overdue timers too.
