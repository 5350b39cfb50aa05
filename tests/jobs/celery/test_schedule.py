import sys

from django_statekit.tasks import schedule_sweep
from faults.processes import Process
from tests.processes.cluster import celery_app


def test_an_app_gets_the_sweep_beside_its_own_entries(settings):
    settings.STATEKIT = {"SWEEP_INTERVAL": 30}
    with celery_app(beat_schedule={"mine": {"task": "mine", "schedule": 1}}) as app:
        app.finalize()

        assert app.conf.beat_schedule.keys() == {"mine", "statekit.sweep"}
        assert app.conf.beat_schedule["statekit.sweep"] == {
            "task": "statekit.sweep",
            "schedule": 30,
            "options": {"expires": 180, "expire_seconds": 180},
        }
        assert {"statekit.run", "statekit.sweep"} <= app.tasks.keys()


def test_the_projects_own_entry_wins():
    own = {"task": "statekit.sweep", "schedule": 99}
    with celery_app(beat_schedule={"statekit.sweep": own}) as app:
        schedule_sweep(app)

        assert app.conf.beat_schedule["statekit.sweep"] == own


LATE_APP = """
import threading, django
from celery import Celery, current_app

django.setup()
app = Celery("made after setup")
threading.Thread(target=lambda: print("Threads use the app", current_app.main)).start()
"""


def test_an_app_made_after_django_starts_is_the_one_that_threads_use(tmp_path):
    env = {"DJANGO_SETTINGS_MODULE": "tests.processes.settings", "STATEKIT_TEST_SETTINGS": "{}"}
    output = Process([sys.executable, "-c", LATE_APP], tmp_path / "log", env).run()

    assert "Threads use the app made after setup" in output
