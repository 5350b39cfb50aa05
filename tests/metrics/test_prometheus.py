import os
import subprocess
import sys

import pytest

pytest.importorskip("prometheus_client")

from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

from django_statekit.metrics.prometheus import PrometheusCollector

# As in a prefork pool: the collector is made, and used, before the children are forked.
PREFORK = """
from multiprocessing import get_context
from django_statekit import metrics
from django_statekit.metrics.prometheus import PrometheusCollector

def work(backlog=None):
    for _ in range(100):
        metrics.transition("order", "pay")
    metrics.timer_lateness("order", 0.5)
    if backlog is not None:
        metrics.oldest_due("default", backlog)

def fork(*backlogs):
    children = [get_context("fork").Process(target=work, args=[each]) for each in backlogs]
    for child in children:
        child.start()
    for child in children:
        child.join()

metrics.set_collector(PrometheusCollector())
work(900)
fork(600, 1, 300)
fork(7)
fork(None)
"""


def test_forked_processes_add_up_and_the_latest_gauge_wins(tmp_path):
    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PREFORK], env=env, check=True)
    registry = CollectorRegistry()
    MultiProcessCollector(registry, str(tmp_path))
    value = registry.get_sample_value
    assert value("statekit_transitions_total", {"machine": "order", "event": "pay"}) == 600
    assert value("statekit_timer_lateness_seconds_sum", {"machine": "order"}) == 3
    assert value("statekit_oldest_due_seconds", {"database": "default"}) == 7


def test_two_collectors_can_share_a_registry():
    registry, labels = CollectorRegistry(), {"machine": "order", "name": "charge"}
    PrometheusCollector(registry).count("attempts", labels)
    PrometheusCollector(registry).count("attempts", labels)
    assert registry.get_sample_value("statekit_attempts_total", labels) == 2
