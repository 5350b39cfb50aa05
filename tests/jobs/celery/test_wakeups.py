from datetime import datetime, timedelta

import pytest
from django.db import transaction
from kombu import Queue

from django_statekit.db import clock
from django_statekit.jobs import wakeups
from django_statekit.jobs.wakeups import SLOT, Wake, wake
from django_statekit.models import Job
from tests.processes.cluster import committed, losing_messages
from tests.processes.rows import arm, start

pytestmark = committed


def test_a_near_timer_is_published_after_the_commit_for_its_due_time(published):
    with transaction.atomic():
        arm(30)
        assert not published

    (message,) = published
    due = Job.objects.get().due_at
    assert (message["db"], message["lane"]) == ("default", "steps")
    assert 0 <= message["due"] - due.timestamp() <= SLOT * 1.001
    assert abs(datetime.fromisoformat(message["eta"]) - due) < timedelta(seconds=5)


def test_a_call_is_published_with_no_delay(published):
    start("succeed")

    assert [(message["lane"], message["eta"]) for message in published] == [("calls", None)]


@pytest.mark.parametrize(("horizon", "count"), [(0, 0), (20, 0), (40, 1)])
def test_only_what_is_within_the_horizon_is_published(published, settings, horizon, count):
    settings.STATEKIT = {"HORIZON": horizon}
    arm(30)

    assert len(published) == count


def test_jobs_due_together_share_a_message(published):
    moment = clock.read("default") + timedelta(seconds=30)
    for _ in range(3):
        wake("default", [Wake("steps", "", moment)])

    assert len(published) == 1


@pytest.mark.parametrize(("gap", "at_once", "most"), [(0.02, 100, 100), (0.001, 1, 5)])
def test_only_a_burst_of_due_jobs_waits_to_share(published, monkeypatch, gap, at_once, most):
    start, passed = clock.read("default"), 0
    monkeypatch.setattr(clock, "estimate", lambda db: start + timedelta(seconds=passed))
    monkeypatch.setattr(wakeups, "time", type("Time", (), {"monotonic": lambda: 10**7 + passed}))

    for _ in range(100):
        wake("default", [Wake("calls", "", start)])
        passed += gap

    assert sum(message["eta"] is None for message in published) == at_once
    assert len(published) <= most


def test_a_message_that_may_have_run_is_not_shared(published, monkeypatch):
    """The estimate of the database's clock stands still here, as if each reading came late."""
    now, ticks = clock.read("default"), iter(range(10**6, 10**7))
    monkeypatch.setattr(clock, "estimate", lambda db: now)
    monkeypatch.setattr(wakeups, "time", type("Time", (), {"monotonic": lambda: next(ticks)}))

    for _ in range(3):
        wake("default", [Wake("steps", "", now + timedelta(seconds=0.01))])

    assert len(published) == 3


def test_nothing_is_published_or_logged_without_a_broker(published, caplog):
    with losing_messages():
        arm(1)

    assert not published
    assert not caplog.records


def test_the_projects_routes_apply_unless_a_queue_is_named(app, published):
    app.conf.task_routes = {"statekit.*": {"queue": "machines"}}
    start("succeed")
    start("routed", "payments")

    assert [message["to"] for message in published] == ["machines", "payments"]


def test_an_undeclared_queue_holds_up_no_other(app, published, caplog):
    app.conf.update(task_queues=[Queue("celery")], task_create_missing_queues=False)
    start("routed", "misspelt")
    arm(30)

    assert [message["lane"] for message in published] == ["steps"]
    assert 'Could not publish to the queue "misspelt": QueueNotFound' in caplog.text


def test_a_message_has_time_for_the_longest_call(app, published):
    app.conf.task_time_limit = 1
    start("succeed")

    assert min(published[0]["timelimit"]) > timedelta(minutes=5).total_seconds()
