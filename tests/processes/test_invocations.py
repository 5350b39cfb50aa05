from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from django.db import transaction

from django_statekit import EventRefused
from django_statekit.models import Job
from faults.processes import wait_until

from .cluster import BROKERS, Cluster, committed
from .models import QUEUE, Errand, Invoice, Sighting, Ticket, describe
from .rows import events, is_in, start

pytestmark = committed


@pytest.fixture(scope="module", params=BROKERS)
def shared_cluster(request, django_db_setup, tmp_path_factory):
    with Cluster(request.param, tmp_path_factory.mktemp("invocations")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.start_workers(a=QUEUE, b=QUEUE)
    return shared_cluster


def result_of(errand):
    return Errand.objects.get(pk=errand.pk).result


def has_settled():
    return not Job.objects.exclude(status__in=Job.FINISHED).exists()


def test_a_call_that_always_kills_its_worker_runs_out_of_attempts(cluster):
    errand = start("kill_worker")

    cluster.sweep_until(is_in("failed", errand), "the last attempt's lease")
    cluster.sweep_until(has_settled, "the compensation")

    assert len(errand.seen()) == 2
    assert "LeaseExpired" in result_of(errand)
    assert [refund.detail for refund in errand.seen("refund")] == ["None"]


def test_a_cancel_during_a_call_is_immediate_and_compensates_its_late_result(cluster):
    errand = start("hold")
    (call,) = wait_until(errand.seen, "the call")

    errand.send("cancel")
    assert Errand.objects.get().state == "cancelled"
    assert not errand.seen("return")
    assert not errand.seen("refund")
    errand.release()

    wait_until(has_settled, "the compensation")
    assert [returned.detail for returned in errand.seen("return")] == ["True"]
    assert [(one.key, one.detail) for one in errand.seen("refund")] == [(call.key, "'attempt 1'")]
    assert events(errand) == ["hold", "cancel", "compensate"]


def test_a_retry_that_overtakes_its_timed_out_twin_compensates_nothing(cluster):
    errand = start("hold_past_lease")
    cluster.sweep_until(is_in("done", errand), "the retry")
    assert len(errand.seen("return")) == 1

    errand.release()
    wait_until(lambda: len(errand.seen("return")) == 2, "the twin")
    wait_until(cluster.is_idle, "the twin's outcome")

    assert Job.objects.get().status == "applied"
    assert not errand.seen("refund")
    assert result_of(errand) == "'attempt 2'"


def test_an_on_done_that_raises_never_repeats_the_call(cluster):
    errand = start("raise_on_done")
    wait_until(Job.objects.filter(step_failures__gte=1).exists, "on_done to raise")

    errand.release()

    wait_until(is_in("done", errand), "on_done to be retried")
    assert len(errand.seen()) == 1


def test_a_result_outlives_a_database_connection_lost_during_the_call(cluster):
    errand = start("lose_connection")

    wait_until(is_in("done", errand), "the result", seconds=30)
    assert len(errand.seen()) == 1


def test_a_rolled_back_transaction_starts_nothing(cluster):
    errand = Errand.objects.create()
    with transaction.atomic():
        errand.send("succeed")
        transaction.set_rollback(True)

    cluster.sweep_until(is_in("done", later := start("succeed")), "a later call")

    assert list(Sighting.objects.values_list("errand", flat=True)) == [later.pk]
    assert events(Errand.objects.get(pk=errand.pk)) == []


def test_poison_jobs_delay_no_other(cluster):
    with transaction.atomic():
        raising, unreadable = start("raise_on_done"), start("succeed")
        Job.objects.filter(object_id=unreadable.pk).update(data={})
        others = [start("succeed") for _ in range(10)]

    wait_until(is_in("done", *others), "the other calls")

    failing = Job.objects.filter(step_failures__gte=1).values_list("object_id", flat=True)
    expected = {str(raising.pk), str(unreadable.pk)}
    wait_until(lambda: set(failing.all()) == expected, "both to back off")
    Job.objects.all().delete()


def test_slow_calls_delay_no_timer_or_call_while_a_process_is_free(cluster):
    with transaction.atomic():
        slow, quick, ticket = start("hold"), start("succeed"), Ticket.objects.create()
        ticket.send("wait", 0.2)

    wait_until(slow.seen, "the slow call")
    wait_until(is_in("expired", ticket), "the timer")
    wait_until(is_in("done", quick), "the quick call")

    assert not slow.seen("return")
    slow.release()
    wait_until(has_settled, "the slow call")


def test_values_keep_their_types_inline_on_a_worker_and_on_a_retry(cluster):
    invoice = Invoice(Decimal("1.10"), datetime(2030, 1, 2, 3, 4, 5, 6, UTC), UUID(int=7))
    errand = start("echo", vars(invoice))
    inline = errand.result

    wait_until(is_in("done", errand), "the retry")

    first, retry = errand.seen()
    assert [inline, first.detail, retry.detail, result_of(errand)] == [describe(invoice)] * 4


def test_what_cannot_be_stored_is_refused_at_send():
    with pytest.raises(EventRefused, match="object") as refusal:
        start("succeed", {"card": object()})

    assert refusal.value.code == "invalid_payload"
    assert not Job.objects.exists()


def test_children_report_to_one_parent_from_several_workers(cluster):
    parent = Ticket.objects.create()
    pen_pal, *children = [Ticket.objects.create(parent=parent) for _ in range(21)]
    # The parent writes to a child meanwhile, which would deadlock if a message held two locks.
    Ticket.objects.filter(pk=parent.pk).update(parent=pen_pal)
    with transaction.atomic():
        for child in children:
            child.send("report")
        for _ in range(5):
            parent.send("poke")
            pen_pal.send("poke")

    wait_until(lambda: not Job.objects.exists(), "the messages")

    reports = [entry.payload for entry in parent.state_machine.history() if entry.payload]
    assert sorted(reports) == [child.pk for child in children]
    counts = [Ticket.objects.get(pk=row.pk).state_machine.snapshot for row in (parent, pen_pal)]
    assert [snapshot.context["count"] for snapshot in counts] == [25, 5]


def test_a_call_whose_worker_is_killed_is_retried_with_the_same_key(cluster):
    errand = start("hold_past_lease")
    first = wait_until(errand.seen, "the call")[0]

    cluster.kill_worker(first.worker.removesuffix("@test"))

    cluster.sweep_until(is_in("done", errand), "the retry")
    assert [call.key for call in errand.seen()] == [first.key] * 2
    assert events(errand) == ["hold_past_lease", "result"]
    assert not errand.seen("refund")
