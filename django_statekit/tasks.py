"""The two Celery tasks, and the sweep's entry in the beat schedule."""

from typing import Any

from celery import Celery, shared_task

from .conf import options
from .runtime import worker
from .runtime.databases import on_every_database
from .runtime.waking import RUN_TASK, SWEEP_TASK


@shared_task(name=RUN_TASK, ignore_result=True)
def run(db: str, lane: str | None = None, queue: str = "", due: float | None = None) -> None:
    if lane is None:
        worker.run_due(db)
    else:
        worker.run_woken(db, lane, queue, due)


@shared_task(name=SWEEP_TASK, ignore_result=True)
def sweep() -> None:
    on_every_database(worker.sweep)


def schedule_sweep(app: Celery) -> None:
    """Both of beat's schedulers read this. A project's own entry with the same name wins."""
    interval = int(options().SWEEP_INTERVAL)
    # Sweeps must not pile up in an outage. django-celery-beat reads only the second name.
    expiry = max(60, 6 * interval)
    publishing: dict[str, Any] = {"expires": expiry, "expire_seconds": expiry}
    if options().QUEUE:
        publishing["queue"] = options().QUEUE
    entry = {"task": SWEEP_TASK, "schedule": interval, "options": publishing}
    app.conf.beat_schedule.setdefault(SWEEP_TASK, entry)
