"""`statekit run`: a worker process that needs no broker."""

from collections.abc import Callable, Mapping

from django_statekit.db import clock

from .sweeps import housekeeping
from .worker_loops import POLL, Duty
from .worker_process import WorkerProcess


def watch(duties: Mapping[str, Duty], concurrency: int, is_stopping: Callable[[], bool]) -> None:
    """Returns once it has been stopped and the running jobs have ended."""
    process = WorkerProcess(concurrency)
    process.shared.look_ahead, process.shared.lingers = POLL, True

    def until_stopped() -> bool:
        process.do_chores(lambda db: housekeeping(db, clock.read(db)))
        return is_stopping()

    _serve(process, duties, is_stopping, until_stopped)


def run_until_quiet(db: str, duty: Duty, concurrency: int, is_stopping: Callable[[], bool]) -> int:
    """Run what is due, and what that makes due. Returns how many jobs were run."""
    process = WorkerProcess(concurrency)
    _serve(process, {db: duty}, is_stopping, lambda: is_stopping() or process.is_quiet())
    for error in process.errors():
        raise error
    return process.desks[db].jobs_run


def _serve(
    process: WorkerProcess,
    duties: Mapping[str, Duty],
    is_stopping: Callable[[], bool],
    until: Callable[[], bool],
) -> None:
    process.shared.may_start_calls = lambda: not is_stopping()
    with process.changed:
        process.assign(duties)
        process.supervise(until)
        process.finish()
        process.close()
