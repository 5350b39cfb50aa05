from datetime import timedelta

import pytest

from django_statekit import Final, Invoke, Machine, State
from django_statekit.db import clock as db_clock
from django_statekit.jobs import inline_worker
from tests.app.models import Thing


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def charging(mount, clock, refunds):
    """A row that has just entered a state which invokes `fn`."""

    def make(fn, payload=None, events=None, after=None, **options):
        defaults = {"on_done": "paid", "on_error": "declined", "compensate": refunds.append}
        invoke = Invoke(fn, name="charge", timeout=30, **defaults | options)
        states = {
            "new": State(on={"pay": "charging"}),
            "charging": State(invoke=invoke, on={"cancel": "cancelled"}, after=after or {}),
            "paid": State(),
            "declined": State(),
            "cancelled": Final(),
        }
        mount(Machine("m", initial="new", context={"n": 1}, events=events, states=states))
        row = Thing.objects.create()
        row.send("pay", payload)
        return row

    return make


@pytest.fixture
def outlive_lease(clock):
    """From inside a call: its lease ends and another worker does whatever is due."""

    def outlive():
        later = db_clock.virtual() + timedelta(seconds=31)
        db_clock.virtual = lambda: max(later, clock.now())
        inline_worker.run_due("default")

    return outlive
