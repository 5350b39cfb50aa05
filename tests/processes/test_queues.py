"""A project with settings of its own, each of which could get in the way."""

import pytest

from faults.processes import free_port, wait_until

from .cluster import BROKERS, Cluster, committed, losing_messages
from .models import OTHER_QUEUE, QUEUE
from .rows import arm, is_in, start

pytestmark = committed

UNSERVED = f"{QUEUE}-unserved"


@pytest.fixture(scope="module", params=BROKERS)
def cluster(request, django_db_setup, tmp_path_factory):
    with Cluster(
        request.param,
        tmp_path_factory.mktemp("queues"),
        statekit={"QUEUE": QUEUE},
        task_default_queue=UNSERVED,
        task_routes={"*": {"queue": UNSERVED, "exchange": UNSERVED, "routing_key": UNSERVED}},
        result_backend=f"redis://127.0.0.1:{free_port()}",
        task_track_started=True,
        task_acks_late=True,
        task_time_limit=1,
        task_soft_time_limit=0.5,
        task_default_rate_limit="1/h",
    ) as cluster:
        cluster.start_workers(processes=1, main=QUEUE, other=OTHER_QUEUE)
        yield cluster


@pytest.mark.parametrize(
    ("event", "payload", "worker"),
    [
        ("succeed", None, "main@test"),
        ("named_queue", None, "other@test"),
        ("routed", OTHER_QUEUE, "other@test"),
        ("routed", None, "main@test"),
    ],
    ids=["default", "Invoke", "Route", "Route declines"],
)
def test_a_call_reaches_the_worker_of_its_queue(cluster, event, payload, worker):
    errand = start(event, payload)

    wait_until(is_in("done", errand), "the call")
    assert [call.worker for call in errand.seen()] == [worker]


def test_a_call_may_outlast_the_projects_time_limits(cluster):
    errand = start("dawdle")

    wait_until(is_in("done", errand), "the call", seconds=30)
    assert len(errand.seen()) == 1


def test_beat_sweeps_into_the_named_queues(cluster):
    with losing_messages():
        errand, ticket = start("named_queue"), arm(0)

    with cluster.beat() as beat:
        beat.wait_for(is_in("expired", ticket), "the timer")
        beat.wait_for(is_in("done", errand), "the call")

    assert [call.worker for call in errand.seen()] == ["other@test"]
