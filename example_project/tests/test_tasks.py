from itertools import pairwise

import pytest
from django.core.management import call_command
from django.db import connection

from tasks.models import Task


def test_the_migration_adopts_rows_as_they_are(transactional_db):
    call_command("migrate", "tasks", "0001", verbosity=0)
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO task (id, state) VALUES ('old', 'Error')")
    call_command("migrate", "tasks", verbosity=0)
    task = Task.objects.get()
    assert (task.state, task.state_data) == ("Error", None)
    task.send("Ready")
    assert Task.objects.get().state == "Running"
    assert [entry.event for entry in task.state_machine.history()] == ["statekit.adopt", "Ready"]


@pytest.mark.parametrize(
    ("state", "events"),
    [
        ("Initializing", {"Ready", "Stop"}),
        ("Running", {"NotReady", "Stop"}),
        ("Error", {"Ready", "Stop"}),
        ("Stopped", {"Delete"}),
        ("Deleted", set()),
    ],
)
def test_the_table(db, state, events):
    task = Task.objects.create(id="one", state=state)
    assert set(task.state_machine.available_events()) == events


def test_racing_processes_stop_and_delete_each_task_once(shared_database, capsys):
    call_command("drive_tasks", processes=3, tasks=10)
    assert {"Stop: 10", "Delete: 10"} <= set(capsys.readouterr().out.splitlines())
    assert Task.objects.filter(state="Deleted").count() == 10
    for task in Task.objects.all():
        for before, after in pairwise(task.state_machine.history()):
            assert (after.source, after.version) == (before.target, before.version + 1)
