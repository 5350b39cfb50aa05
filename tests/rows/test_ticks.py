from datetime import UTC, datetime, timedelta

import pytest
from dateutil.relativedelta import relativedelta
from django.db.models import F

from django_statekit import SYSTEM, Every, Machine, State, To
from django_statekit.changes.states import MoveState
from django_statekit.checks.charts import check_charts
from django_statekit.maintenance.doctor import RowScan
from django_statekit.maintenance.rewriting import StoredMachine
from django_statekit.models import Job, discard_job
from django_statekit.rows.bound_machine import machine_of
from django_statekit.testing import virtual_time
from tests.app.models import Thing
from tests.charts.helpers import explode
from tests.helpers import fresh

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("write_path")]

DAY = timedelta(days=1)
START = datetime(2027, 1, 31, 9, tzinfo=UTC)
MONTHLY = Every(relativedelta(months=1), since="due_at", tz="UTC")


@pytest.fixture
def clock(db):
    with virtual_time(START) as clock:
        yield clock


@pytest.fixture
def fired():
    return []


def shift_field(step):
    step.instance.due_at = F("due_at") + step.payload


@pytest.fixture
def deploy(mount, clock, fired):
    def note(step):
        fired.append((f"{step.now:%m-%d}", step.payload["tick"]))

    def deploy(every=MONTHLY, do=note, name="active", target=None):
        on = {"pause": "paused", "move": To(do=shift_field)}
        states = {
            name: State(after={every: To(target, do=do)} if every else {}, on=on),
            "paused": State(on={"resume": name}),
            "charging": State(after={60: name}),
        }
        return mount(Machine("m", initial=name, states=states))

    return deploy


@pytest.mark.parametrize("target", [None, "charging", "active"])
def test_each_tick_fires_once_whether_or_not_the_state_is_left(deploy, clock, fired, target):
    deploy(target=target).objects.create(due_at=START)
    clock.advance(90 * DAY)
    assert fired == [("02-28", 1), ("03-31", 2), ("04-30", 3)]
    assert Job.objects.count() == 1


def test_the_first_tick_is_the_first_after_entry(deploy, clock, fired):
    deploy().objects.create(due_at=START - relativedelta(years=1, days=16))
    clock.advance(20 * DAY)
    assert fired == [("02-15", 13)]


def test_ticks_missed_in_an_outage_fire_once(deploy, lag, fired):
    row = deploy().objects.create(due_at=START)
    lag(70 * DAY)
    row.send("pause")
    row.send("resume")
    assert fired == [("04-11", 2)]
    assert Job.objects.get().due_at == datetime(2027, 4, 30, 9, tzinfo=UTC)


def test_a_tick_that_fell_due_elsewhere_fires_on_return(deploy, clock, fired):
    deploy().objects.bulk_create([Thing(due_at=START), Thing(due_at=START)])
    Thing.objects.all().send("pause")
    clock.advance(30 * DAY)
    Thing.objects.all().send("resume")
    clock.advance(30 * DAY)
    assert fired == [("03-02", 1)] * 2 + [("03-31", 2)] * 2


def test_force_repeats_no_tick(deploy, clock, fired):
    row = deploy().objects.create(due_at=START)
    clock.advance(28 * DAY)
    row.state_machine.force("active", actor=SYSTEM, reason="test")
    clock.advance(DAY)
    assert fired == [("02-28", 1)]


def test_it_follows_its_field(deploy, clock, fired):
    row = deploy().objects.create()
    assert not Job.objects.exists()
    row.due_at = START
    row.save()
    clock.advance(29 * DAY)
    Thing.objects.update(due_at=F("due_at") - 10 * DAY)
    clock.advance(25 * DAY)
    assert fired == [("02-28", 1), ("03-21", 2)]


def by_save(row, shift):
    row.due_at += shift
    row.save()


def by_way_of_none(row, shift):
    since = row.due_at
    for row.due_at in (None, since + shift):
        row.save()


def by_action(row, shift):
    row.send("move", shift)


@pytest.mark.parametrize("move", [by_save, by_way_of_none, by_action])
@pytest.mark.parametrize(
    ("days", "second"), [([1], "04-01"), ([20, 20, -1], "05-11"), ([-3], "03-28")]
)
def test_moving_its_field_a_little_repeats_no_tick(deploy, clock, fired, move, days, second):
    row = deploy().objects.create(due_at=START)
    clock.advance(28 * DAY)
    for shift in days:
        move(fresh(row), shift * DAY)
    clock.advance(80 * DAY)
    assert fired[:2] == [("02-28", 1), (second, 2)]


def test_moving_its_field_by_a_period_counts_anew(deploy, clock, fired):
    row = deploy().objects.create(due_at=START)
    clock.advance(28 * DAY)
    by_save(fresh(row), 28 * DAY)
    clock.advance(30 * DAY)
    assert fired == [("02-28", 1), ("03-28", 1)]


def test_an_empty_field_stops_it(deploy, clock, fired):
    deploy().objects.create(due_at=START)
    Thing.objects.update(due_at=None)
    clock.advance(40 * DAY)
    assert (fired, list(RowScan("default", machine_of(Thing)).run(id))) == ([], [])


def test_a_new_timer_owes_no_past_tick(deploy, clock, fired):
    deploy(every=None).objects.create(due_at=START)
    clock.advance(40 * DAY)
    deploy()
    scan = RowScan("default", machine_of(Thing), fix=True)
    assert (list(scan.run(id)), scan.fixed) == ([], 1)
    assert list(RowScan("default", machine_of(Thing)).run(id)) == []
    clock.advance(20 * DAY)
    assert fired == [("03-31", 2)]


def test_renaming_reaches_a_row_that_is_elsewhere(deploy, clock, fired):
    row = deploy().objects.create(due_at=START)
    row.send("pause")
    clock.advance(30 * DAY)
    StoredMachine("default", Thing._meta.get_field("state")).apply(MoveState("active", "live"))
    deploy(name="live")
    fresh(row).send("resume")
    clock.advance(0)
    assert fired == [("03-02", 1)]


def test_discarding_a_failed_tick_keeps_the_next(deploy, clock):
    deploy(Every(DAY), do=explode).objects.create()
    clock.advance(1.5 * DAY)
    discard_job(Job.objects.get(status="failed"))
    assert Job.objects.get().due_at == START + 2 * DAY


def test_deleting_the_row_ends_it(deploy, clock, fired):
    deploy(Every(DAY)).objects.create().delete()
    clock.advance(2 * DAY)
    assert (fired, Job.objects.count()) == ([], 0)


def test_since_must_name_a_date(deploy):
    deploy(Every(DAY, since="note"))
    [error] = [found for found in check_charts() if found.id.endswith("E005")]
    assert 'Every(since="note")' in error.msg
