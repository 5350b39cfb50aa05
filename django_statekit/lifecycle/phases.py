"""What a job's state is made of, and the table of the ways in which it can change."""

from datetime import datetime
from enum import Enum, StrEnum
from typing import Any, NamedTuple


class Kind(StrEnum):
    TIMER = "timer"
    INVOCATION = "invocation"
    COMPENSATION = "compensation"  # an abandoned invocation becomes one
    OUTPUT = "output"
    MESSAGE = "message"
    JOIN = "join"  # waits for a row's children
    NOTICE = "notice"  # from a child, so that its parent's joins look again
    EVENT = "event"  # a deferred one whose step raised


class Effect(StrEnum):
    """What is known to have happened outside. An invocation's only moves down this list."""

    NONE = ""
    UNKNOWN = "unknown"  # an attempt was cut off, or raised an error that proves nothing
    LATE = "late"  # an attempt succeeded after losing its lease
    DONE = "done"  # an attempt succeeded in time
    REFUSED = "refused"  # only for a message: it reached its row, which refused it


class Phase(Enum):
    """A stored `(status, lane)`. Calls run outside any lock, and steps under the row's."""

    CALL_DUE = ("pending", "calls")
    WAITING = ("waiting", "calls")  # for an earlier output or message
    LIMITED = ("limited", "calls")  # in the line for a `Limit`, with no `due_at`
    CALL_PARKED = ("parked", "calls")  # the chart has no place for it
    RUNNING = ("running", "calls")  # has a token, and `due_at` is the end of its lease
    CALL_FAILED = ("failed", "calls")
    STEP_DUE = ("pending", "steps")  # a timer, or a call's outcome on its way to the row
    STEP_WAITING = ("waiting", "steps")  # a join with open children
    STEP_PARKED = ("parked", "steps")
    STEP_FAILED = ("failed", "steps")
    APPLIED = ("applied", "")
    ABANDONED = ("abandoned", "")
    DELETED = ("deleted", "")  # never stored


CALLABLE = frozenset({Phase.CALL_DUE, Phase.WAITING, Phase.LIMITED, Phase.CALL_PARKED})
STEPPABLE = frozenset({Phase.STEP_DUE, Phase.STEP_WAITING, Phase.STEP_PARKED})
FAILED = frozenset({Phase.CALL_FAILED, Phase.STEP_FAILED})
FINISHED = frozenset({Phase.APPLIED, Phase.ABANDONED, Phase.DELETED})
IDLE = CALLABLE | STEPPABLE | FAILED

# Each line is (move, from, to). The rules change a status or a lane through `move` alone.
TRANSITIONS = (
    # A call
    ("wait", CALLABLE, Phase.WAITING),
    ("limit", CALLABLE, Phase.LIMITED),
    ("release", {Phase.WAITING, Phase.LIMITED}, Phase.CALL_DUE),
    ("claim", CALLABLE, Phase.RUNNING),
    ("renew", {Phase.RUNNING}, Phase.RUNNING),
    ("back off", {Phase.RUNNING}, Phase.CALL_DUE),
    ("lose lease", {Phase.RUNNING}, Phase.CALL_DUE),
    # The end of an output or message
    ("deliver", {Phase.RUNNING}, Phase.DELETED),
    ("give up", {Phase.RUNNING, *CALLABLE}, Phase.CALL_FAILED),
    # The end of an invocation or compensation
    ("report", {Phase.RUNNING, *CALLABLE}, Phase.STEP_DUE),
    ("apply", STEPPABLE, Phase.APPLIED),
    ("leave failed", STEPPABLE, Phase.CALL_FAILED),
    ("compensate", {Phase.RUNNING, *IDLE, Phase.ABANDONED}, Phase.CALL_DUE),
    ("record", {Phase.RUNNING, *IDLE, Phase.ABANDONED}, Phase.STEP_DUE),
    ("close", {Phase.RUNNING, *IDLE, Phase.ABANDONED}, Phase.ABANDONED),
    # A step that a worker is about to run, or could not run because its row was busy
    ("take", STEPPABLE, Phase.STEP_DUE),
    ("hand back", STEPPABLE, Phase.STEP_DUE),
    # A join
    ("wait", STEPPABLE, Phase.STEP_WAITING),
    # Trouble in the job's step, or in getting its call ready
    ("put off", CALLABLE, Phase.CALL_DUE),
    ("put off", STEPPABLE, Phase.STEP_DUE),
    ("fail", CALLABLE, Phase.CALL_FAILED),
    ("fail", STEPPABLE, Phase.STEP_FAILED),
    ("park", CALLABLE, Phase.CALL_PARKED),
    ("park", STEPPABLE, Phase.STEP_PARKED),
    # An operator
    ("retry", {*CALLABLE, Phase.CALL_FAILED}, Phase.CALL_DUE),
    ("retry", {*STEPPABLE, Phase.STEP_FAILED}, Phase.STEP_DUE),
    ("delete", IDLE, Phase.DELETED),
)
_KEEP_STRIKES = frozenset({"limit", "release", "claim", "renew", "lose lease"})
_TARGETS = {(name, source): to for name, sources, to in TRANSITIONS for source in sources}


class JobState(NamedTuple):
    """The part of a job that changes. Each field is a column of the job table."""

    kind: str
    status: str
    lane: str
    due_at: datetime | None
    data: dict[str, Any]  # what to call it with, in stored form
    result: dict[str, Any]  # how its calls ended, in stored form
    attempts: int = 0
    step_failures: int = 0
    token: str = ""
    effect: str = Effect.NONE
    abandoned: bool = False  # its state has been left, so its outcome will never be applied
    unique_key: str | None = None
    last_error: str = ""
    started_at: datetime | None = None
    ready_at: datetime | None = None  # when a step fell due, once `due_at` is the end of a lease
    strikes: int | None = None  # how many workers in a row have had it and not reported back
    limit_key: str | None = None  # the bucket that it waits for, or that has released it

    @property
    def phase(self) -> Phase:
        return Phase((self.status, self.lane))


def new_state(kind: str, due: datetime, data: dict[str, Any]) -> JobState:
    status, lane = (Phase.STEP_DUE if kind in (Kind.TIMER, Kind.JOIN) else Phase.CALL_DUE).value
    return JobState(kind, status, lane, due, data, {})


def move(job: JobState, name: str, **changes: Any) -> JobState:
    """Take a transition from the table, and let go of what the new phase cannot hold."""
    target = _TARGETS.get((name, job.phase))
    if target is None:
        raise RuntimeError(f'A job in the phase {job.phase.name} cannot "{name}".')
    changes["status"], changes["lane"] = target.value
    changes = {"ready_at": None, "limit_key": None} | changes
    if name not in _KEEP_STRIKES:
        changes.setdefault("strikes", None)
    if target is not Phase.RUNNING:
        changes["token"] = ""
    if target in FAILED or target in FINISHED:
        changes.update(due_at=None, unique_key=None)
    return job._replace(**changes)
