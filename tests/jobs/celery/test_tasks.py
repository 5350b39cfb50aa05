from datetime import timedelta

import pytest
from django.db import Error, OperationalError, connection, transaction

from django_statekit import tasks
from django_statekit.db import clock
from django_statekit.jobs import celery_worker, claims, run_steps, wakeups
from django_statekit.jobs.due import DueJobs
from django_statekit.models import Job
from faults.processes import free_port, wait_until
from tests.processes.cluster import celery_app, committed, losing_messages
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
    with monkeypatch.context() as patch:
        patch.setattr(run_steps.Batch, "run", lambda batch, keys: {})
        tasks.run("default", "calls")

    assert [message["lane"] for message in published] == ["steps"]
    wait_until(lambda: tasks.run("default", "steps") or state_of(errand) == "done", "the result")
    assert state_of(errand) == "done"


def test_a_worker_that_is_stopping_starts_nothing_and_wakes_another(published, monkeypatch):
    monkeypatch.setattr(celery_worker, "_host", celery_worker._Host())
    celery_worker.on_worker_shutting_down()
    with losing_messages():
        errand = start("succeed")

    tasks.run("default", "calls")

    assert state_of(errand) == "succeed"
    assert {(message["lane"], message["eta"]) for message in published} == {("calls", None)}


def test_a_call_that_cannot_be_claimed_backs_off_and_holds_up_no_other(app, monkeypatch):
    broken, sound = start("succeed"), start("succeed")
    read_row = claims.read_rows

    def read_unless_broken(db, bound, model, jobs):
        if any(job.object_id == str(broken.pk) for job in jobs):
            raise OperationalError("no such column")
        return read_row(db, bound, model, jobs)

    monkeypatch.setattr(claims, "read_rows", read_unless_broken)
    before = clock.read("default")
    tasks.run("default", "calls")

    assert state_of(sound) == "done"
    job = Job.objects.get(object_id=broken.pk)
    assert (job.status, job.attempts, job.step_failures) == ("pending", 0, 1)
    assert job.due_at > before
    assert "no such column" in job.last_error


def lose_connection_as_a_transaction_ends():
    connection.set_autocommit(False)  # as atomic() leaves it, if it is cut off after its COMMIT
    connection.connection.close()
    with pytest.raises(Error), transaction.atomic():
        pass


def test_a_sweep_recovers_from_a_lost_connection(published, settings):
    arm(0)
    lose_connection_as_a_transaction_ends()

    sweep(settings)

    assert len(published) == 2


def test_a_worker_recovers_from_a_lost_connection(app, monkeypatch):
    ticket, look = arm(0), DueJobs.look

    def look_on_a_lost_connection(*args):
        monkeypatch.setattr(DueJobs, "look", look)
        lose_connection_as_a_transaction_ends()
        look(*args)

    monkeypatch.setattr(DueJobs, "look", look_on_a_lost_connection)
    tasks.run("default", "steps")

    assert state_of(ticket) == "expired"


def test_a_sweep_that_cannot_publish_runs_what_is_due(settings):
    with celery_app(broker_url=f"redis://127.0.0.1:{free_port()}"):
        rows = [arm(0), start("succeed"), start("routed", "payments")]
        sweep(settings)
        celery_worker.on_process_exit()

    assert [state_of(row) for row in rows] == ["expired", "done", "routed"]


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
