from datetime import timedelta

import pytest
from django.db import transaction

from django_statekit import EventRefused
from django_statekit.db import clock
from django_statekit.models import Entry, Job
from faults.processes import free_port, wait_until

from .cluster import BROKERS, Cluster, celery_app, committed
from .models import QUEUE, Ticket
from .rows import events, is_in

pytestmark = committed


@pytest.fixture(scope="module", params=BROKERS)
def cluster(request, django_db_setup, tmp_path_factory):
    with Cluster(request.param, tmp_path_factory.mktemp("timers")) as cluster:
        yield cluster


def arm_100(seconds=0.5):
    """Timers spread over a second."""
    with transaction.atomic():
        tickets = [Ticket.objects.create() for _ in range(100)]
        for number, ticket in enumerate(tickets):
            ticket.send("wait", seconds + number / 100)
    return tickets


def assert_fired_once_and_not_early(tickets):
    for ticket in tickets:
        _, armed, fired = ticket.state_machine.history()
        assert fired.event.startswith("statekit.after.")
        assert (fired.source, fired.target) == ("waiting", "expired")
        assert fired.created_at >= armed.created_at + timedelta(seconds=armed.payload)
    assert not Job.objects.exists()


def test_a_deadline_holds_with_no_worker(cluster):
    cluster.kill_worker("a")
    ticket = Ticket.objects.create()
    due = ticket.send("wait", 0.1).created_at + timedelta(seconds=0.1)
    wait_until(lambda: clock.read("default") > due, "the deadline")

    with pytest.raises(EventRefused, match='cannot "pay" in state "expired"'):
        ticket.send("pay")

    assert Ticket.objects.get().state == "expired"
    assert events(ticket) == ["wait", "after"]


def test_timers_fire_after_the_broker_is_emptied(cluster):
    cluster.kill_worker("a")
    tickets = arm_100()
    wait_until(cluster.take_messages, "the wake-ups")
    wait_until(lambda: not cluster.take_messages(), "an empty queue")

    cluster.start_workers(a=QUEUE)

    cluster.sweep_until(is_in("expired", *tickets), "the timers")
    assert_fired_once_and_not_early(tickets)


def test_timers_fire_after_their_worker_is_killed(cluster):
    cluster.start_workers(a=QUEUE)
    tickets = arm_100(seconds=1)
    cluster.sweep_until(Ticket.objects.filter(state="expired").exists, "the first timer")

    cluster.kill_worker("a")
    cluster.start_workers(a=QUEUE)

    cluster.sweep_until(is_in("expired", *tickets), "the timers")
    assert_fired_once_and_not_early(tickets)


def test_timers_fire_though_the_broker_was_down_at_send(cluster, caplog):
    cluster.start_workers(a=QUEUE)
    scheme = cluster.conf["broker_url"].partition(":")[0]
    with celery_app(broker_url=f"{scheme}://127.0.0.1:{free_port()}"):
        tickets = arm_100()
    assert "Could not reach the broker" in caplog.text

    cluster.sweep_until(is_in("expired", *tickets), "the timers")
    assert_fired_once_and_not_early(tickets)


def test_timers_fire_with_no_sweep(cluster):
    cluster.start_workers(a=QUEUE)
    tickets = arm_100()

    wait_until(is_in("expired", *tickets), "the timers")
    assert_fired_once_and_not_early(tickets)


def test_a_timer_from_an_earlier_visit_does_nothing(cluster):
    cluster.start_workers(a=QUEUE)
    ticket, later = Ticket.objects.create(), Ticket.objects.create()
    # One transaction, so that the first visit's wake-up goes out but cannot come too soon.
    with transaction.atomic():
        ticket.send("wait", 1)
        ticket.send("wait", 3600)
        later.send("wait", 1.1)

    wait_until(is_in("expired", later), "a later timer")

    assert events(ticket) == ["wait", "wait"]
    assert Entry.objects.filter(target="expired").count() == 1


def test_a_timer_whose_row_is_locked_fires_once_it_is_free(cluster):
    cluster.start_workers(a=QUEUE)
    ticket, worker = Ticket.objects.create(), cluster.workers["a"]
    due = ticket.send("wait", 0.5).created_at + timedelta(seconds=0.5)

    with transaction.atomic():
        Ticket.objects.update(note="locked")
        wait_until(lambda: clock.read("default") > due + timedelta(seconds=0.5), "its wake-up")

    wait_until(is_in("expired", ticket), "the timer")
    assert_fired_once_and_not_early([ticket])
    assert "raised" not in worker.output()
