from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from pydantic import SecretStr

from django_statekit import Event, EventRefused, Invoke, Machine, State, To
from django_statekit.jobs import inline_worker
from django_statekit.middleware import Route, ThrottleErrors, Unique
from django_statekit.models import Entry, Job, JobRefused, discard_job, retry_job
from django_statekit.retry import Exponential, Retry
from tests.app.models import Thing
from tests.rows.helpers import call_without_applying

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("write_path")]

DAY = timedelta(days=1)


class Killed(BaseException):
    """Leaves an attempt as a dead worker would: claimed, and never reported."""


def state(row):
    return Thing.objects.get(pk=row.pk).state


def test_retries_keep_their_key_and_types_and_the_result_is_applied(charging, clock, refunds):
    values = {"sum": Decimal("1.50"), "at": datetime.now(UTC), "id": uuid4()}
    calls, start = [], clock.now()

    def charge(call):
        calls.append((call.attempt, call.key, call.payload.copy(), clock.now() - start))
        call.payload.clear()
        if call.attempt < 3:
            raise ConnectionError
        return values

    results = []
    done = To("paid", do=lambda step: results.append(step.payload))
    row = charging(charge, values, retry=Retry(backoff=Exponential(1)), on_done=done)
    assert calls == []
    clock.advance(DAY)
    key = calls[0][1]
    assert calls == [(n, key, values, timedelta(seconds=s)) for n, s in [(1, 0), (2, 1), (3, 3)]]
    assert results == [values] == [row.state_machine.history().last().payload]
    assert (state(row), Job.objects.get().status, refunds) == ("paid", "applied", [])
    assert not row.state_machine.jobs().exists()


def test_an_async_function_is_awaited(charging, clock):
    async def charge(call):
        return await Thing.objects.filter(pk=call.instance.pk).acount()

    row = charging(charge)
    clock.advance(0)
    assert row.state_machine.history().last().payload == 1


def test_a_secret_reaches_the_call_but_not_history(charging, clock):
    @dataclass
    class Card:
        number: SecretStr

    seen = []
    charging(
        lambda call: seen.append(call.payload), {"number": "4242"}, {"pay": Event(payload=Card)}
    )
    clock.advance(0)
    assert seen[0].number.get_secret_value() == "4242"
    assert Entry.objects.get(event="pay").payload == {"number": "**********"}


def test_exhausted_attempts_take_on_error(charging, clock, refunds):
    row = charging(lambda call: 1 / 0)
    clock.advance(DAY)
    entry = row.state_machine.history().get(source="charging")
    assert (entry.target, entry.attempts) == ("declined", 3)
    assert (entry.payload["type"], entry.payload["uncertain"]) == ("ZeroDivisionError", True)
    assert [call.result for call in refunds] == [None]


def test_with_no_on_error_an_operator_retries_the_failed_job(charging, clock):
    row = charging(lambda call: 1 / call.instance.count, on_error=())
    clock.advance(DAY)
    job = row.state_machine.jobs().get()
    assert (state(row), job.status, job.attempts) == ("charging", "failed", 3)
    Thing.objects.update(count=1)
    retry_job(job)
    clock.advance(0)
    assert state(row) == "paid"
    with pytest.raises(JobRefused, match="already finished"):
        retry_job(job)


def test_leaving_the_state_cancels_a_call_that_has_not_started(charging, clock, refunds):
    calls = []
    row = charging(calls.append)
    row.send("cancel")
    assert not row.state_machine.jobs().exists()
    clock.advance(DAY)
    assert calls == refunds == []


def test_an_overdue_deadline_is_applied_before_a_call_starts(charging, lag):
    calls = []
    row = charging(calls.append, after={5: "cancelled"})
    lag(DAY)
    inline_worker.run_due_calls("default")
    assert (state(row), calls) == ("cancelled", [])


def test_a_result_that_arrives_after_a_cancel_is_compensated(charging, clock, refunds):
    seen = []

    def charge(call):
        seen.append(call.cancelled())
        call.instance.send("cancel")
        seen.append(call.cancelled())
        return Decimal(5)

    row = charging(charge)
    clock.advance(DAY)
    assert (state(row), seen) == ("cancelled", [False, True])
    [refund] = refunds
    assert (refund.result, refund.key) == (Decimal(5), Job.objects.get().id.hex)
    assert Job.objects.get().status == "abandoned"


def test_a_row_deleted_during_its_call_is_still_compensated(charging, clock, refunds):
    charging(lambda call: Thing.objects.all().delete()[0])
    clock.advance(DAY)
    assert [(call.instance, call.result, call.context) for call in refunds] == [(None, 1, {"n": 1})]


def test_a_call_that_always_kills_its_worker_runs_out_and_is_compensated(charging, clock, refunds):
    def charge(call):
        raise Killed

    row = charging(charge)
    for wait in (0, 30, 30):
        with pytest.raises(Killed):
            clock.advance(wait)
    clock.advance(29)
    assert (state(row), refunds) == ("charging", [])
    clock.advance(1)
    assert (state(row), [call.result for call in refunds]) == ("declined", [None])


def test_a_late_twin_of_an_applied_success_does_nothing(charging, clock, refunds, outlive_lease):
    def charge(call):
        if call.attempt == 1:
            outlive_lease()
        return call.attempt

    row = charging(charge)
    clock.advance(DAY)
    assert [e.payload for e in row.state_machine.history().filter(target="paid")] == [2]
    assert refunds == []


def test_a_success_after_its_blind_compensation_is_compensated(
    charging, clock, refunds, outlive_lease
):
    def charge(call):
        call.instance.send("cancel")
        outlive_lease()
        return "charged at last"

    charging(charge)
    clock.advance(DAY)
    assert [call.result for call in refunds] == [None, "charged at last"]


def test_a_raising_on_done_never_repeats_the_call(charging, clock):
    calls = []
    done = To("paid", do=lambda step: 1 / step.instance.count)
    row = charging(lambda call: calls.append(call.key), on_done=done)
    clock.advance(DAY)
    assert Job.objects.get().status == "failed"
    Thing.objects.update(count=1)
    retry_job(Job.objects.get())
    clock.advance(0)
    assert (state(row), len(calls)) == ("paid", 1)


def test_discarding_a_result_that_was_never_applied_compensates_it(charging, clock, refunds):
    row = charging(lambda call: "charged", on_done=To("paid", do=lambda step: 1 / 0))
    clock.advance(DAY)
    discard_job(Job.objects.get())
    clock.advance(0)
    assert (state(row), [call.result for call in refunds]) == ("charging", ["charged"])


def test_a_result_that_cannot_be_stored_fails_without_another_call(charging, clock, refunds):
    row = charging(lambda call: object())
    clock.advance(DAY)
    assert (state(row), len(refunds)) == ("declined", 1)
    assert row.state_machine.history().get(source="charging").payload["type"] == "Unstorable"


def test_unique_refuses_a_second_live_job_and_route_picks_the_queue(charging, clock):
    middleware = [Unique(lambda call: call.payload), Route(lambda call: f"q-{call.payload}")]
    first = charging(lambda call: None, "eu", middleware=middleware)
    second, third = Thing.objects.create(), Thing.objects.create()
    second.send("pay", "eu")
    assert first.state_machine.jobs().get().queue == "q-eu"
    clock.advance(0)
    third.send("pay", "eu")
    clock.advance(0)
    assert [state(row) for row in (first, second, third)] == ["paid", "declined", "paid"]
    assert second.state_machine.history().last().payload["type"] == "DuplicateJob"


def test_an_open_circuit_is_shared_by_rows_and_spends_no_attempt(charging, clock):
    calls = []

    def charge(call):
        if call.payload:
            raise ConnectionError
        calls.append((call.attempt, clock.now() - start))

    start, circuit = clock.now(), ThrottleErrors(failures=1, cooldown=60)
    charging(charge, True, middleware=[circuit], retry=Retry(attempts=1))
    Thing.objects.create().send("pay")
    clock.advance(DAY)
    assert calls == [(1, timedelta(seconds=60))]


def test_project_middleware_is_outermost(charging, clock, settings):
    order = []

    def layer(name):
        return lambda call, proceed: order.append(name) or proceed(call)

    settings.STATEKIT = {"MIDDLEWARE": [layer("project")]}
    charging(lambda call: order.append("call"), middleware=[layer("own")])
    clock.advance(0)
    assert order == ["project", "own", "call"]


def test_a_request_that_timed_out_may_have_charged(charging, clock, refunds):
    def charge(call):
        raise ConnectionError from TimeoutError()

    row = charging(charge)
    clock.advance(0)
    row.send("cancel")
    clock.advance(DAY)
    assert [call.result for call in refunds] == [None]


@pytest.mark.parametrize(("key", "levels"), [("k", 24), ("$k", 8), (1, 8)])
def test_every_database_stores_the_deepest_value_allowed(mount, clock, key, levels):
    def spread(step):
        step.emit("echo", step.payload)

    deep = "bottom"
    for _ in range(levels):
        deep = {key: deep}
    invoke = Invoke(lambda call: call.payload, on_done=To("a", do=spread))
    mount(Machine("m", initial="a", states={"a": State(on={"go": "b"}), "b": State(invoke=invoke)}))
    row = Thing.objects.create()
    with pytest.raises(EventRefused, match="deeper than the limit of 24"):
        row.send("go", {key: deep})
    row.send("go", deep)
    clock.advance(0)
    assert row.state_machine.history().last().outputs == [["echo", deep]]


def test_a_result_that_came_in_time_beats_an_overdue_timer(charging, lag, refunds):
    row = charging(lambda call: None, after={5: "cancelled"})
    call_without_applying(Job.objects.get(kind="invocation"))
    lag(DAY)
    inline_worker.run_due("default")
    assert (state(row), refunds) == ("paid", [])


def test_one_calls_result_cancels_the_rows_next_call(mount, clock):
    calls = []
    race = [Invoke(calls.append, name=name, on_done="b") for name in ("first", "second")]
    mount(Machine("m", initial="a", states={"a": State(invoke=race), "b": State()}))
    rows = [Thing.objects.create() for _ in range(3)]
    clock.advance(0)
    assert [call.instance.pk for call in calls] == [row.pk for row in rows]
    assert {state(row) for row in rows} == {"b"}
