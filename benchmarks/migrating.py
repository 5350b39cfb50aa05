"""`migrate` after each kind of chart edit, in a project and a process of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from django.db import connection

from .harness import analyze, require, scaled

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
# Copies of one real row and its timer, since creating a million would take minutes.
FILL = """
    INSERT INTO shop_order (id, state, state_data)
    SELECT n, state, state_data || jsonb_build_object(
        'row', n::text, 'jobs', jsonb_build_object('review|after 7d', lpad(n::text, 32, '0'))
    ) FROM shop_order, generate_series(2, {rows}) AS n;
    INSERT INTO django_statekit_job
    SELECT made.* FROM django_statekit_job AS job, generate_series(2, {rows}) AS n,
    jsonb_populate_record(
        job, jsonb_build_object('id', lpad(n::text, 32, '0'), 'object_id', n::text)
    ) AS made
"""
FITTING = """
    SELECT (SELECT COUNT(*) FROM django_statekit_job WHERE name = %(timer)s), COUNT(*)
    FROM shop_order WHERE state_data -> 'timers' ? %(timer)s AND state_data -> 'context' ? %(key)s
"""
# The kernel's usual figure for a child's peak memory starts from its parent's.
MANAGE = """
import re, sys, time
from django.core.management import execute_from_command_line
execute_from_command_line()
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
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
    command, started = [sys.executable, "-B", "-c", MANAGE, *arguments], time.perf_counter()
    said = subprocess.check_output(command, env=env, input=answers, text=True)
    cpu, memory = map(float, said.split()[-2:])
    return time.perf_counter() - started, cpu, memory / 1024


def measure(folder, rows):
    chart = {"state": "review", "days": 7, "key": "failures"}
    (folder / "shop/migrations").mkdir(parents=True)
    (folder / "shop/__init__.py").touch()
    (folder / "shop/migrations/__init__.py").touch()
    (folder / "shop_settings.py").write_text(SETTINGS)
    (folder / "shop/models.py").write_text(MODELS.format(**chart))
    manage(folder, "makemigrations")
    manage(folder, "migrate")
    manage(folder, "shell", "-c", "Order.objects.create()")
    with connection.cursor() as cursor:
        cursor.execute(FILL.format(rows=rows))
    for name, edit in EDITS.items():
        analyze()
        chart |= edit
        (folder / "shop/models.py").write_text(MODELS.format(**chart))
        manage(folder, "makemigrations", answers="y\n")
        seconds, cpu, memory = manage(folder, "migrate")
        with connection.cursor() as cursor:
            cursor.execute(FITTING, chart | {"timer": "{state}|after {days}d".format(**chart)})
            require(cursor.fetchone() == (rows, rows), "Some rows do not fit.")
        rate = f", {rows / seconds:,.0f} rows a second" if edit else ""
        took = f"{seconds:.1f} s ({cpu:.1f} s of CPU){rate}, peak memory {memory:.0f} MiB"
        print(f"migrate, {rows:,} rows, {name}: {took}", flush=True)


def edits(rows=100_000):
    with TemporaryDirectory() as folder:
        measure(Path(folder), scaled(rows))


def edits_to_a_million():
    edits(1_000_000)
