"""`explore`: looking for an order of events, timers and calls that breaks a rule."""

import logging
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import Any, TypeVar

from django.db import transaction
from django.db.models import Model

from django_statekit.charts.definition import SYSTEM
from django_statekit.db import clock
from django_statekit.jobs.databases import own_databases

from .coverage import Coverage, Unreached
from .fakes import Calls, check_calls
from .payloads import Payloads
from .run import Run, Setup
from .search import Chooser, Move, Script, Search, shrink
from .virtual_jobs import may_use

M = TypeVar("M", bound=Model)


def explore(
    make_row: Callable[[], M],
    check: Callable[[M], object] | None = None,
    payloads: Mapping[Any, Sequence[Any]] | None = None,
    calls: Calls | None = None,
    reset: Callable[[], object] | None = None,
    actors: Sequence[Any] = (SYSTEM,),
    *,
    runs: int = 100,
    steps: int = 30,
    seed: int = 0,
) -> Unreached:
    """Play events, time and troubled calls on new rows, in many orders. Each run is rolled back.

    If `check(row)` fails while nothing is in hand, or a step raises, this raises an
    `AssertionError` with a short story of how. Otherwise it returns what no run reached.
    """
    __tracebackhide__ = True
    _check_options(make_row, actors, runs, steps)
    check_calls(calls or {})
    start = clock.virtual() if clock.virtual else datetime.now(UTC)
    setup = Setup(make_row, check, Payloads(payloads or {}), calls, list(actors), steps, start)

    def play(chooser: Chooser) -> Run:
        if reset:
            reset()
        run = Run(setup, chooser)
        with _rolled_back(), _seeded(seed):
            run.play()
        return run

    coverage, search = Coverage(), Search(seed)
    with coverage.recording(), _without_logs():
        first = play(Script(()))
        machines = [row.bound for row in first.watched.own]
        setup.payloads.check(machines)
        run, has_checked = first, first.has_checked
        for _ in range(runs):
            if run.failure:
                break
            search.start_run()
            run = play(search)
            has_checked |= run.has_checked
        if run.failure:
            has_leak = not first.failure and play(Script(())).failure
            shortest = None if has_leak else _shortest(run, play)
            raise _report(shortest or run, is_repeatable=bool(shortest))
    if check and not has_checked:
        raise AssertionError(
            "explore() never ran the check, since a call was in hand at every moment of every "
            "run. Explore a chart that comes to rest, or assert in a fake that calls= names."
        )
    return coverage.unreached(machines, setup.payloads.is_lacking)


def _check_options(make_row: Any, actors: Any, runs: int, steps: int) -> None:
    if not callable(make_row):
        raise TypeError(
            f"explore() needs a new row for each run, not {make_row!r}. Give a function that "
            "creates one, such as Order.objects.create."
        )
    if isinstance(actors, str) or not hasattr(actors, "__len__") or not len(actors):
        raise TypeError(f"explore(actors={actors!r}) cannot send. Give a list of one or more.")
    for name, value in {"runs": runs, "steps": steps}.items():
        if type(value) is not int or value < 1:
            raise ValueError(f"explore({name}={value!r}) cannot run. Give a number from 1 up.")


@contextmanager
def _rolled_back() -> Iterator[None]:
    """Actions and calls also write to databases that hold no machine."""
    with ExitStack() as stack:
        for db in filter(may_use, own_databases()):
            stack.enter_context(transaction.atomic(using=db))
            stack.callback(transaction.set_rollback, True, using=db)
        yield


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Retries wait for random times, which decide their races with timers."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def _without_logs() -> Iterator[None]:
    """Thousands of lines about failures that were made on purpose would bury the story."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(level)


def _shortest(failed: Run, play: Callable[[Chooser], Run]) -> Run | None:
    """None if the same moves do not fail in the same way again."""
    assert failed.failure
    identity, found = failed.failure.identity, []

    def still_fails(moves: list[Move]) -> bool:
        run = play(Script(moves))
        if is_same := bool(run.failure and run.failure.identity == identity):
            found.append(run)
        return is_same

    if not still_fails(failed.moves):
        return None
    shrink(failed.moves, still_fails)
    return min(reversed(found), key=lambda run: len(run.story))


def _report(run: Run, is_repeatable: bool) -> AssertionError:
    assert run.failure
    error = run.failure.error
    summary = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    lines = [f"{run.failure.what} after this:"]
    lines += [f"{number:4}. {line}" for number, line in enumerate(run.story, 1)]
    lines.append(summary)
    if not is_repeatable:
        lines.append(
            "A run does not play the same way twice, so this story may be incomplete. If a fake "
            "or the check keeps anything outside the database, pass reset= to clear it."
        )
    report = AssertionError("\n".join(lines))
    report.__cause__ = error
    return report
