from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from threading import Barrier
from typing import Any
from uuid import uuid4

import django
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connection

from django_statekit import EventRefused
from tasks.models import Task

LIFE = ["Ready", "NotReady", "Ready", "Stop", "Delete"]


def drive(name: str, ids: list[str], together: Barrier) -> Counter[str]:
    """Sends every event to every task, from instances that the other processes make stale."""
    outcomes: Counter[str] = Counter()
    tasks = list(Task.objects.filter(pk__in=ids).order_by("pk"))
    together.wait(timeout=120)
    for task in tasks:
        for event in LIFE:
            try:
                task.send(event, actor=name)
                outcomes[event] += 1
            except EventRefused:
                outcomes["refused"] += 1
    return outcomes


class Command(BaseCommand):
    help = "Inserts tasks with plain SQL, then has several processes race to drive each one."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--processes", type=int, default=4)
        parser.add_argument("--tasks", type=int, default=20)

    def handle(self, *, processes: int, tasks: int, **options: Any) -> None:
        if min(processes, tasks) < 1:
            raise CommandError("--processes and --tasks must be at least 1.")
        ids = [f"task-{uuid4().hex[:12]}" for _ in range(tasks)]
        with connection.cursor() as cursor:
            insert = "INSERT INTO task (id, state) VALUES (%s, %s)"
            cursor.executemany(insert, [(key, "Initializing") for key in ids])

        # A forked process would share this one's database connection.
        spawn = get_context("spawn")
        with (
            spawn.Manager() as manager,
            ProcessPoolExecutor(processes, spawn, django.setup) as pool,
        ):
            together = manager.Barrier(processes)
            runs = [pool.submit(drive, f"process {n + 1}", ids, together) for n in range(processes)]
            outcomes = sum((run.result() for run in runs), Counter())

        for outcome in dict.fromkeys([*LIFE, "refused"]):
            self.stdout.write(f"{outcome}: {outcomes[outcome]}")
        deleted = Task.objects.filter(pk__in=ids, state="Deleted").count()
        self.stdout.write(f"{deleted} of {tasks} tasks ended in Deleted.")
