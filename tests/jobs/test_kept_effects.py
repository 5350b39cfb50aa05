"""`To(compensate=False)`."""

import json

import pytest

from django_statekit import ChartError, Executor, Final, Invoke, Machine, State, To, VirtualClock
from django_statekit.models import Job
from django_statekit.retry import Retry
from tests.charts.helpers import chart
from tests.helpers import fresh
from tests.rows.helpers import call_without_applying

KEEP = To("paid", compensate=False)


def lose_answer(call):
    raise ConnectionResetError


def payments(fn, refunds, captured=KEEP, **options):
    invoke = Invoke(
        fn, name="charge", timeout=30, compensate=refunds.append, on_done="paid", **options
    )
    charging = State(invoke=invoke, on={"captured": captured, "cancel": "cancelled"})
    return chart({"charging": charging, "paid": Final(), "cancelled": Final()})


@pytest.mark.parametrize(("event", "expected"), [("captured", 0), ("cancel", 1)])
@pytest.mark.parametrize("moment", ["running", "lease lost", "returned", "backing off"])
def test_the_effect_is_kept_whenever_the_event_comes(
    mount, clock, refunds, outlive_lease, moment, event, expected
):
    def charge(call):
        if moment == "backing off":
            raise ConnectionResetError
        if moment != "returned":
            fresh(row).send(event)
        if moment == "lease lost":
            outlive_lease()

    row = mount(payments(charge, refunds)).objects.create()
    call_without_applying(Job.objects.get())
    if moment in ("returned", "backing off"):
        type(row).objects.all().send(event)
    clock.advance(3600)
    assert min(len(refunds), 1) == expected
    assert not row.state_machine.jobs().exists()


def test_a_call_that_has_not_started_never_does(mount, clock, refunds):
    mount(payments(refunds.append, refunds)).objects.create().send("captured")
    clock.advance(3600)
    assert refunds == []


@pytest.mark.parametrize(("event", "expected"), [("captured", 0), ("cancel", 1)])
def test_in_an_executor(refunds, event, expected):
    executor = Executor(payments(lose_answer, refunds), clock=(clock := VirtualClock()))
    clock.advance(0)
    executor.send(event)
    clock.advance(3600)
    assert len(refunds) == expected


@pytest.mark.parametrize("target", ["paid", None])
@pytest.mark.parametrize(("compensate", "expected"), [(False, 0), (None, 1)])
def test_on_error_can_keep_an_unknown_outcome(mount, clock, refunds, target, compensate, expected):
    on_error = To(target, compensate=compensate)
    mount(
        payments(lose_answer, refunds, retry=Retry(attempts=1), on_error=on_error)
    ).objects.create()
    clock.advance(3600)
    assert len(refunds) == expected


def test_it_covers_only_the_calls_that_its_own_transition_leaves(refunds):
    def region(name, to):
        invoke = Invoke(lose_answer, name=name, compensate=lambda call: refunds.append(name))
        return State(initial="a", states={"a": State(invoke=invoke, on={"go": to}), "b": State()})

    regions = {"kept": region("kept", To("b", compensate=False)), "undone": region("undone", "b")}
    executor = Executor(chart(regions, parallel=True), clock=(clock := VirtualClock()))
    clock.advance(0)
    executor.send("go")
    clock.advance(3600)
    assert refunds == ["undone"]


@pytest.mark.parametrize(
    ("captured", "codes"),
    [("paid", ["done_but_compensated"]), (KEEP, []), (To("paid", compensate=True), [])],
)
def test_the_chart_must_say_which_it_means_and_xstate_keeps_the_answer(captured, codes):
    machine = payments(print, [], captured)
    again = Machine.from_xstate(json.dumps(machine.to_xstate()), **machine.xstate_options())
    for each in (machine, again):
        assert [finding.code for finding in each.lint()] == codes
        assert ("captured (no compensation)" in each.to_dot()) == (captured is KEEP)


def test_lint_sees_an_ancestors_event():
    invoke = Invoke(print, compensate=print, on_done="#paid")
    inner = State(initial="charging", states={"charging": State(invoke=invoke)}, on={"ok": "paid"})
    assert [f.state for f in chart({"open": inner, "paid": Final()}).lint()] == ["open"]


def test_a_function_is_no_answer():
    with pytest.raises(ChartError, match="must be True or False"):
        payments(print, [], To("paid", compensate=print))
