"""Running jobs as they fall due, with no broker."""

import threading
import time
from collections.abc import Iterable

from django.db import connections

from django_statekit.conf import options
from django_statekit.db import clock
from django_statekit.logs import log_error
from django_statekit.tables import Job

from .databases import is_served
from .worker import DueJobScan, next_due, record_heartbeat, report_backlog

_POLL = 0.2
_ERROR_PAUSE = 2.0


def watch(databases: Iterable[str], stop: threading.Event) -> None:
    """Returns once `stop` is set and the running jobs have ended.

    Each lane of each database has a thread, so neither a slow call nor a database that is down
    delays a timer.
    """
    threads = [
        threading.Thread(target=_serve, args=(db, lane, stop), name=f"{db} {lane}", daemon=True)
        for db in databases
        for lane in Job.Lane.values
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(_POLL)  # Signal handlers run between waits.


def _serve(db: str, lane: str, stop: threading.Event) -> None:
    served, pause, beat_at = False, 0.0, 0.0
    while not stop.wait(pause):
        try:
            served = served or is_served(db)
            if served and lane == Job.Lane.STEPS and time.monotonic() >= beat_at:
                record_heartbeat(db, clock.read(db))
                beat_at = time.monotonic() + options().SWEEP_INTERVAL
            pause = _run_once(db, lane, stop) if served else _ERROR_PAUSE
        except BaseException as error:  # Even a call's sys.exit() must not end the lane.
            log_error(f'Could not work on the database "{db}"', error)
            connections.close_all()
            served, pause = False, _ERROR_PAUSE
    connections.close_all()


def _run_once(db: str, lane: str, stop: threading.Event) -> float:
    """Returns how many seconds to wait before the next time."""
    now = clock.read(db)
    if lane == Job.Lane.STEPS:
        report_backlog(db, now)
    if DueJobScan(db, lane, should_stop=stop.is_set).run(now).done:
        # A call may have broken its connection to another database.
        for other in connections.all(initialized_only=True):
            if other.errors_occurred:
                other.close_if_unusable_or_obsolete()
        return 0
    due = next_due(db, lane)
    if due is None or due <= now:
        return _POLL  # Nothing is waiting, or its row is busy.
    return min((due - clock.estimate(db)).total_seconds(), _POLL)
