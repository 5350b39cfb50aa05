from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_statekit import Executor, Invoke, Machine, State, To
from django_statekit.jobs import inline_worker, sweeps
from django_statekit.middleware import Limit, chain
from django_statekit.models import Job
from django_statekit.retry import Constant, Retry
from django_statekit.tables import LimitBucket
from tests.app.models import Thing

pytestmark = pytest.mark.django_db


class Killed(BaseException):
    pass


def by_count(call):
    return call.instance.count


def statekit(*arguments):
    call_command("statekit", *arguments, "--database=default", stdout=(said := StringIO()))
    return said.getvalue()


@pytest.fixture
def calls():
    """The second at which each began, and its row's count."""
    return []


@pytest.fixture
def chart(mount, clock, calls):
    began = clock.now()

    def make(*middleware, during=None, **options):
        def work(call):
            count = getattr(call.instance, "count", None)
            calls.append(((call.clock() - began).total_seconds(), count))
            return during and during(call)

        invoke = Invoke(work, middleware=middleware, timeout=30, on_done="done", **options)
        states = {"busy": State(invoke=invoke, on={"cancel": "done"}), "done": State()}
        mount(machine := Machine("m", initial="busy", states=states))
        return machine

    return make


def create(*counts):
    return [Thing.objects.create(count=count) for count in counts]


def times(calls):
    return [at for at, _ in calls]


def test_a_rate_holds_oldest_first_and_spends_no_attempt(chart, clock, calls):
    chart(Limit("gateway", rate=(2, 10)))
    create(*range(5))
    clock.advance(60)
    assert calls == [(0, 0), (0, 1), (10, 2), (10, 3), (20, 4)]
    assert set(Job.objects.values_list("status", "attempts")) == {("applied", 1)}


def test_a_rate_holds_in_every_window_not_just_in_fixed_ones(chart, clock, calls):
    chart(Limit("gateway", rate=(2, timedelta(seconds=10))))
    create(0)
    clock.advance(9)
    create(1, 2, 3)
    clock.advance(60)
    assert times(calls) == [0, 9, 10, 19]


def test_a_retry_counts_against_the_rate(chart, clock, calls):
    retry = Retry(attempts=3, backoff=Constant(1))
    chart(Limit("gateway", rate=(1, 10)), during=lambda call: 1 / (call.attempt - 1), retry=retry)
    create(0)
    clock.advance(60)
    assert times(calls) == [0, 10]


def test_one_keys_backlog_delays_no_other_and_is_left_alone(chart, clock, calls):
    chart(Limit("gateway", rate=(1, 10), key=by_count))
    create(*[1] * 60, 2)
    clock.advance(0)
    assert calls == [(0, 1), (0, 2)]
    assert set(Job.objects.filter(status="limited").values_list("due_at", flat=True)) == {None}

    with CaptureQueriesContext(connection) as queries:
        clock.advance(10)
    assert len(calls) == 3
    assert len(queries) < 70


def test_a_bucket_whose_next_call_waits_for_a_worker_is_left_alone(chart, lag, calls):
    chart(Limit("gateway", concurrency=1), queue="busy")
    first, _ = create(1, 2)
    statekit("pause", "gateway")
    inline_worker.run_due("default")
    statekit("resume", "gateway")

    def look_for(seconds):
        for _ in range(seconds):
            lag(timedelta(seconds=1))
            inline_worker.run_due("default", queues=["other"])
            yield LimitBucket.objects.get().checked_at

    assert len(set(look_for(30))) <= 6

    first.send("cancel")
    list(look_for(30))
    assert not Job.objects.filter(status="limited").exists()


def test_a_call_must_fit_all_its_limits(chart, clock, calls):
    chart(Limit("all", rate=(3, 10)), chain(Limit("each", rate=(2, 10), key=by_count)))
    create(1, 1, 1, 2, 2, 2)
    clock.advance(60)
    assert calls == [(0, 1), (0, 1), (0, 2), (10, 1), (10, 2), (10, 2)]


def test_concurrency_holds_while_a_call_takes_its_time(chart, clock, calls):
    chart(Limit("gateway", concurrency=2), during=lambda call: clock.advance(5))
    create(*range(3))
    clock.advance(60)
    assert times(calls) == [0, 0, 5]


def test_a_dead_workers_slot_comes_back_with_its_lease(chart, clock, calls):
    def die_once(call):
        if len(calls) == 1:
            raise Killed

    chart(Limit("gateway", concurrency=1), during=die_once)
    create(0, 1)
    with pytest.raises(Killed):
        inline_worker.run_due("default")
    clock.advance(60)
    assert calls == [(0, 0), (30, 0), (30, 1)]


def test_a_cancelled_or_deleted_row_gives_up_its_place(chart, clock, calls):
    chart(Limit("gateway", rate=(1, 10)))
    rows = create(*range(4))
    clock.advance(0)
    rows[1].send("cancel")
    rows[2].delete()
    clock.advance(60)
    assert calls == [(0, 0), (10, 3)]


def test_a_limit_that_a_deploy_adds_holds_the_jobs_already_stored(chart, clock, calls):
    chart()
    create(1, 1, 2)
    chart(Limit("gateway", rate=(1, 10), key=by_count))
    clock.advance(60)
    assert calls == [(0, 1), (0, 2), (10, 1)]


def test_a_limit_that_a_deploy_removes_lets_its_line_go(chart, clock, calls):
    chart(Limit("gateway", rate=(1, 10)))
    create(*range(4))
    clock.advance(0)
    chart()
    clock.advance(60)
    assert times(calls) == [0, 10, 10, 10]


def test_a_listener_keeps_its_order_under_a_limit(mount, clock):
    say = To(do=lambda step: [step.emit("said", word) for word in step.payload])
    machine, heard = Machine("m", initial="a", states={"a": State(on={"say": say})}), []
    limit = Limit("mail", rate=(1, 10))
    machine.on_output("said", middleware=[limit])(lambda call: heard.append(call.payload))
    mount(machine).objects.create().send("say", [1, 2, 3])
    clock.advance(10)
    assert heard == [1, 2]


def test_executors_on_one_clock_share_a_limit(chart, clock, calls):
    machine = chart(Limit("gateway", rate=(2, 10)))
    executors = [Executor(machine, clock=clock) for _ in range(5)]
    clock.advance(60)
    assert times(calls) == [0, 0, 10, 10, 20]
    assert {executor.snapshot.value for executor in executors} == {"done"}


def test_executors_take_turns_for_a_slot(chart, clock, calls):
    machine = chart(Limit("gateway", concurrency=1), during=lambda call: clock.advance(1))
    executors = [Executor(machine, clock=clock) for _ in range(2)]
    clock.advance(60)
    assert times(calls) == pytest.approx([0, 1], abs=0.05)
    assert {executor.snapshot.value for executor in executors} == {"done"}


def test_a_paused_limit_holds_every_key_and_is_not_overdue(chart, clock, calls):
    chart(Limit("gateway", key=by_count))
    assert statekit("pause", "gateway") == 'Paused "gateway" on "default".\n'
    create(1, 2)
    clock.advance(timedelta(days=2))
    assert calls == []
    assert [(job.status, job.limits) for job in Job.objects.all()] == [("limited", ["gateway"])] * 2
    assert statekit("doctor", "--jobs-only").splitlines() == [
        'default: 2 jobs are waiting on the limit "gateway", which has been paused for 2 days, '
        "0:00:00.",
        "No problems found.",
    ]

    assert statekit("resume", "gateway") == 'Resumed "gateway" on "default".\n'
    clock.advance(0)
    assert len(calls) == 2
    assert statekit("resume", "gateway") == '"gateway" was not paused.\n'


@pytest.mark.parametrize("command", ["pause", "resume"])
def test_a_misspelt_name_is_refused(chart, command):
    chart(Limit("gateway"))
    with pytest.raises(CommandError, match=r'"gatway"\. Did you mean "gateway"'):
        statekit(command, "gatway")


def test_the_sweep_removes_buckets_that_are_no_longer_used(chart, clock):
    chart(Limit("gateway", concurrency=1, rate=(5, 600), key=by_count))
    create(1, 2)
    for left in (2, 0):
        clock.advance(400)
        sweeps.sweep("default")
        assert LimitBucket.objects.count() == left


@pytest.mark.parametrize(
    "options",
    [
        {"name": ""},
        {"name": "a\0"},
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"rate": 10},
        {"rate": (0, 1)},
        {"rate": (1, 0)},
        {"rate": (1, float("nan"))},
        {"rate": (1, "s")},
        {"key": "shop"},
    ],
)
def test_a_bad_limit_is_refused_where_it_is_written(options):
    with pytest.raises((ValueError, TypeError), match="Limit"):
        Limit(**{"name": "gateway"} | options)


def test_two_limits_of_one_call_cannot_share_a_name():
    with pytest.raises(ValueError, match='two limits named "gateway"'):
        chain(Limit("gateway", concurrency=1), Limit("gateway", rate=(1, 1)))
