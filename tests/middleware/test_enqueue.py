"""Middleware at the moment when a job is made, and around listeners, on both drivers."""

from datetime import timedelta

import pytest

from django_statekit import ChartError, Executor, Invoke, Machine, State, To
from django_statekit.middleware import EnqueueMiddleware, Logging, Route, Unique
from django_statekit.models import Job
from tests.app.models import Thing


class OffPeak(EnqueueMiddleware):
    def on_enqueue(self, call, job):
        if call.payload == "never":
            raise PermissionError
        job.queue, job.delay = "night", call.payload


def chart(heard, *middleware):
    work = Invoke(lambda call: heard.append("call"), name="f", middleware=middleware, on_done="a")
    tell = To(do=lambda step: step.emit("told", step.payload))
    states = {"a": State(on={"work": "b", "tell": tell}), "b": State(invoke=work)}
    machine = Machine("m", initial="a", states=states)
    machine.on_output("told", middleware=middleware)(lambda call: heard.append(call.payload))
    return machine


@pytest.fixture(params=["row", "executor"])
def start(request, mount, clock):
    if request.param == "row":
        return lambda machine: mount(machine).objects.create()
    return lambda machine: Executor(machine, clock=clock)


def test_it_delays_a_call(start, clock):
    heard = []
    start(chart(heard, OffPeak())).send("work", timedelta(hours=1))
    clock.advance(3599)
    assert heard == []
    clock.advance(1)
    assert heard == ["call"]


def test_delayed_outputs_stay_in_order(start, clock):
    heard = []
    driver = start(chart(heard, OffPeak()))
    for delay in (20, 10, 30):
        driver.send("tell", delay)
    clock.advance(20)
    assert heard == [20, 10]
    clock.advance(10)
    assert heard == [20, 10, 30]


@pytest.mark.parametrize("event", ["work", "tell"])
@pytest.mark.parametrize(("payload", "error"), [("never", PermissionError), ("soon", TypeError)])
def test_raising_refuses_the_step(start, clock, event, payload, error):
    heard = []
    driver = start(chart(heard, OffPeak()))
    with pytest.raises(error):
        driver.send(event, payload)
    driver.send("tell", 0)
    clock.advance(0)
    assert heard == [0]


def test_the_innermost_chooses_the_queue(mount, clock):
    mount(chart([], Route("day"), OffPeak(), Route(lambda call: None)))
    row = Thing.objects.create()
    row.send("tell", 1)
    row.send("work", 1)
    assert list(Job.objects.values_list("queue", flat=True)) == ["night", "night"]


def test_it_wraps_a_listener_and_logs_at_the_given_level(start, clock, caplog):
    heard = []
    caplog.set_level(5)
    start(chart(heard, Logging(success=7))).send("tell", "news")
    clock.advance(0)
    levels = [each.levelno for each in caplog.records if each.name == "django_statekit.middleware"]
    assert (heard, levels) == (["news"], [7])


def test_a_listener_cannot_be_unique():
    with pytest.raises(ChartError, match="Unique is for invocations"):
        chart([], Unique(str))
