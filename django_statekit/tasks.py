"""The two Celery tasks, and the sweep's entry in the beat schedule."""

from typing import Any

from celery import Celery, shared_task
from celery._state import _get_active_apps, connect_on_app_finalize  # type: ignore[attr-defined]
from celery.signals import (
    beat_init,
    worker_init,
    worker_process_shutdown,
    worker_shutdown,
    worker_shutting_down,
)

from .conf import options
from .jobs import celery_worker, inline_worker, sweeps, wakeups
from .jobs.broker import RUN_TASK, SWEEP_TASK, routing
from .jobs.databases import on_every_database

# With no rate limit of their own, the tasks would take the project's default.
_UNLIMITED = "0/s"


@shared_task(name=RUN_TASK, ignore_result=True, rate_limit=_UNLIMITED)
def run(db: str, lane: str | None = None, queue: str = "", due: float | None = None) -> None:
    if lane is None:
        inline_worker.run_due(db)
    else:
        celery_worker.run_woken(db, lane, queue, due)


@shared_task(name=SWEEP_TASK, ignore_result=True, rate_limit=_UNLIMITED)
def sweep() -> None:
    wakeups.end_cool_off()
    is_published: dict[str, bool] = {}
    on_every_database(lambda db: is_published.setdefault(db, sweeps.sweep(db)))
    if unreached := [db for db in is_published if not is_published[db]]:
        celery_worker.run_unwoken(unreached)


def follow_celery_worker() -> None:
    worker_init.connect(celery_worker.on_worker_init)
    worker_shutting_down.connect(celery_worker.on_worker_shutting_down)
    worker_process_shutdown.connect(celery_worker.on_process_exit)
    worker_shutdown.connect(celery_worker.on_process_exit)


def schedule_sweep_everywhere() -> None:
    # Not `current_app`: before the project has made its app, asking for it makes a blank one the
    # default, which every other thread would then publish through.
    for app in list(_get_active_apps()):
        schedule_sweep(app)
    connect_on_app_finalize(schedule_sweep)
    beat_init.connect(_restore_sweep)


def _restore_sweep(sender: Any, **kwargs: Any) -> None:
    """The project may have replaced its whole schedule since the sweep was entered."""
    if SWEEP_TASK not in sender.app.conf.beat_schedule:
        schedule_sweep(sender.app)
        sender.scheduler.update_from_dict({SWEEP_TASK: sender.app.conf.beat_schedule[SWEEP_TASK]})


def schedule_sweep(app: Celery) -> None:
    """Both of beat's schedulers read this. A project's own entry with the same name wins."""
    interval = int(options().SWEEP_INTERVAL)
    # Sweeps must not pile up in an outage. django-celery-beat reads only the second name.
    expiry = max(60, 6 * interval)
    publishing = {"expires": expiry, "expire_seconds": expiry, **routing()}
    entry = {"task": SWEEP_TASK, "schedule": interval, "options": publishing}
    app.conf.beat_schedule.setdefault(SWEEP_TASK, entry)
