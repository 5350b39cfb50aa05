from datetime import timedelta

import pytest
from django.db import Error, OperationalError, connection, transaction

from django_statekit import tasks
from django_statekit.db import clock
from django_statekit.jobs import claims, run_calls, wakeups, worker
from django_statekit.models import Job
from tests.processes.cluster import committed, losing_messages
from tests.processes.rows import arm, start, state_of

pytestmark = committed


def sweep(settings, **options):
    settings.STATEKIT = {"DATABASES": ["default"], **options}
    tasks.sweep()


def test_a_sweep_publishes_once_for_each_lane_and_queue_that_is_overdue(published, settings):
    with losing_messages():
        for _ in range(3):
            arm(0), start("succeed"), start("routed", "payments")

    sweep(settings)

    assert sorted((message["lane"], message["to"], message["eta"]) for message in published) == [
        ("calls", "celery", None),
        ("calls", "payments", None),
        ("steps", "celery", None),
    ]


def test_a_sweep_publishes_what_is_near_even_if_it_was_published_before(published, settings):
    arm(30), arm(3600)
    sweep(settings, SWEEP_INTERVAL=20)

    first, again = published
    assert again["due"] == first["due"]


def test_a_sweep_publishes_during_a_cool_off(published, settings):
    wakeups._waker.broker.cool_off_until = float("inf")
    arm(0)
    assert not published

    sweep(settings)

    assert len(published) == 1


def test_an_early_wake_up_fires_nothing_and_leaves_another(published):
    ticket = arm(30)

    tasks.run("default", "steps", "", published[0]["due"])

    assert state_of(ticket) == "waiting"
    first, again = published
    assert 0 <= again["due"] - first["due"] < 2 * wakeups.SLOT


def test_a_repeated_wake_up_repeats_nothing(app):
    errand = start("succeed")
    for _ in range(2):
        tasks.run("default", "calls")

    assert (state_of(errand), len(errand.seen())) == ("done", 1)


def test_a_wake_up_runs_only_its_own_lane_and_queue(app):
    rows = [start("succeed"), start("routed", "payments"), arm(0)]

    tasks.run("default", "calls", "payments")

    assert [state_of(row) for row in rows] == ["succeed", "done", "waiting"]


def test_a_backlog_of_calls_is_offered_to_another_worker(published):
    with losing_messages():
        errands = [start("succeed") for _ in range(3)]

    tasks.run("default", "calls")

    assert [message["lane"] for message in published] == ["calls"]
    assert {state_of(errand) for errand in errands} == {"done"}


def test_a_result_whose_row_is_busy_gets_a_wake_up(published, monkeypatch):
    with losing_messages():
        errand = start("succeed")
    monkeypatch.setattr(run_calls, "run_steps", lambda db, candidates: 0)

    tasks.run("default", "calls")

    assert [message["lane"] for message in published] == ["steps"]
    tasks.run("default", "steps")
    assert state_of(errand) == "done"


def test_a_task_that_is_out_of_time_hands_on_the_rest(published, monkeypatch):
    monkeypatch.setattr(worker, "_TASK_SECONDS", -1)
    with losing_messages():
        ticket = arm(0)

    tasks.run("default", "steps")

    assert state_of(ticket) == "waiting"
    assert [(message["lane"], message["eta"]) for message in published] == [("steps", None)]


def test_a_call_that_cannot_be_claimed_backs_off_and_holds_up_no_other(app, monkeypatch):
    broken, sound = start("succeed"), start("succeed")
    read_row = claims._read_row

    def read_unless_broken(db, bound, job):
        if job.object_id == str(broken.pk):
            raise OperationalError("no such column")
        return read_row(db, bound, job)

    monkeypatch.setattr(claims, "_read_row", read_unless_broken)
    before = clock.read("default")
    tasks.run("default", "calls")

    assert state_of(sound) == "done"
    job = Job.objects.get(object_id=broken.pk)
    assert (job.status, job.attempts, job.step_failures) == ("pending", 0, 1)
    assert job.due_at > before
    assert "no such column" in job.last_error


@pytest.mark.parametrize("task", ["run", "sweep"])
def test_a_worker_recovers_from_a_connection_lost_as_a_transaction_ended(published, settings, task):
    ticket = arm(0)
    connection.set_autocommit(False)  # as atomic() leaves it, if it is cut off after its COMMIT
    connection.connection.close()
    with pytest.raises(Error), transaction.atomic():
        pass

    if task == "sweep":
        sweep(settings)
        assert len(published) == 2
    else:
        tasks.run("default", "steps")
        assert state_of(ticket) == "expired"


def test_the_runtime_reports_steps_attempts_and_lateness(app, collector):
    start("succeed"), arm(0)

    tasks.run("default")

    assert collector.value("transitions", machine="errand") == 2
    assert collector.value("attempts", machine="errand") == 1
    assert collector.value("successes", machine="errand") == 1
    (lateness,) = collector.observations("timer_lateness_seconds", machine="ticket")
    assert 0 <= lateness < 60


def test_a_sweep_reports_the_age_of_the_oldest_due_job(app, collector, settings):
    arm(0)
    Job.objects.update(due_at=clock.read("default") - timedelta(hours=1))
    sweep(settings)
    assert 3600 <= collector.value("oldest_due_seconds", database="default") < 3660

    tasks.run("default", "steps")
    sweep(settings)
    assert collector.value("oldest_due_seconds", database="default") == 0
