import pytest

from django_statekit import metrics


@pytest.fixture
def collector():
    collector = metrics.MemoryCollector()
    metrics.set_collector(collector)
    yield collector
    metrics.set_collector(None)
