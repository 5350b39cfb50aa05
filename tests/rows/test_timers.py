from datetime import timedelta

import pytest
from django.db import transaction
from django.db.models import F

from django_statekit import At, EventRefused, Machine, State, To
from django_statekit.models import Job, discard_job, retry_job
from tests.app.models import Order, Thing

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("write_path")]

HOUR = timedelta(hours=1)
TICK = timedelta(microseconds=1)


def state(row):
    return type(row).objects.get(pk=row.pk).state


def events(row):
    return [entry.event for entry in row.state_machine.history()][1:]


def test_a_timer_fires_once_and_never_early(clock):
    order = Order.objects.create()
    order.send("checkout")
    clock.advance(timedelta(minutes=30) - TICK)
    assert state(order) == "awaiting_payment"
    clock.advance(TICK)
    clock.advance(HOUR)
    assert events(order) == ["checkout", "statekit.after.awaiting_payment.30m"]
    assert (state(order), Job.objects.count()) == ("expired", 0)


def test_a_timer_belongs_to_one_visit(clock, mount):
    states = {"a": State(after={60: "b"}, on={"again": "a"}), "b": State()}
    row = mount(Machine("m", initial="a", states=states)).objects.create()
    first = Job.objects.get()
    clock.advance(40)
    row.send("again")
    first.save(force_insert=True)
    clock.advance(40)
    assert (state(row), Job.objects.count()) == ("a", 1)
    clock.advance(20)
    assert state(row) == "b"


def test_a_deadline_holds_with_no_worker(lag):
    order = Order.objects.create(state="awaiting_payment")
    lag(HOUR)
    with transaction.atomic():
        with pytest.raises(EventRefused, match='state "expired"'):
            Order.objects.get().send("pay")
        transaction.set_rollback(True)
    assert (state(order), Job.objects.count()) == ("awaiting_payment", 1)
    with pytest.raises(EventRefused, match='state "expired"'):
        order.send("pay")
    assert (order.state, state(order), Job.objects.count()) == ("expired", "expired", 0)


def test_an_overdue_timer_stays_applied_when_the_event_raises(lag, mount):
    def fail(step):
        step.instance.note = "half done"
        raise KeyError

    states = {"a": State(after={1: "b"}), "b": State(on={"go": To("a", do=fail)})}
    row = mount(Machine("m", initial="a", states=states)).objects.create()
    lag(HOUR)
    with pytest.raises(KeyError):
        row.send("go")
    assert (row.state, row.note) == Thing.objects.values_list("state", "note").get() == ("b", "")


def test_a_deadline_holds_even_if_its_job_was_lost(lag):
    order = Order.objects.create(state="awaiting_payment")
    Job.objects.all().delete()
    lag(HOUR)
    with pytest.raises(EventRefused, match='state "expired"'):
        order.send("pay")
    assert not Job.objects.exists()


def test_catch_up_inside_a_send_is_capped(mount):
    chart = Machine("m", initial="a", on={"poke": To()}, states={"a": State(after={0: "a"})})
    row = mount(chart).objects.create()
    assert row.send("poke").version == 102


def test_a_false_guard_uses_a_timer_up(clock, mount):
    states = {
        "a": State(after={1: To("b", guard=lambda step: False)}, on={"x": To()}),
        "b": State(),
    }
    row = mount(Machine("m", initial="a", states=states)).objects.create()
    clock.advance(HOUR)
    row.send("x")
    assert (events(row), Job.objects.count()) == (["statekit.after.a.1s", "x"], 0)


def test_a_timer_that_raises_holds_up_nothing_and_is_finally_parked(clock, mount, caplog):
    def divide(step):
        step.instance.note = str(1 // step.instance.count)

    states = {"a": State(after={1: To("b", do=divide)}, on={"poke": To()}), "b": State()}
    mount(Machine("m", initial="a", states=states))
    rows = [Thing.objects.create(count=count) for count in (1, 0, 1, 0)]
    clock.advance(1)
    assert [state(row) for row in rows] == ["b", "a", "b", "a"]
    assert rows[1].send("poke").version == 2
    assert rows[1].state_machine.jobs().get().attempts == 1
    clock.advance(HOUR)
    job = rows[1].state_machine.jobs().get()
    assert (job.status, job.attempts, job.due_at) == ("failed", 10, None)
    assert job.last_error.startswith("ZeroDivisionError: ")
    assert "ZeroDivisionError" in caplog.text
    assert "by zero" not in caplog.text

    Thing.objects.update(count=1)
    retry_job(job, actor="ops", reason="fixed")
    discard_job(rows[3].state_machine.jobs().get(), actor="ops")
    clock.advance(HOUR)
    assert events(rows[1]) == ["poke", "statekit.retry", "statekit.after.a.1s"]
    rows[3].send("poke")
    assert (events(rows[3]), Job.objects.count()) == (["statekit.discard", "poke"], 0)


def test_the_timer_of_a_deleted_row_is_dropped_and_spares_the_next_owner_of_its_key(clock):
    key = Order.objects.create(state="awaiting_payment").pk
    Order.objects.create(state="awaiting_payment")
    Order.objects.all().delete()
    clock.advance(timedelta(minutes=20))
    heir = Order.objects.create(pk=key, state="awaiting_payment")
    clock.advance(timedelta(minutes=20))
    assert (state(heir), Job.objects.count(), events(heir)) == ("awaiting_payment", 1, [])


class TestAt:
    @pytest.fixture
    def row(self, clock, mount):
        def postpone(step):
            step.instance.due_at = F("due_at") + HOUR

        a = State(after={At("due_at", offset=-HOUR): "b"}, on={"postpone": To(do=postpone)})
        mount(Machine("m", initial="a", states={"a": a, "b": State()}))
        return Thing.objects.create(due_at=clock.now() + 3 * HOUR)

    def fires_after(self, clock, row, duration):
        clock.advance(duration - TICK)
        assert state(row) == "a"
        clock.advance(TICK)
        assert state(row) == "b"

    def test_fires_at_the_field_plus_its_offset(self, clock, row):
        self.fires_after(clock, row, 2 * HOUR)

    @pytest.mark.parametrize("update_fields", [None, ["due_at"]])
    def test_follows_a_save(self, clock, row, update_fields):
        row.due_at = F("due_at") - HOUR
        row.save(update_fields=update_fields)
        self.fires_after(clock, row, HOUR)

    def test_follows_an_action(self, clock, row):
        row.send("postpone")
        assert Job.objects.get().due_at == clock.now() + 3 * HOUR

    def test_waits_if_sql_moved_the_field_later(self, clock, row):
        Thing.objects.update(due_at=F("due_at") + HOUR)
        self.fires_after(clock, row, 3 * HOUR)

    def test_null_switches_it_off(self, clock, row):
        row.due_at = None
        row.save()
        assert not Job.objects.exists()
        row.due_at = clock.now() + 2 * HOUR
        row.save()
        self.fires_after(clock, row, HOUR)
