from datetime import timedelta
from uuid import uuid4

import pytest
from django.db import transaction

from django_statekit import (
    EventRefused,
    Every,
    Executor,
    Final,
    Invoke,
    Machine,
    State,
    To,
    VirtualClock,
)
from django_statekit.models import Job
from django_statekit.retry import Constant, Retry
from tests.helpers import fresh

trace = pytest.importorskip("opentelemetry.trace")
sdk = pytest.importorskip("opentelemetry.sdk.trace")

SECRET = uuid4().hex
TWICE = Retry(attempts=2, backoff=Constant(300))


class Traces:
    def __init__(self, provider):
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        self.exporter = InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.start = provider.get_tracer("shop").start_as_current_span

    def spans(self):
        """In the order in which they began, without those of creating the row."""
        spans = sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)
        return [span for span in spans if span.name != "m statekit.create"]

    def named(self, name):
        return [span for span in self.spans() if span.name.startswith(name)]

    def tree(self):
        """Each span's name and outcome, indented under its parent."""

        def under(parent, depth):
            for span in self.spans():
                if (span.parent and span.parent.span_id) == parent:
                    outcome = span.attributes.get("statekit.outcome", "")
                    yield f"{'  ' * depth}{span.name} {outcome}".rstrip()
                    yield from under(span.context.span_id, depth + 1)

        return list(under(None, 0))


@pytest.fixture
def traces(monkeypatch):
    # set_tracer_provider() works only once in a process.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider := sdk.TracerProvider())
    return Traces(provider)


@pytest.fixture
def make(mount, clock):
    def make(**states):
        machine = Machine("m", initial="a", context={"card": SECRET}, states=states)
        return mount(machine).objects.create()

    return make


def broken(given):
    raise ValueError(SECRET)


def test_a_step_has_its_machine_event_states_and_outcome(traces, make):
    row = make(a=State(on={"go": "b"}), b=State())
    row.send("go", SECRET, reason=SECRET, key=SECRET)
    [span] = traces.spans()
    assert span.name == "m go"
    assert {name.removeprefix("statekit."): v for name, v in span.attributes.items()} == {
        "machine": "m",
        "field": "app.thing.state",
        "row": str(row.pk),
        "event": "go",
        "source": "a",
        "target": "b",
        "version": 2,
        "outcome": "applied",
    }


@pytest.mark.parametrize("is_async", [False, True])
def test_a_checkout_and_its_retried_charge_are_one_trace(traces, make, clock, is_async):
    def charge(call):
        with traces.start("gateway"):
            pass
        return SECRET if call.attempt == 2 else broken(call)

    async def acharge(call):
        return charge(call)

    invoke = Invoke(acharge if is_async else charge, retry=TWICE, on_done="c", name="charge")
    row = make(a=State(on={"checkout": "b"}), b=State(invoke=invoke), c=Final())
    with traces.start("request"):
        row.send("checkout", SECRET)
    with traces.start("worker"):
        clock.advance(300)

    assert traces.tree() == [
        "request",
        "  m checkout applied",
        "    m invocation charge retrying",
        "      gateway",
        "    m invocation charge succeeded",
        "      gateway",
        "    m statekit.result.b.charge applied",
        "worker",
    ]
    first, second = traces.named("m invocation")
    assert (first.status.is_ok, second.status.is_ok) == (False, True)
    assert "in broken" in first.events[0].attributes["exception.stacktrace"]
    shown = ("statekit.attempt", "statekit.event", "statekit.state", "error.type")
    assert [first.attributes[name] for name in shown] == [1, "checkout", "b", "ValueError"]
    assert SECRET not in "".join(span.to_json() for span in traces.spans())


@pytest.mark.parametrize(("seconds", "is_far"), [(60, False), (61, True)])
def test_a_near_timer_is_a_child_and_a_far_one_is_linked(traces, make, clock, seconds, is_far):
    row = make(a=State(on={"go": "b"}), b=State(after={seconds: "a"}))
    row.send("go")
    with traces.start("worker"):
        clock.advance(3600)
    [step], [timer] = traces.named("m go"), traces.named("m statekit.after")
    assert (timer.context.trace_id != step.context.trace_id) == is_far
    assert [link.context.span_id for link in timer.links] == [step.context.span_id] * is_far
    assert (timer.parent and timer.parent.span_id) == (None if is_far else step.context.span_id)


def test_a_repeating_timer_makes_no_endless_trace(traces, make, clock):
    make(a=State(after={Every(25): To(do=lambda step: None)}))
    clock.advance(150)
    assert [len(span.links) for span in traces.spans()] == [0, 0, 1, 0, 0, 1]


def test_outcomes_other_than_applied(traces, make):
    on = {"go": "b", "no": To("b", guard=lambda step: False), "boom": To(do=broken)}
    row = make(a=State(on=on, defer=["later", "never"]), b=State(on={"later": "c"}), c=Final())
    with pytest.raises(EventRefused):
        row.send("no")
    with pytest.raises(ValueError, match=SECRET):
        row.send("boom")
    row.send("later")
    row.send("never")
    for _ in range(2):
        row.send("go", key="once")
    assert traces.tree() == [
        "m no refused",
        "m boom failed",
        "m later deferred",
        "m never deferred",
        "m go applied",
        "  m later applied",
        "  m statekit.drop dropped",
        "m go replayed",
    ]
    assert [span.name for span in traces.spans() if not span.status.is_ok] == ["m boom"]
    assert traces.spans()[0].attributes["statekit.refusal"] == "guard_failed"
    assert SECRET not in "".join(span.to_json() for span in traces.spans())


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_bulk_send_shows_each_row_applied_once(traces, make, transactional_db, in_transaction):
    row = make(a=State(on={"go": To(do=lambda step: step.instance.count and broken(step))}))
    rows = type(row).objects
    rows.bulk_create([type(row)(count=1), type(row)()])
    send = transaction.atomic(rows.all().send) if in_transaction else rows.all().send
    assert send("go").applied == 2
    outcomes = [span.attributes["statekit.outcome"] for span in traces.spans()]
    assert outcomes == ["rolled_back", "failed", "applied", "failed", "applied"]


def test_a_step_stays_applied_if_a_callback_raises_after_its_commit(traces, make, transactional_db):
    row = make(a=State(on={"go": To(do=lambda step: transaction.on_commit(lambda: broken(step)))}))
    with pytest.raises(ValueError, match=SECRET):
        row.send("go")
    assert traces.tree() == ["m go applied"]


def test_steps_that_come_before_a_send_have_their_own_spans(traces, make, lag):
    row = make(a=State(), b=State(on={"stay": To()}, after={3600: "c"}), c=State(on={"go": "a"}))
    type(row)._base_manager.update(state="b")
    row.send("stay")
    lag(timedelta(hours=1))
    row.send("go")
    assert traces.tree()[:3] == ["m stay applied", "  m statekit.adopt applied", "m go applied"]
    [timer] = traces.named("m statekit.after")
    assert (timer.attributes["statekit.target"], len(timer.links)) == ("c", 1)
    assert traces.named("m go")[0].attributes["statekit.source"] == "c"


def test_a_timer_that_raises_has_a_failed_span(traces, make, clock):
    make(a=State(after={3600: To(do=broken)}))
    clock.advance(3600)
    [span] = traces.named("m statekit.after")
    assert (span.attributes["statekit.outcome"], span.status.is_ok) == ("failed", False)


def test_listeners_and_messages_stay_in_the_trace(traces, make, clock):
    def tell(step):
        step.emit("told")
        step.send_to(step.instance.parent, "hear")

    parent = make(a=State(on={"go": To(do=tell), "hear": "b"}), b=State())
    parent.state_machine.machine.on_output("told", name="mail")(lambda call: None)
    type(parent).objects.create(parent=parent).send("go")
    clock.advance(0)
    assert traces.tree() == [
        "m go applied",
        "  m output mail succeeded",
        "  m message send_to succeeded",
        "    m hear applied",
    ]


def test_a_compensation_is_in_the_trace_of_the_cancel(traces, make, clock):
    invoke = Invoke(broken, retry=TWICE, compensate=lambda call: None)
    row = make(a=State(on={"go": "b"}), b=State(invoke=invoke, on={"cancel": "a"}))
    row.send("go")
    clock.advance(0)
    row.send("cancel")
    clock.advance(300)
    assert traces.tree()[2:] == [
        "m cancel applied",
        "  m compensation broken succeeded",
        "  m statekit.compensate.b.broken applied",
    ]


def test_names_that_a_wildcard_takes_stay_out_of_span_names(traces, make):
    make(a=State(on={"bank.*": To(do=lambda step: None)})).send("bank.4711")
    [span] = traces.spans()
    assert (span.name, span.attributes["statekit.event"]) == ("m *", "bank.4711")


def test_an_executors_attempts_have_spans(traces):
    states = {"a": State(invoke=Invoke(lambda call: None, name="fetch", on_done="b")), "b": Final()}
    with Executor(Machine("m", initial="a", states=states), clock=(clock := VirtualClock())):
        clock.advance(0)
    assert traces.tree() == ["m invocation fetch succeeded"]


def test_jobs_run_whether_or_not_the_other_process_traces(make, clock, monkeypatch):
    states = {"a": State(invoke=Invoke(lambda call: None, on_done="b")), "b": Final()}
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    untraced = make(**states)
    assert "trace" not in Job.objects.get().data
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", sdk.TracerProvider())
    clock.advance(0)
    traced = type(untraced).objects.create()
    assert "traceparent" in traced.state_machine.jobs().get().data["trace"]
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    clock.advance(0)
    assert (fresh(untraced).state, fresh(traced).state) == ("b", "b")
