import asyncio
import threading
import time
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import OperationalError, connection, transaction
from django.db.transaction import TransactionManagementError

from django_statekit.rows import async_waiting
from tests.app.models import Order
from tests.helpers import fresh


@pytest.fixture
def order(db):
    order = Order.objects.create()
    order.send("checkout")
    return order


@pytest.fixture(params=["wait_for", "await_for"])
def wait(request):
    def wait(row, *paths, timeout=0):
        method = getattr(row.state_machine, request.param)
        return (method if request.param == "wait_for" else async_to_sync(method))(
            *paths, timeout=timeout
        )

    return wait


def test_a_state_that_the_row_is_in(order, wait):
    assert wait(order, "cancelled", "awaiting_payment") == "awaiting_payment"


def test_the_earliest_state_that_it_has_passed_through_since_it_was_read(order, wait):
    order.note = "unsaved"
    for event in ("pay", "hold"):
        fresh(order).send(event)
    assert wait(order, "on_hold", "awaiting_payment", "cart", "fulfilment") == "fulfilment"
    assert (order.state, order.note) == ("on_hold", "unsaved")
    assert wait(order, "fulfilment") is None


def test_virtual_time_moves_as_far_as_the_step(clock, order, wait):
    start = clock.now()
    assert wait(order, "expired", timeout=60) is None
    assert clock.now() - start == timedelta(seconds=60)
    assert wait(order, "expired", timeout=timedelta(days=1)) == "expired"
    assert clock.now() - start == timedelta(minutes=30)


def test_inside_atomic_it_raises(order, wait):
    with transaction.atomic(), pytest.raises(TransactionManagementError, match="inside atomic"):
        wait(order, "awaiting_payment")


def test_bad_arguments(order, wait):
    with pytest.raises(ValueError, match='Did you mean "expired"'):
        wait(order, "expird")
    with pytest.raises(TypeError, match="needs a state"):
        wait(order)
    with pytest.raises(ValueError, match="-1"):
        wait(order, "expired", timeout=-1)
    with pytest.raises(ValueError, match="not been saved"):
        wait(Order(), "expired")


def test_a_deleted_row_raises_even_if_its_key_is_used_again(transactional_db, order, wait):
    fresh(order).delete()
    Order.objects.create(pk=order.pk)
    with pytest.raises(Order.DoesNotExist):
        wait(order, "cart", timeout=30)


def test_a_row_that_got_there_and_was_deleted(order, wait):
    (other := fresh(order)).send("cancel")
    other.delete()
    assert wait(order, "cancelled") == "cancelled"


def test_a_step_on_another_connection(together, order, wait):
    def cancel():
        time.sleep(0.05)
        fresh(order).send("cancel")

    assert together(lambda: wait(order, "cancelled", timeout=30), cancel)[0] == "cancelled"
    assert order.state == "cancelled"


def test_the_timeout_cancels_nothing(transactional_db, order, wait):
    assert wait(order, "expired", timeout=0.05) is None
    assert order.state_machine.jobs().count() == 1


def pollers():
    return [thread for thread in threading.enumerate() if "statekit waiters" in thread.name]


def test_async_waiters_share_one_thread_and_let_go_of_their_connection(transactional_db):
    for thread in pollers():
        thread.join()
    orders, threads = [Order.objects.create() for _ in range(30)], threading.active_count()

    async def main():
        handles = [order.state_machine for order in orders]
        tasks = [asyncio.create_task(h.await_for("awaiting_payment", timeout=30)) for h in handles]
        while len(async_waiting._pollers.waiters.get("default", ())) < len(tasks):
            await asyncio.sleep(0.01)
        assert threading.active_count() <= threads + 2  # the event loop's, and the poller
        assert await sync_to_async(lambda: connection.connection)() is None
        tasks.pop().cancel()
        await Order.objects.all().asend("checkout")
        return await asyncio.gather(*tasks)

    assert async_to_sync(main)() == ["awaiting_payment"] * 29
    for thread in pollers():
        thread.join(30)
    assert pollers() == []


def test_async_waiters_outlast_a_lost_connection(transactional_db, order, monkeypatch):
    failures, read_marks = [OperationalError("lost")] * 2, async_waiting.read_marks

    def read_or_fail(*args):
        if failures:
            raise failures.pop()
        return read_marks(*args)

    monkeypatch.setattr(async_waiting, "read_marks", read_or_fail)
    await_for = async_to_sync(order.state_machine.await_for)
    with pytest.raises(OperationalError):
        await_for("awaiting_payment", timeout=0)
    assert await_for("awaiting_payment", timeout=30) == "awaiting_payment"
