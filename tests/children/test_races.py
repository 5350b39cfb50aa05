"""Real threads and commits. Nothing here waits for a join's periodic look."""

import random
import threading
from functools import partial

import pytest
from django.db import connection, transaction
from django.db.models import F

from django_statekit import SYSTEM
from django_statekit.jobs import inline_worker
from django_statekit.lifecycle.rules import STEP_LEASE
from django_statekit.models import Job
from django_statekit.rows import joins
from faults.processes import wait_until
from tests.children.models import Parcel, Truck
from tests.helpers import events, fresh

work = partial(inline_worker.run_due, "default")


def truck_with(count, *, ship=True):
    truck = Truck.objects.create()
    parcels = [truck.parcels.create() for _ in range(count)]
    if ship:
        truck.send("ship")
        work()
    return truck, *parcels


def interleave(together, held, meanwhile):
    """`meanwhile` runs and commits while `held` is uncommitted. SQLite has one writer at a time."""
    if connection.vendor == "sqlite":
        return together(held, meanwhile)
    written, finished = threading.Event(), threading.Event()

    def first():
        with transaction.atomic():
            held()
            written.set()
            assert finished.wait(20), "The other thread waited for a lock."

    def second():
        assert written.wait(20)
        meanwhile()
        finished.set()

    return together(first, second)


def assert_fired_once(truck):
    # A step whose row was busy is handed back for a moment. A join that missed its notice waits.
    pending = Job.objects.filter(status=Job.Status.PENDING)
    wait_until(lambda: not (work() or pending.exists()), "the pending jobs to be run")
    assert events(truck) == ["create", "ship", "result"]


def test_the_last_two_children_finish_at_the_same_moment(together):
    truck, one, other = truck_with(2)
    interleave(together, lambda: one.send("deliver"), lambda: (other.send("lose"), work()))
    assert_fired_once(truck)
    assert fresh(truck).counts == {"delivered": 1, "lost": 1}


def test_the_parent_enters_and_looks_before_a_child_commits(together):
    truck, parcel = truck_with(1, ship=False)
    interleave(together, lambda: parcel.send("deliver"), lambda: (truck.send("ship"), work()))
    assert_fired_once(truck)


def test_a_child_finishes_before_the_parent_commits(together):
    truck, parcel = truck_with(1, ship=False)
    interleave(together, lambda: truck.send("ship"), lambda: (parcel.send("deliver"), work()))
    assert_fired_once(truck)


def test_a_child_is_deleted_while_the_other_finishes(together):
    truck, one, other = truck_with(2)
    interleave(together, one.delete, lambda: (other.send("lose"), work()))
    assert_fired_once(truck)


def test_a_child_that_is_swapped_for_another_keeps_the_parent_waiting(together):
    truck, parcel = truck_with(1)
    interleave(together, lambda: (parcel.send("lose"), truck.parcels.create()), work)
    work()
    assert fresh(truck).state == "shipping"


def test_a_worker_that_dies_while_it_looks_loses_nothing(transactional_db, monkeypatch):
    truck, parcel = truck_with(1)
    parcel.send("deliver")
    check = joins.check

    def die(*args):
        check(*args)
        raise SystemExit

    monkeypatch.setattr(joins, "check", die)
    with pytest.raises(SystemExit):
        work()
    monkeypatch.undo()
    assert fresh(truck).state == "shipping"
    Job.objects.update(due_at=F("due_at") - STEP_LEASE)  # The dead worker's lease runs out.
    assert_fired_once(truck)


def test_children_go_in_every_way_while_two_workers_run(together):
    spare = Truck.objects.create()
    ways = [
        lambda parcel: parcel.send("deliver"),
        lambda parcel: Parcel.objects.filter(pk=parcel.pk).send("lose"),
        lambda parcel: parcel.state_machine.force("lost", actor=SYSTEM, reason="Gone"),
        lambda parcel: parcel.delete(),
        lambda parcel: spare.parcels.add(parcel),
        lambda parcel: parcel.send("move", spare.pk),
    ]
    chance, trucks = random.Random(17), [truck_with(3, ship=False) for _ in range(12)]
    shares = [[partial(truck.send, "ship") for truck, *_ in trucks]]
    shares += [[partial(chance.choice(ways), each[n]) for each in trucks] for n in (1, 2, 3)]
    in_step, running = threading.Barrier(len(shares), timeout=30), set(range(len(shares)))

    def run(number):
        try:
            for action in shares[number]:
                in_step.wait()
                action()
        finally:
            running.discard(number)

    def keep_working():
        while running:
            work()

    together(*(partial(run, number) for number in range(len(shares))), keep_working, keep_working)
    for truck, *_ in trucks:
        assert_fired_once(truck)
    assert not Job.objects.exists()
