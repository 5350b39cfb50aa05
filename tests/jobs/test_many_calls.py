"""One worker going through several due calls."""

import sys
from datetime import timedelta

import pytest

from django_statekit import Invoke, Machine, State
from django_statekit.jobs import claims, inline_worker
from django_statekit.models import Job
from tests.app.models import Thing

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("write_path")]


class Killed(BaseException):
    pass


@pytest.fixture
def calls():
    return []


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def charging(mount, clock, calls, refunds):
    """Three rows whose calls are due. `during` has what to do inside each row's first attempt."""

    def make(during=(), rows=3, after=None):
        def charge(call):
            calls.append(number := call.instance.count)
            if call.attempt == 1 and number in during:
                during[number](call)
            return number

        invoke = Invoke(charge, timeout=30, on_done="paid", compensate=refunds.append)
        states = {
            "charging": State(invoke=invoke, on={"cancel": "cancelled"}, after=after or {}),
            "paid": State(),
            "cancelled": State(),
        }
        mount(Machine("m", initial="charging", states=states))
        return [Thing.objects.create(count=number) for number in range(rows)]

    return make


def states():
    return list(Thing.objects.order_by("count").values_list("state", flat=True))


def job_of(number):
    return Job.objects.get(object_id=Thing.objects.get(count=number).pk, kind="invocation")


def test_each_call_runs_once_however_many_are_due(charging, calls):
    charging(rows=120)
    inline_worker.run_due("default")
    assert calls == list(range(120))
    assert set(states()) == {"paid"}


def test_a_success_is_stored_before_the_next_call_starts(charging, clock, calls):
    def die(call):
        raise Killed

    charging({1: die})
    with pytest.raises(Killed):
        inline_worker.run_due("default")
    assert (job_of(0).effect, job_of(0).result) == ("done", {"value": 0})
    assert (job_of(2).status, job_of(2).attempts) == ("pending", 0)
    clock.advance(timedelta(hours=1))
    assert (states(), calls) == (["paid"] * 3, [0, 1, 2, 1])


def test_a_job_that_cannot_be_claimed_does_not_cost_the_success_before_it(
    charging, calls, monkeypatch
):
    broken, read_row = charging()[1], claims.read_rows

    def read_unless_broken(db, bound, model, jobs):
        is_broken = any(job.object_id == str(broken.pk) for job in jobs)
        return 1 / 0 if is_broken else read_row(db, bound, model, jobs)

    monkeypatch.setattr(claims, "read_rows", read_unless_broken)
    inline_worker.run_due("default")
    assert (states(), calls) == (["paid", "charging", "paid"], [0, 2])
    assert (job_of(1).attempts, job_of(1).step_failures) == (0, 1)


def test_a_shutdown_during_the_next_claim_keeps_the_success_before_it(charging, monkeypatch):
    next_row, read_row = charging()[1], claims.read_rows

    def read_or_exit(db, bound, model, jobs):
        is_next = jobs[0].object_id == str(next_row.pk)
        return sys.exit() if is_next else read_row(db, bound, model, jobs)

    monkeypatch.setattr(claims, "read_rows", read_or_exit)
    with pytest.raises(SystemExit):
        inline_worker.run_due("default")
    assert (job_of(0).effect, job_of(1).attempts) == ("done", 0)


def test_a_call_that_was_cancelled_as_it_ran_is_compensated(charging, refunds):
    charging({0: lambda call: call.instance.send("cancel")})
    inline_worker.run_due("default")
    assert states() == ["cancelled", "paid", "paid"]
    assert [call.result for call in refunds] == [0]


def test_a_call_that_the_one_before_cancelled_does_not_run(charging, calls, refunds):
    rows = charging({0: lambda call: rows[1].send("cancel")})
    inline_worker.run_due("default")
    assert (states(), calls, refunds) == (["paid", "cancelled", "paid"], [0, 2], [])


def test_a_success_that_has_lost_its_lease_is_not_applied(charging):
    charging({0: lambda call: Job.objects.filter(pk=call.key).update(token="another")})
    inline_worker.run_due("default")
    assert states() == ["charging", "paid", "paid"]
    assert (job_of(0).token, job_of(0).effect) == ("another", "late")


def test_the_next_rows_deadline_holds(charging, lag, calls):
    charging({0: lambda call: lag(timedelta(seconds=20))}, after={10: "cancelled"})
    inline_worker.run_due_calls("default")
    assert (states(), calls) == (["cancelled"] * 3, [0])
