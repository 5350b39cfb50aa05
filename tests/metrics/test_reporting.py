from dataclasses import replace

import pytest

from django_statekit import metrics
from django_statekit.middleware import Succeeded, ThrottleErrors, run_attempt
from django_statekit.retry import Constant, RetriesExhausted, Retry, Throttle, Throttled
from tests.middleware.calls import make_call, raises, succeeds


def counts(collector, **labels):
    names = ("attempts", "successes", "failures", "throttles", "exhaustions")
    return [collector.value(name, **labels) for name in names]


def test_each_measurement_arrives_with_its_labels(collector):
    for event in ("pay", "pay", "ship"):
        metrics.transition("order", event)
    metrics.refusal("order", "wrong_state")
    metrics.timer_lateness("order", 0.25)
    metrics.oldest_due("default", 9)
    metrics.oldest_due("default", 2)
    assert collector.value("transitions", machine="order") == 3
    assert collector.value("transitions", event="pay") == 2
    assert collector.value("refusals", code="wrong_state") == 1
    assert collector.observations("timer_lateness_seconds", machine="order") == [0.25]
    assert collector.value("oldest_due_seconds", database="default") == 2


def test_invocations_are_counted(collector):
    call, circuit = make_call(), [ThrottleErrors(2)]
    run_attempt(succeeds, call, circuit)
    run_attempt(raises(OSError()), call, circuit)
    run_attempt(raises(OSError()), replace(call, attempt=3), circuit)
    run_attempt(succeeds, call, circuit)
    assert counts(collector, machine="order", name="charge") == [3, 1, 2, 1, 1]


def test_retries_in_process_are_counted(collector):
    policy = Retry(backoff=Constant(0), throttle=Throttle(2), name="mail")
    for gave_up in (RetriesExhausted, Throttled):
        with pytest.raises(gave_up):
            policy.call(raises(OSError()), None)
    policy.call(succeeds, None)
    assert counts(collector, name="mail") == [5, 1, 4, 1, 1]


def test_a_broken_collector_breaks_nothing_and_is_logged_once(collector, caplog):
    collector.count = collector.observe = collector.gauge = None
    metrics.transition("order", "pay")
    metrics.timer_lateness("order", 1)
    metrics.oldest_due("default", 1)
    assert run_attempt(succeeds, make_call(), []) == Succeeded("ok")
    assert len(caplog.records) == 1


@pytest.mark.parametrize("wrong", [metrics.MemoryCollector, "shop.Collector"])
def test_only_a_collector_is_accepted(wrong):
    with pytest.raises(TypeError, match="not a metrics collector"):
        metrics.set_collector(wrong)
