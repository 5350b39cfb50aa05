import time
from datetime import UTC, date, datetime, timedelta
from types import SimpleNamespace

import pytest

from django_statekit import At, State, To

from .helpers import chart

DAY = timedelta(days=1)
CLOCKS_GO_BACK = date(2030, 11, 3)


@pytest.fixture(autouse=True)
def new_york(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/New_York")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("value", "offset", "due"),
    [
        (CLOCKS_GO_BACK, DAY, datetime(2030, 11, 4, 5, tzinfo=UTC)),
        (CLOCKS_GO_BACK + DAY, -DAY, datetime(2030, 11, 3, 4, tzinfo=UTC)),
        (date(2030, 3, 10), DAY, datetime(2030, 3, 11, 4, tzinfo=UTC)),
        (datetime(2030, 11, 3, 4, tzinfo=UTC), DAY, datetime(2030, 11, 4, 4, tzinfo=UTC)),
    ],
)
def test_days_after_a_date_end_at_local_midnight(value, offset, due):
    machine = chart({"a": State(after={At("day", offset): To()})})
    [(_, started)] = machine.start(instance=SimpleNamespace(day=value)).timers
    assert started == due


def test_a_deadline_that_fired_an_hour_early_does_not_fire_again():
    machine = chart({"a": State(after={At("day", DAY): To()}, on={"go": To()})})
    timers = {"a|after day+1d": ["2030-11-04T04:00:00+00:00", True]}
    snapshot = machine.load({"value": "a", "timers": timers})
    assert not machine.transition(
        snapshot, "go", instance=SimpleNamespace(day=CLOCKS_GO_BACK)
    ).timers
    assert machine.transition(snapshot, "go", instance=SimpleNamespace(day=date(2031, 1, 1))).timers
