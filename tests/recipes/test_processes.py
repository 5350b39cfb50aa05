"""Real processes, which race each other and are really killed."""

import multiprocessing
import signal
from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest
from django.db import connections
from django.utils import timezone

from django_statekit import EventRefused
from django_statekit.testing import virtual_time
from tests.recipes.models import Quota, Trip

pytestmark = pytest.mark.django_db(transaction=True)

fork = multiprocessing.get_context("fork")


def in_processes(count, work):
    connections.close_all()  # a child must not share its parent's connection
    workers = [fork.Process(target=work, daemon=True) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    return [worker.exitcode for worker in workers]


def run_due_at(moment):
    with virtual_time(moment) as clock:
        clock.advance(0)


def test_eight_workers_never_overspend_the_rate_limiter():
    key, allowed, gate = Quota.objects.create().pk, fork.Value("i"), fork.Barrier(8)

    def hammer():
        quota = Quota.objects.get(pk=key)
        gate.wait(30)
        for _ in range(20):
            with suppress(EventRefused):
                quota.send("request")
                with allowed.get_lock():
                    allowed.value += 1

    assert in_processes(8, hammer) == [0] * 8
    quota = Quota.objects.get()
    assert (allowed.value, quota.state) == (50, "limited")
    assert quota.state_machine.history().filter(event="request").count() == 50


@pytest.mark.parametrize(
    ("kills", "fails", "calls", "state"),
    [
        ({"pay": 1, "stock": 1, "ship": 1}, [], "pay pay stock stock ship ship", "completed"),
        (
            {"unstock": 1, "unpay": 1},
            ["ship"],
            "pay stock ship unstock unstock unpay unpay",
            "failed",
        ),
        ({"ship": 2}, [], "pay stock ship ship unship unstock unpay", "failed"),
        ({"stock": 2}, ["unstock"], "pay stock stock unstock", "compensation_failed"),
        ({"unpay": 2}, ["stock"], "pay stock unpay unpay", "compensation_failed"),
    ],
)
def test_a_saga_survives_workers_killed_at_every_step(kills, fails, calls, state):
    with virtual_time():
        trip = Trip.objects.create()
        trip.send("start", {"kills": kills, "fails": fails})
    deaths = sum(kills.values())
    for hour in range(deaths + 1):
        # Each worker starts after the lease of the one before has run out.
        work = partial(run_due_at, timezone.now() + timedelta(hours=hour))
        assert in_processes(1, work) == [-signal.SIGKILL if hour < deaths else 0]
    effects = list(trip.effect_set.order_by("pk").values_list("name", "key"))
    assert (Trip.objects.get().state, [name for name, _ in effects]) == (state, calls.split())
    steps = {(name.removeprefix("un"), key) for name, key in effects}
    assert len(steps) == len(dict(steps))
    assert not trip.state_machine.jobs().exists()
