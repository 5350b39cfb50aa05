import pytest

from faults.processes import wait_until

from .cluster import Cluster, committed
from .models import QUEUE
from .rows import arm, is_in, start

pytestmark = committed

prometheus = pytest.importorskip("prometheus_client")
multiprocess = pytest.importorskip("prometheus_client.multiprocess")


def test_prometheus_hears_from_the_children_of_a_prefork_worker(tmp_path, monkeypatch):
    (readings := tmp_path / "readings").mkdir()
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(readings))
    options = {"METRICS": "django_statekit.metrics.prometheus.PrometheusCollector"}
    registry = prometheus.CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, str(readings))

    def total(name):
        samples = (sample for metric in registry.collect() for sample in metric.samples)
        return sum(sample.value for sample in samples if sample.name == f"statekit_{name}")

    with Cluster("redis", tmp_path, statekit=options) as cluster:
        cluster.start_workers(processes=2, main=QUEUE)
        errands, ticket = [start("dawdle"), start("dawdle")], arm(0)
        cluster.sweep_until(is_in("done", *errands), "the calls")
        wait_until(is_in("expired", ticket), "the timer")
        wait_until(lambda: total("transitions_total") == 3, "the steps to be counted")

    assert (total("successes_total"), total("timer_lateness_seconds_count")) == (2, 1)
