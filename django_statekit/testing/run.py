"""One run of `explore`: real rows and the real worker, with a choice wherever orders can differ.

The worker's own round runs the jobs. While a call is slow, the run goes on inside that call, as
other processes would beside it.
"""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from inspect import iscoroutine
from typing import Any

from django.core.exceptions import FieldError, MultipleObjectsReturned, ObjectDoesNotExist
from django.db import DatabaseError
from django.db.models import Model

from django_statekit.charts import macrostep
from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.errors import EventRefused, Unstorable
from django_statekit.lifecycle.functions import JobFunction
from django_statekit.middleware import Call, Outcome, Postponed, Proceed, Succeeded
from django_statekit.models.handle import Handle
from django_statekit.retry import Permanent
from django_statekit.retry.errors import matches
from django_statekit.rows.bound_machine import machines_of
from django_statekit.tables import Job

from .fakes import Calls
from .payloads import Payloads
from .search import Chooser, Move, Situation
from .virtual_jobs import JobClock
from .watched_rows import WatchedJob, WatchedRow, WatchedRows

# A call that raises one of these has a bug. Any other error may be its service's.
_BUGS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    TypeError,
    Unstorable,
    DatabaseError,
    FieldError,
    MultipleObjectsReturned,
    ObjectDoesNotExist,
)
_SLOW_AT_ONCE = 2
_ROUNDS_TO_SETTLE = 100
_ROUNDS_IN_A_WAIT = 12  # Then the rest of the time passes at once, as in an outage.
_ATTEMPTS_TOLD_APART = 10

RUNS, DECLINED, UNREACHABLE = "runs", "is declined", "cannot connect"
LOST, SLOW_ANSWER, SLOW_REQUEST = "loses its answer", "has a slow answer", "has a slow request"
WORK, ARRIVE = Move("work"), Move("arrive")


@dataclass(frozen=True)
class Setup:
    make_row: Callable[[], Model]
    check: Callable[[Any], object] | None
    payloads: Payloads
    calls: Calls | None
    actors: Sequence[Any]
    steps: int
    start: datetime


@dataclass(frozen=True)
class RunFailure:
    what: str
    error: BaseException

    @property
    def identity(self) -> tuple[object, ...]:
        """The same for two runs that show the same fault."""
        frames = traceback.extract_tb(self.error.__traceback__)[-1:]
        return self.what, type(self.error), *((f.filename, f.lineno) for f in frames)


class Run(JobClock):
    def __init__(self, setup: Setup, chooser: Chooser) -> None:
        super().__init__(setup.start, False, (), setup.calls)
        self.setup = setup
        self.chooser = chooser
        self.watched = WatchedRows(self.jobs.databases, setup.start)
        self.moves: list[Move] = []
        self.story: list[str] = []
        self.failure: RunFailure | None = None
        self.has_checked = False
        self._slow: list[Move] = []
        self._refused: set[Move] = set()  # since anything last happened
        self._steps_left = setup.steps

    def play(self) -> None:
        with self.installed():
            with self.jobs.as_if_committed():
                instance = self.setup.make_row()
            _require_stored(instance)
            self.watched.add_own(instance)
            values = ", ".join(f'"{row.value}"' for row in self.watched.own)
            self._tell(f"{type(instance).__name__} starts in {values}")
            self._look_and_check()
            try:
                self._take_moves()
                self._settle()
            except Exception:
                # A failed query breaks the run's whole transaction, and so what comes after it.
                if not self.failure:
                    raise

    def _take_moves(self) -> None:
        while not self.failure:
            moves = self._possible_moves()
            move = self._choose(list(moves))
            if move is None or move == ARRIVE:
                return
            moves[move]()

    def _settle(self) -> None:
        """Let what is in hand end with no further trouble, so that the last moves are checked."""
        self._steps_left = 0
        for _ in range(_ROUNDS_TO_SETTLE):
            if self.failure or not any(job.has_work(self._now) for job in self.watched.jobs):
                return
            self._work()

    def _choose(self, moves: list[Move], usual: Move | None = None) -> Move | None:
        move = None
        if self._steps_left > 0 and not self.failure:
            move = self.chooser.choose(self._situation(), moves, usual)
        if move is None and not usual:
            self._steps_left = 0
        if move and move != usual:
            self.moves.append(move)
            self._steps_left -= 1
        return move or usual

    def _situation(self) -> Situation:
        own, jobs = self.watched.own, self.watched.jobs
        in_hand = [job for job in jobs if job.kind != Job.Kind.TIMER]
        calls = frozenset((job.kind, job.name, job.status, job.effect) for job in in_hand)
        values = tuple(row.value for row in own)
        outline: tuple[Any, ...] = (
            values,
            *(frozenset(row.deferred) for row in own),
            calls,
            *self._slow,
        )
        states = sorted((row.bound.label, row.value) for row in self.watched.rows.values())
        attempts = sorted((job.name, min(job.attempts, _ATTEMPTS_TOLD_APART)) for job in in_hand)
        is_back = any(row.visits[row.value] > 1 for row in own)
        configurations = (row.bound.machine.configurations.parse(row.value) for row in own)
        is_finished = all(each and each.done for each in configurations)
        return Situation(values, outline, (outline, *states, *attempts, is_back), is_finished)

    def _possible_moves(self) -> dict[Move, Callable[[], None]]:
        moves: dict[Move, Callable[[], None]] = {ARRIVE: lambda: None} if self._slow else {}
        for job in self.watched.jobs:
            is_running = job.status == Job.Status.RUNNING
            if job.due_at and job.due_at > self._now and (is_running or job.kind == Job.Kind.TIMER):
                moves[Move("wait", job.name, job.row)] = partial(self._wait, job)
            elif job.has_work(self._now):
                moves[WORK] = self._work
        for row in self.watched.rows.values():
            configuration = row.bound.machine.configurations.parse(row.value)
            if configuration is None:
                continue
            for event, payloads in self.setup.payloads.of(row.bound.machine).items():
                choices = configuration.choices_for(event)
                if not (choices or choices.is_deferred):
                    continue
                for number, payload in enumerate(payloads):
                    for place, actor in enumerate(self.setup.actors):
                        move = Move("send", event, row.name, (number, place))
                        if move not in self._refused:
                            moves[move] = partial(self._send, move, row, payload, actor)
        return moves

    def _send(self, move: Move, row: WatchedRow, payload: Any, actor: Any) -> None:
        if (instance := row.load()) is None:
            self._refused.add(move)  # It has been deleted.
            return
        payload = payload(instance) if callable(payload) else payload
        line = f'"{move.name}" is sent'
        line += "" if row is self.watched.own[0] else f" to {row.name}"
        line += "" if actor is SYSTEM else f" by {actor}"
        line += "" if payload is None else f" with {payload!r}"
        try:
            with self.jobs.as_if_committed():
                entry = Handle(row.bound, instance).send(move.name, payload, actor=actor)
        except EventRefused as refusal:
            self._tell(f"{line}, and refused ({refusal.code})", row)
            self._refused.add(move)
            self._steps_left += 1
        except Exception as error:
            self._tell(line, row)
            return self._fail("A step raised", error)
        else:
            self._tell(f"{line}, and deferred" if entry.deferred else line, row)
            self._refused.clear()
        self._look_and_check()
        return None

    def _work(self) -> None:
        self._round(self._next_due() or self._now)

    def _next_due(self) -> datetime | None:
        for job in self.watched.jobs:
            if job.status == Job.Status.PENDING and job.due_at and job.due_at <= self._now:
                return self._now  # The usual answer, which spares the worker's queries.
        return self.jobs.next_due()

    def _wait(self, job: WatchedJob) -> None:
        assert job.due_at
        for left in reversed(range(_ROUNDS_IN_A_WAIT)):
            soonest = self._next_due() if left else None
            self._round(min(soonest or job.due_at, job.due_at))
            if self.failure or self._now >= job.due_at or job not in self.watched.jobs:
                return

    def _round(self, at: datetime) -> None:
        if at > self._now:
            passed = timedelta(seconds=max(round((at - self._now).total_seconds()), 1))
            self._tell(f"Time passes ({passed})")
            self._now = at
        self._refused.clear()
        self.jobs.run_due()
        self._look_and_check()

    def run(self, function: JobFunction, call: Call) -> Outcome:
        """The worker has claimed a call. Choose how it goes."""
        if self.failure:
            return Postponed(timedelta(0))
        self._look()
        name = function.name
        if function.kind == Job.Kind.MESSAGE:
            name = f'The message "{call.event}"'
        elif function.kind == Job.Kind.COMPENSATION:
            name = f"The compensation of {name}"
        fates = [Move(fate, name) for fate in self._fates(function, call)]
        fate = self._choose(fates, fates[0]) or fates[0]
        name += f" (attempt {call.attempt})" if call.attempt > 1 else ""
        if fate.kind == SLOW_REQUEST:
            self._tell(f"{name} starts, and is held up on its way")
            self._meanwhile(fate)
        if self.failure:
            return Postponed(timedelta(0))
        outcome = super().run(_with_fate(function, fate.kind), call)
        self._tell(f"{name} {_ending(fate.kind, outcome)}")
        error = getattr(outcome, "error", None)
        if function.kind == Job.Kind.MESSAGE and error and not isinstance(error, Permanent):
            self._fail("A job raised", error)
        if fate.kind == SLOW_ANSWER:
            self.story[-1] += ", but its answer is slow"
            self._meanwhile(fate)
            self._tell(f"The answer of {name} arrives")
        return outcome

    def _fates(self, function: JobFunction, call: Call) -> list[str]:
        """Only an invocation may fail for good. No chart can make up for a refund that does."""
        fates = [RUNS]
        if function.kind == Job.Kind.INVOCATION:
            fates += [DECLINED, UNREACHABLE, LOST]
        elif function.kind != Job.Kind.MESSAGE and call.attempt == 1 < call.retry.attempts:
            fates += [LOST] if matches(call.retry.on, TimeoutError()) else []
        if len(self._slow) < _SLOW_AT_ONCE:
            fates += [SLOW_ANSWER] if function.kind == Job.Kind.INVOCATION else []
            fates += [SLOW_REQUEST]
        return fates

    def _meanwhile(self, fate: Move) -> None:
        self._slow.append(fate)
        self._refused.clear()
        self._look()
        self._take_moves()
        self._slow.pop()

    def step_raised(self, where: str, error: Exception) -> None:
        self._fail("A step raised", error)

    def _record(self, where: str, error: Exception, is_meant: bool) -> None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(frame.f_globals is vars(macrostep) for frame in frames):
            self._fail("A step raised", error)  # The call sent an event, as a webhook would.
        elif isinstance(error, _BUGS) and not (is_meant or isinstance(error, self._expected)):
            self._fail("A job raised", error)

    def _fail(self, what: str, error: BaseException) -> None:
        self.failure = self.failure or RunFailure(what, error)

    def _tell(self, line: str, subject: WatchedRow | None = None) -> None:
        self.story.append(line)
        self._subject = subject or self.watched.own[0]

    def _look(self) -> None:
        """Add the steps that have been taken to the story's last line."""
        for row, value in self.watched.look(self._now):
            is_plain = row is self._subject
            self.story[-1] += f' -> "{value}"' if is_plain else f' -> {row.name} "{value}"'

    def _look_and_check(self) -> None:
        if self.failure:
            return
        self._look()
        check, jobs = self.setup.check, self.watched.jobs
        if not check or self._slow or any(job.is_in_hand(self._now) for job in jobs):
            return
        if (instance := self.watched.own[0].load()) is None:
            return
        self.has_checked = True
        try:
            verdict = check(instance)
            if iscoroutine(verdict):
                verdict.close()
                raise TypeError("check= is async, so it did not run. Give a plain function.")
            if verdict is not None and not verdict:
                raise AssertionError(f"check returned {verdict!r}")
        except Exception as error:
            self._fail("The check failed", error)


def _require_stored(instance: Any) -> None:
    if not (isinstance(instance, Model) and machines_of(type(instance))) or instance._state.adding:
        raise TypeError(
            f"explore() needs a stored row with a StateField, but make_row returned {instance!r}. "
            "Give a function that creates one and returns it, such as Order.objects.create."
        )


def _with_fate(function: JobFunction, fate: str) -> JobFunction:
    """Trouble starts inside the middleware, as a service's would."""

    def never_reached(call: Call) -> None:
        raise Permanent("Declined.") if fate == DECLINED else ConnectionError("Cannot connect.")

    def lose_answer(call: Call, proceed: Proceed) -> None:
        proceed(call)
        raise _AnswerLost("The answer was lost.")

    if fate == LOST:
        return replace(function, middleware=(*function.middleware, lose_answer))
    return replace(function, fn=never_reached) if fate in (DECLINED, UNREACHABLE) else function


class _AnswerLost(TimeoutError):
    pass


def _ending(fate: str, outcome: Outcome) -> str:
    if isinstance(outcome, Postponed):
        return "is put off"
    if fate in (DECLINED, UNREACHABLE):
        return fate
    if isinstance(outcome, Succeeded):
        return "succeeds"
    if isinstance(outcome.error, _AnswerLost):
        return "takes effect, but loses its answer"
    return f"raises {type(outcome.error).__name__}"
