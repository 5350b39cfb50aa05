import pytest
from celery.signals import before_task_publish

from django_statekit import metrics
from django_statekit.jobs import celery_worker
from tests.processes.cluster import celery_app, take_messages


@pytest.fixture
def app():
    with celery_app(broker_url="memory://") as app:
        yield app
        celery_worker.on_process_exit()
        for queue in list(app.amqp.queues):
            take_messages(app, queue)


@pytest.fixture
def published(app):
    """The messages that the test has put on the broker."""
    messages = []

    def record(body, headers, routing_key, **kwargs):
        names = ("db", "lane", "queue", "due")
        messages.append(dict(zip(names, body[0], strict=True), to=routing_key, **headers))

    before_task_publish.connect(record)
    yield messages
    before_task_publish.disconnect(record)


@pytest.fixture
def collector():
    metrics.set_collector(collector := metrics.MemoryCollector())
    yield collector
    metrics.set_collector(None)
