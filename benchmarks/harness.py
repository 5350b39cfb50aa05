"""Taking turns, timing and printing."""

import gc
import os
import time
from collections import deque
from statistics import median

from django.apps import apps
from django.core.management.color import no_style
from django.db import connection

SCALE = float(os.environ.get("BENCH_SCALE", 1))


def scaled(count):
    return max(int(count * SCALE), 10)


def timed(work, *args):
    started = time.perf_counter()
    work(*args)
    return time.perf_counter() - started


def interleave(samplers, rounds):
    """The median of each sampler, with all taking turns in every round."""
    samples, order = {name: [] for name in samplers}, deque(samplers)
    for _ in range(rounds):
        for name in order:
            gc.collect()  # Or one library pays for another's garbage.
            samples[name].append(samplers[name]())
        order.rotate()
    return {name: median(found) for name, found in samples.items()}


def report(work, ours, peer_name, peer, unit="ms"):
    """Both figures are times, so the ratio is how many times faster statekit is."""
    ratio = peer / ours
    line = f"{work:48} {ours:9.3f} {unit}  {peer_name:>20} {peer:9.3f} {unit} {ratio:6.2f}x"
    print(line, flush=True)


def require(condition, problem):
    """Work that was not done would look very fast."""
    if not condition:
        raise RuntimeError(problem)


def empty_tables():
    models = [model for model in apps.get_models() if model._meta.managed]
    kept = ("auth", "contenttypes", "sessions", "admin")
    tables = [model._meta.db_table for model in models if model._meta.app_label not in kept]
    for table in tables:  # Together, they could deadlock with a worker that is still looking.
        flush = connection.ops.sql_flush(no_style(), [table], allow_cascade=True)
        connection.ops.execute_sql_flush(flush)


def analyze():
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("VACUUM ANALYZE")
