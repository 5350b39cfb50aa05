"""A plain table, `task (id varchar, state varchar)`, adopted by the second migration."""

from django.db import models

from django_statekit import Machine
from django_statekit.models import StateField, StateMachineMixin

task_machine = Machine.from_table(
    "task",
    "Initializing",
    [
        ("Ready", ["Initializing", "Error"], "Running"),
        ("NotReady", ["Running"], "Error"),
        ("Stop", ["Initializing", "Running", "Error"], "Stopped"),
        ("Delete", ["Stopped"], "Deleted"),
    ],
)


class Task(StateMachineMixin, models.Model):
    id = models.CharField(max_length=64, primary_key=True)
    state = StateField(task_machine, max_length=32)

    class Meta:
        db_table = "task"

    def __str__(self) -> str:
        return self.id
