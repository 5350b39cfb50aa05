"""`migrate` after each kind of chart edit, in a project and a process of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from django.db import connection

from .harness import analyze, empty_tables, require, scaled

SETTINGS = """
from benchmarks.settings import DATABASES
INSTALLED_APPS = ["django_statekit", "shop"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
SILENCED_SYSTEM_CHECKS = ["statekit.W003"]
"""
MODELS = """
from datetime import timedelta
from django.db import models
from django_statekit import Final, Machine, State
from django_statekit.models import StateField, StateMachineMixin

states = {{"{state}": State(after={{timedelta(days={days}): "expired"}}), "expired": Final()}}

class Order(StateMachineMixin, models.Model):
    state = StateField(Machine("order", initial="{state}", context={{"{key}": 0}}, states=states))
"""
FILL = "for _ in range({}): Order.objects.bulk_create(Order() for _ in range({}))"
FITTING = """
    SELECT COUNT(*) FROM shop_order, django_statekit_job AS job
    WHERE job.object_id = shop_order.id::text AND job.name = %s
    AND state_data -> 'timers' ? job.name AND state_data -> 'context' ? %s
"""
EDITS = {
    "a new duration": {"days": 8},
    "a renamed state": {"state": "approval"},
    "a renamed context field": {"key": "declines"},
    "no change": {},
}


def manage(folder, *arguments, answers=""):
    """Seconds on the clock, seconds of the process's own CPU, and its peak memory in MiB."""
    env = os.environ | {
        "BENCH_IS_WORKER": "1",
        "DJANGO_SETTINGS_MODULE": "shop_settings",
        "PYTHONPATH": f"{folder}{os.pathsep}{Path(__file__).parents[1]}",
    }
    command, started = [sys.executable, "-B", "-m", "django", *arguments], time.perf_counter()
    process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    with process.stdin:
        process.stdin.write(answers.encode())
    _, process.returncode, usage = os.wait4(process.pid, 0)
    require(process.returncode == 0, f"{arguments[0]} failed.")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure(folder, rows):
    chart = {"state": "review", "days": 7, "key": "failures"}
    (folder / "shop/migrations").mkdir(parents=True)
    (folder / "shop/__init__.py").touch()
    (folder / "shop/migrations/__init__.py").touch()
    (folder / "shop_settings.py").write_text(SETTINGS)
    (folder / "shop/models.py").write_text(MODELS.format(**chart))
    manage(folder, "makemigrations")
    manage(folder, "migrate")
    manage(folder, "shell", "-c", FILL.format(100, rows // 100))
    for name, edit in EDITS.items():
        analyze()
        chart |= edit
        (folder / "shop/models.py").write_text(MODELS.format(**chart))
        manage(folder, "makemigrations", answers="y\n")
        seconds, cpu, memory = manage(folder, "migrate")
        with connection.cursor() as cursor:
            cursor.execute(FITTING, ["{state}|after {days}d".format(**chart), chart["key"]])
            require(cursor.fetchone()[0] == rows, "Some rows do not fit.")
        rate = f", {rows / seconds:,.0f} rows a second" if edit else ""
        took = f"{seconds:.1f} s ({cpu:.1f} s of CPU){rate}, peak memory {memory:.0f} MiB"
        print(f"migrate, {rows:,} rows, {name}: {took}", flush=True)
    empty_tables()
    manage(folder, "migrate", "shop", "zero")


def edits(rows=100_000):
    with TemporaryDirectory() as folder:
        measure(Path(folder), scaled(rows // 100) * 100)


def edits_to_a_million():
    edits(1_000_000)
