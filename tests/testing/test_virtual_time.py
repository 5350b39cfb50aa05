from datetime import UTC, datetime, timedelta

import pytest
from django.test import TestCase, TransactionTestCase

from django_statekit import Invoke, Machine, State
from django_statekit.db import clock as machine_clock
from django_statekit.retry import Constant, Retry
from django_statekit.testing import place, virtual_time
from tests.app.models import Order, Thing
from tests.helpers import events, fresh


class InsideTestCase(TestCase):
    def test_advancing_fires_a_timer(self):
        with virtual_time() as clock:
            order = place(Order.objects.create(), "awaiting_payment")
            clock.advance(timedelta(days=3))
        assert fresh(order).state == "expired"
        assert machine_clock.virtual is None


class InsideTransactionTestCase(TransactionTestCase):
    test_advancing_fires_a_timer = InsideTestCase.test_advancing_fires_a_timer


def test_timers_calls_and_retries_run_in_order_at_their_own_times(mount):
    start, times = datetime(2031, 1, 1, tzinfo=UTC), []

    def flaky(call):
        times.append((clock.now() - start).total_seconds())
        return 1 / (call.attempt // 3)

    invoke = Invoke(flaky, retry=Retry(attempts=3, backoff=Constant(10)), on_done="c")
    states = {"a": State(after={60: "b"}), "b": State(invoke=invoke), "c": State()}
    with virtual_time(start) as clock:
        row = mount(Machine("m", initial="a", states=states)).objects.create()
        clock.advance(timedelta(days=3))
    assert (times, events(row)) == ([60, 70, 80], ["create", "after", "result"])


def test_place_sets_state_and_context_and_runs_no_action(mount):
    inner = State(entry=lambda step: 1 / 0, always="#a")
    b = State(initial="x", states={"x": inner})
    mount(Machine("m", initial="a", context={"n": 0}, states={"a": State(), "b": b}))
    row = fresh(place(Thing.objects.create(), "b", context={"n": 5}))
    assert (row.state, row.state_machine.snapshot.context) == ("b.x", {"n": 5})
    with pytest.raises(ValueError, match='no state "c"'):
        place(row, "c")
    with pytest.raises(ValueError, match="has not been saved"):
        place(Thing(), "b")
