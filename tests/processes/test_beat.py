"""These need no server: they use the broker that keeps its messages in a folder."""

import sys

import pytest

from faults.processes import Process, wait_until

from .cluster import APP, Cluster, committed, losing_messages
from .models import QUEUE
from .rows import arm, events, is_in, start

pytestmark = committed


@pytest.fixture(scope="module")
def cluster(django_db_setup, tmp_path_factory):
    folder, own = tmp_path_factory.mktemp("beat"), {"QUEUE": QUEUE}
    with Cluster(
        "filesystem", folder, statekit=own, task_default_queue=f"{QUEUE}-unserved"
    ) as cluster:
        cluster.start_workers(a=QUEUE)
        yield cluster


def test_the_filesystem_broker_carries_timers_and_calls(cluster):
    ticket, errand = arm(0.3), start("succeed")

    wait_until(is_in("expired", ticket), "the timer")
    wait_until(is_in("done", errand), "the call")
    assert events(ticket) == ["wait", "after"]


def assert_recovers_a_lost_timer(cluster, beat):
    # Sweeps left by an earlier beat must not do this one's work.
    wait_until(lambda: not list(cluster.folder.glob("broker/*.msg")), "an empty queue")
    wait_until(cluster.is_idle, "an idle worker")
    with losing_messages():
        ticket = arm(0.3)

    with beat:
        beat.wait_for(is_in("expired", ticket), "the sweep")

    assert events(ticket) == ["wait", "after"]


@pytest.mark.parametrize("app", [APP, "tests.processes.replacing_app"])
def test_plain_beat_runs_the_sweep(cluster, app):
    assert_recovers_a_lost_timer(cluster, cluster.beat(app=app))


def test_the_database_scheduler_runs_the_sweep(cluster, tmp_path):
    pytest.importorskip("django_celery_beat")
    # Beat reads only its own tables, so they need not be in the test's database.
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "beat.sqlite3")}
    settings = {
        "INSTALLED_APPS": ["django_celery_beat", "django_statekit"],
        "DATABASES": {"default": database},
    }
    migrate = [sys.executable, "-m", "django", "migrate", "django_celery_beat"]
    Process(migrate, tmp_path / "migrate.log", cluster.env(**settings)).run()

    scheduler = "django_celery_beat.schedulers:DatabaseScheduler"
    assert_recovers_a_lost_timer(cluster, cluster.beat("-S", scheduler, **settings))
