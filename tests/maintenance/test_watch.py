import signal
import time

import pytest
from django.db import connection

MODELS = """
import pathlib, time

def slow(call):
    pathlib.Path("called").touch()
    while not pathlib.Path("release").exists():
        time.sleep(0.02)

def ring(step):
    pathlib.Path(f"rang{step.instance.pk}").touch()

class Task(StateMachineMixin, models.Model):
    state = StateField(Machine("task", initial="new", states={
        "new": State(on={"call": "calling", "wait": "waiting"}),
        "calling": State(invoke=Invoke(slow, on_done="done", timeout=600)),
        "waiting": State(after={timedelta(seconds=0.1): To("done", do=ring)}),
        "done": Final(),
    }))
"""


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path.name} never appeared"
        time.sleep(0.02)


@pytest.fixture
def watcher(project):
    project.models(MODELS)
    project.manage("makemigrations")
    project.manage("migrate")
    with project.start("statekit", "run", "--watch") as process:
        try:
            assert "Watching" in process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_slow_call_delays_no_timer_and_may_finish_after_a_signal(project, watcher, number):
    project.python("Task.objects.create().send('call')")
    wait_for(project.folder / "called")
    project.python("Task.objects.create().send('wait')")
    wait_for(project.folder / "rang2")
    watcher.send_signal(number)
    (project.folder / "release").touch()
    assert (watcher.communicate()[0], watcher.returncode) == ("Stopped.\n", 0)
    said = project.python("""
        from django_statekit.jobs.sweeps import last_heartbeat
        print(Task.objects.filter(state="done").count(), bool(last_heartbeat("default")))
    """)
    assert said == "2 True"


def test_it_outlives_a_database_that_fails(project, watcher):
    project.python("Task.objects.create().send('wait')")
    wait_for(project.folder / "rang1")
    if connection.vendor == "sqlite":
        project.manage("migrate", "django_statekit", "zero")
    else:
        end_connections(project.database["NAME"])
    assert "Could not work on the database" in watcher.stdout.readline()
    project.manage("migrate")
    project.python("Task.objects.create().send('wait')")
    wait_for(project.folder / "rang2")


def end_connections(name):
    """As a restart would, but only for the database that this test made."""
    with connection._nodb_cursor() as cursor:
        if connection.vendor == "postgresql":
            sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
            cursor.execute(sql, [name])
            return
        sql = "SELECT id FROM information_schema.processlist WHERE db = %s ORDER BY id LIMIT 2"
        cursor.execute(sql, [name])
        for (number,) in cursor.fetchall():
            cursor.execute("KILL CONNECTION %s", [number])
