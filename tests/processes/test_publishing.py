"""What a sender puts on a real broker, and what a broken one costs it. No worker runs here."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from django.db import connections, transaction

from django_statekit.jobs import broker, wakeups
from django_statekit.models import Entry, Job
from faults.processes import free_port, wait_until

from .cluster import BROKERS, Cluster, celery_app, committed
from .forking import in_processes
from .models import Ticket
from .relay import Relay
from .rows import arm

pytestmark = committed


@pytest.fixture(params=BROKERS)
def cluster(request, tmp_path):
    with Cluster(request.param, tmp_path) as cluster:
        yield cluster


@pytest.fixture
def relay(cluster):
    relay = Relay(cluster.conf["broker_url"])
    with relay, celery_app(**cluster.conf | {"broker_url": relay.url}):
        yield relay


def arm_in_thread(seconds):
    with closing(connections["default"]):
        arm(seconds)


def assert_published(cluster, count):
    messages = []
    wait_until(lambda: messages.extend(cluster.take_messages()) or len(messages) >= count, "them")
    assert [message.headers["task"] for message in messages] == ["statekit.run"] * count


def outages(caplog):
    return caplog.text.count("Could not reach the broker")


def test_a_30_day_timer_puts_nothing_on_the_broker(cluster):
    arm(30 * 24 * 3600)
    cluster.app.tasks["statekit.sweep"]()

    arm(10)  # Whatever came before this would arrive before it.
    assert_published(cluster, 1)


def test_a_rolled_back_send_leaves_no_entry_job_or_message(cluster):
    ticket = Ticket.objects.create()
    with transaction.atomic():
        ticket.send("wait", 5)
        transaction.set_rollback(True)

    assert not Entry.objects.filter(event="wait").exists()
    assert not Job.objects.exists()
    arm(10)
    assert_published(cluster, 1)


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
def test_a_broker_that_refuses_is_tried_once_per_cool_off(scheme, caplog):
    if scheme == "redis":
        pytest.importorskip("redis")
    with celery_app(broker_url=f"{scheme}://127.0.0.1:{free_port()}"):
        for seconds in range(10, 15):
            arm(seconds)

    assert Job.objects.count() == 5
    assert outages(caplog) == 1


@pytest.mark.timeout(30)
def test_a_broker_that_never_answers_is_tried_once_per_cool_off(cluster, relay, caplog):
    relay.silent = True
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(arm_in_thread, range(10, 18)))

    assert Job.objects.count() == 8
    assert (relay.connections, outages(caplog)) == (1, 1)

    relay.cut()
    relay.silent = False
    wakeups.end_cool_off()
    arm(20)
    assert_published(cluster, 1)


@pytest.mark.timeout(30)
def test_a_broker_that_stops_answering_costs_no_more(cluster, relay, caplog):
    arm(10)
    opened, relay.silent = relay.connections, True

    for seconds in range(20, 25):
        arm(seconds)

    assert Job.objects.count() == 6
    # AMQP does not wait for an answer to a publish.
    assert (relay.connections, outages(caplog)) == (opened, cluster.kind == "redis")


def test_no_wake_up_is_lost_to_a_connection_that_the_broker_closed(cluster, relay, caplog):
    arm(10)
    assert_published(cluster, 1)

    relay.cut()
    arm(20)

    assert_published(cluster, 1)
    assert not outages(caplog)


@pytest.mark.parametrize("cluster", ["redis"], indirect=True)
def test_publishing_goes_on_after_the_broker_restarts(cluster):
    arm(10)
    cluster.server.kill()
    cluster.server.start()

    arm(20)

    assert_published(cluster, 1)


def test_forked_children_and_their_parent_all_publish(cluster, caplog):
    arm(10)
    in_processes(3, lambda number: arm(20 + 10 * number))
    arm(50)

    assert_published(cluster, 5)
    assert not outages(caplog)


def test_threads_share_one_connection(cluster, relay):
    arm(4)
    opened = relay.connections

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(arm_in_thread, range(10, 58, 6)))

    assert_published(cluster, 9)
    assert relay.connections == opened


@pytest.mark.parametrize("separator", [list, ";".join])
def test_every_url_is_tried(cluster, separator, caplog):
    live = cluster.conf["broker_url"]
    dead = [f"{urlsplit(live).scheme}://127.0.0.1:{free_port()}" for _ in range(2)]
    with celery_app(**cluster.conf | {"broker_url": separator([*dead, live])}):
        arm(10)

    assert_published(cluster, 1)
    assert not outages(caplog)


@pytest.mark.timeout(30)
def test_a_wake_up_gets_past_a_first_url_that_never_answers(cluster):
    live = cluster.conf["broker_url"]
    with Relay(live) as relay, celery_app(**cluster.conf | {"broker_url": [relay.url, live]}):
        relay.silent = True
        arm(10)
        assert_published(cluster, 1)


@pytest.mark.timeout(30)
def test_a_transport_with_no_time_out_holds_up_no_send(monkeypatch, caplog):
    """As SQS does when its endpoint is silent."""
    answer, published = threading.Event(), []
    monkeypatch.setattr(broker, "_LONGEST_WAIT", 0.05)
    with celery_app(broker_url="memory://") as app:
        monkeypatch.setattr(app, "send_task", lambda *a, **k: published.append(answer.wait()))
        for seconds in (10, 20, 30):
            arm(seconds)
        assert (published, caplog.text.count("slow to answer")) == ([], 1)
        answer.set()
        wait_until(lambda: len(published) == 3, "the late messages")
