"""Steps that no savepoint can undo. `tests/processes` has real deaths and hangs."""

from contextlib import suppress
from datetime import timedelta

import pytest
from django.db import connection

from django_statekit import Invoke, Machine, State, To
from django_statekit.jobs import inline_worker
from django_statekit.models import Job, retry_job
from tests.app.models import Thing

pytestmark = pytest.mark.django_db(
    transaction=True, available_apps=["django_statekit", "tests.app"]
)


class Killed(BaseException):
    pass


def run_with_restarts(clock, seconds):
    for _ in range(seconds):
        with suppress(Killed):
            clock.advance(1)


def states():
    return list(Thing.objects.order_by("pk").values_list("state", flat=True))


@pytest.fixture
def deaths():
    return []


@pytest.fixture
def kill(deaths):
    def kill(step):
        if step.instance.count:
            deaths.append(step.instance.pk)
            raise Killed

    return kill


@pytest.mark.parametrize("cause", ["timer", "result"])
def test_a_step_that_kills_its_worker_is_set_aside_until_retried(mount, clock, kill, deaths, cause):
    step, on = To("b", do=kill), {"poke": To()}
    if cause == "timer":
        first = State(after={1: step}, on=on)
    else:
        first = State(invoke=Invoke(lambda call: None, name="work", on_done=step), on=on)
    mount(Machine("m", initial="a", states={"a": first, "b": State()}))
    rows = [Thing.objects.create(count=count) for count in (0, 0, 1, 0)]

    run_with_restarts(clock, 30)

    assert (states(), deaths) == (["b", "b", "a", "b"], [rows[2].pk] * 3)
    assert rows[2].send("poke").target == "a"
    Thing.objects.update(count=0)
    retry_job(Job.objects.get(status="failed"))
    clock.advance(0)
    assert states() == ["b"] * 4


def test_the_timer_that_leads_to_a_deadly_one_is_not_blamed(mount, clock, kill):
    chart = {"a": State(after={1: "b"}), "b": State(after={0: To("c", do=kill)}), "c": State()}
    mount(Machine("m", initial="a", states=chart))
    Thing.objects.create(count=1)

    run_with_restarts(clock, 40)

    assert states() == ["b"]
    assert Job.objects.get(status="failed").name.startswith("b|")


def test_a_deadline_holds_for_a_timer_that_a_dead_worker_had_taken(mount, clock, kill):
    first = State(after={1: To("late", do=kill)}, on={"pay": "paid"})
    late = State(on={"pay": To()})
    mount(Machine("m", initial="a", states={"a": first, "late": late, "paid": State()}))
    Thing.objects.create(count=1)
    innocent = Thing.objects.create()
    run_with_restarts(clock, 1)

    assert innocent.send("pay").target == "late"


def test_a_step_that_breaks_a_foreign_key_is_set_aside(mount, clock):
    def orphan(step):
        if step.instance.count:
            step.instance.parent_id = 10**6

    first = State(after={1: To("b", do=orphan)}, on={"poke": To()})
    mount(Machine("m", initial="a", states={"a": first, "b": State()}))
    rows = [Thing.objects.create(count=count) for count in (0, 1, 0)]

    # MySQL checks at once, where a savepoint can undo it, so it gets all of a step's retries.
    at_commit = connection.features.can_defer_constraint_checks
    clock.advance(timedelta(seconds=10 if at_commit else 3600))

    assert states() == ["b", "a", "b"]
    assert "IntegrityError" in Job.objects.get(status="failed").last_error
    assert rows[1].send("poke").target == "a"


def test_a_result_that_came_in_time_beats_the_timer_on_its_last_try(mount, clock, lag):
    deaths = [Killed, Killed]

    def die_twice(step):
        if deaths:
            raise deaths.pop()

    invoke = Invoke(lambda call: None, name="work", on_done=To("paid", do=die_twice))
    first = State(invoke=invoke, after={60: "late"})
    mount(Machine("m", initial="a", states={"a": first, "paid": State(), "late": State()}))
    Thing.objects.create()
    while deaths:
        run_with_restarts(clock, 1)

    lag(timedelta(minutes=5))
    inline_worker.run_due("default")

    assert states() == ["paid"]
