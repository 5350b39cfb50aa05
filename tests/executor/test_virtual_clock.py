from datetime import UTC, datetime, timedelta, timezone

import pytest

from django_statekit import NeverSettles, VirtualClock

START = datetime(2030, 1, 1, tzinfo=UTC)


class Alarms:
    def __init__(self, clock, log, *seconds):
        self.clock, self.log, self.seconds = clock, log, list(seconds)
        clock.attach(self)

    def next_due(self):
        return START + timedelta(seconds=self.seconds[0]) if self.seconds else None

    def run_due(self):
        self.log.append((self.seconds.pop(0), (self.clock.now() - START).total_seconds()))


def test_sources_run_in_order_each_at_its_time_and_time_never_goes_back():
    clock, log = VirtualClock(START), []
    Alarms(clock, log, -5, 3, 11)
    Alarms(clock, log, 2, 10)
    clock.detach(Alarms(clock, log, 1))
    clock.advance(10)
    assert log == [(-5, 0), (2, 2), (3, 3), (10, 10)]
    clock.advance(timedelta(seconds=0.5))
    assert clock.now() == START + timedelta(seconds=10.5)


def test_it_tells_utc():
    assert VirtualClock(START.astimezone(timezone(timedelta(hours=2)))).now().tzinfo is UTC


def test_it_cannot_be_turned_back():
    with pytest.raises(ValueError, match="zero seconds or more"):
        VirtualClock().advance(-1)


def test_work_that_is_always_due_is_an_error():
    clock = VirtualClock(START)
    Alarms(clock, [], *[0] * 5000)
    with pytest.raises(NeverSettles, match="cannot move on"):
        clock.advance(1)
