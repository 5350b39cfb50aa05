import json
import random
from datetime import UTC, date, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from dateutil import tz
from dateutil.relativedelta import relativedelta

from django_statekit import ChartError, Every, Executor, Machine, State, To, VirtualClock
from django_statekit.charts.ticks import Schedule

from .helpers import chart, explode

DAY, MONTH = timedelta(days=1), relativedelta(months=1)
NEW_YORK = ZoneInfo("America/New_York")


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


def ticking(every, start, instance=None):
    seen, clock = [], VirtualClock(start)
    states = {
        "on": State(after={every: To(do=lambda step: seen.append(step.now))}, on={"off": "off"}),
        "off": State(on={"on": "on"}),
    }
    return Executor(chart(states), clock=clock, instance=instance), clock, seen


def test_a_short_month_shifts_nothing():
    _, clock, seen = ticking(Every(MONTH, tz="UTC"), utc(2027, 1, 31, 9))
    clock.advance(90 * DAY)
    assert seen == [utc(2027, 2, 28, 9), utc(2027, 3, 31, 9), utc(2027, 4, 30, 9)]


@pytest.mark.parametrize("zone", ["America/New_York", NEW_YORK, tz.gettz("America/New_York")])
@pytest.mark.parametrize(("period", "hours"), [(relativedelta(days=1), [9, 9]), (DAY, [9, 10])])
def test_only_a_relativedelta_counts_on_the_wall_clock(period, hours, zone):
    _, clock, seen = ticking(Every(period, tz=zone), datetime(2027, 3, 12, 9, tzinfo=NEW_YORK))
    clock.advance(2 * DAY)
    assert [moment.astimezone(NEW_YORK).hour for moment in seen] == hours


def test_the_zone_defaults_to_the_projects(settings):
    settings.TIME_ZONE = "America/New_York"
    row = SimpleNamespace(day=date(2027, 2, 15))
    _, clock, seen = ticking(Every(MONTH, since="day"), utc(2027, 3, 1), row)
    clock.advance(20 * DAY)
    assert seen == [datetime(2027, 3, 15, tzinfo=NEW_YORK)]


def test_without_since_each_visit_counts_anew():
    executor, clock, seen = ticking(Every(2 * DAY), utc(2027, 1, 1))
    clock.advance(DAY)
    assert executor.machine.dump(executor.send("off")) == {"value": "off", "format": 1}
    clock.advance(4 * DAY)
    executor.send("on")
    clock.advance(3 * DAY)
    assert seen == [utc(2027, 1, 8)]


def test_a_change_of_zone_brings_no_tick_back():
    row = SimpleNamespace(day=date(2027, 1, 1), zone="Asia/Tokyo")
    every = Every(MONTH, since="day", tz=lambda step: step.instance.zone)
    executor, clock, seen = ticking(every, utc(2027, 1, 2), row)
    row.zone = "America/New_York"
    clock.advance(30 * DAY)
    executor.send("off")
    executor.send("on")
    clock.advance(30 * DAY)
    assert seen == [utc(2027, 1, 31, 15), utc(2027, 3, 1, 5)]


def test_a_resumed_snapshot_fires_its_missed_ticks_once():
    executor, _, seen = ticking(Every(DAY), utc(2027, 1, 1))
    machine, clock = executor.machine, VirtualClock(utc(2027, 1, 9, 12))
    stored = json.loads(json.dumps(machine.dump(executor.snapshot)))
    with Executor(machine, machine.load(stored), clock):
        clock.advance(DAY)
    assert seen == [utc(2027, 1, 9, 12), utc(2027, 1, 10)]


def test_discarding_a_failed_tick_keeps_the_next():
    clock = VirtualClock(utc(2027, 1, 1))
    executor = Executor(chart({"a": State(after={Every(DAY): To(do=explode)})}), clock=clock)
    clock.advance(1.5 * DAY)
    executor.discard_failed()
    assert executor.next_due() == utc(2027, 1, 3)


def test_the_search_agrees_with_counting():
    chance = random.Random(1)
    for _ in range(200):
        period = chance.choice([MONTH, relativedelta(weeks=2), relativedelta(years=1), 9 * DAY])
        since = utc(2024, 1, 1) + timedelta(hours=chance.randrange(9000))
        schedule = Schedule(since, period, NEW_YORK)
        moment = schedule.tick(chance.randrange(30)) + timedelta(seconds=chance.randrange(-1, 2))
        counted = next(n for n in range(1, 99) if schedule.tick(n) > moment)
        assert schedule.first_after(moment) == counted


@pytest.mark.parametrize(
    ("every", "problem"),
    [
        (Every(0), "more than zero"),
        (Every("daily"), "not a duration"),
        (Every(relativedelta(month=1)), "such as months=1"),
        (Every(relativedelta(months=1, days=-40)), "does not move time forward"),
        (Every(DAY, tz="Mars/Base"), "no time zone 'Mars/Base'"),
        (Every(DAY, since=date(2027, 1, 1)), "must be the name of a date"),
    ],
)
def test_bad_options_are_refused(every, problem):
    with pytest.raises(ChartError, match=problem):
        chart({"a": State(after={every: To()})})


def test_it_shows_in_diagrams_and_survives_xstate():
    every = Every(MONTH, since="day", tz=lambda step: "UTC")
    machine = chart({"a": State(after={every: "a"})})
    assert "every 1mo since day" in machine.to_dot()
    again = Machine.from_xstate(json.dumps(machine.to_xstate()), **machine.xstate_options())
    assert {name: timer.delay for name, timer in again.chart.timers.items()} == dict.fromkeys(
        machine.chart.timers, every
    )
