from datetime import timedelta

import pytest

from django_statekit import Executor, Final, Machine, State, To
from django_statekit.models import Job, discard_job
from django_statekit.retry import Constant, Retry
from tests.app.models import Order, Thing

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("write_path")]

DAY = timedelta(days=1)


@pytest.fixture
def speaker(mount):
    def say(step):
        for word in step.payload:
            step.emit("said", word)

    machine = Machine("m", initial="a", states={"a": State(on={"say": To(do=say)})})
    mount(machine)
    return machine


def test_a_failing_listener_keeps_its_order_and_delays_no_other(speaker, clock):
    slow, quick = [], []

    @speaker.on_output("said", retry=Retry(backoff=Constant(5)))
    def stumbles(call):
        if call.payload == 1 and call.attempt == 1:
            raise ConnectionError
        slow.append(call.payload)

    speaker.on_output("said")(lambda call: quick.append(call.payload))
    row = Thing.objects.create()
    row.send("say", [1, 2])
    row.send("say", [3])
    clock.advance(0)
    assert (slow, quick) == ([], [1, 2, 3])
    clock.advance(5)
    assert (slow, Job.objects.count()) == ([1, 2, 3], 0)


def test_a_failed_output_holds_its_line_until_it_is_discarded(speaker, clock):
    heard = []
    speaker.on_output("said")(lambda call: heard.append(1 / call.payload))
    Thing.objects.create().send("say", [0, 1])
    clock.advance(DAY)
    assert heard == []
    discard_job(Job.objects.get(status="failed"))
    clock.advance(0)
    assert heard == [1]


@pytest.mark.parametrize("on_row", [True, False])
def test_a_wildcard_hears_each_matching_output_once_and_in_order(mount, clock, on_row):
    def say(step):
        for name in step.payload:
            step.emit(name)

    machine = Machine("m", initial="a", states={"a": State(on={"say": To(do=say)})})
    heard, refunds, exact = [], [], []

    @machine.on_output("*", retry=Retry(backoff=Constant(5)))
    @machine.on_output("refund.sent")
    def audit(call):
        if call.event == "paid" and call.attempt == 1:
            raise ConnectionError
        heard.append(call.event)

    machine.on_output("refund.*")(lambda call: refunds.append(call.event))
    machine.on_output("refund")(lambda call: exact.append(call.event))
    target = mount(machine).objects.create() if on_row else Executor(machine, clock=clock)
    names = ["paid", "refund.sent", "refunded", "refund"]
    target.send("say", names)
    clock.advance(0)
    assert (heard, refunds, exact) == ([], ["refund.sent", "refund"], ["refund"])
    clock.advance(5)
    assert heard == names


def test_outputs_outlive_their_row(speaker, clock):
    heard = []
    speaker.on_output("said")(lambda call: heard.append((call.instance, call.payload)))
    row = Thing.objects.create()
    row.send("say", ["bye"])
    row.delete()
    clock.advance(0)
    assert heard == [(None, "bye")]


def test_children_drive_their_parent(mount, clock):
    def count(step):
        step.context["reports"] += 1

    def report(step):
        step.send_to(step.instance.parent, "report")

    a = State(
        on={"finish": To("done", do=report), "report": To(do=count)},
        always=To("done", guard=lambda step: step.context["reports"] == 3),
    )
    mount(Machine("m", initial="a", context={"reports": 0}, states={"a": a, "done": Final()}))
    parent = Thing.objects.create()
    for _ in range(3):
        Thing.objects.create(parent=parent).send("finish")
    assert parent.state_machine.history().count() == 1
    clock.advance(0)
    last = parent.state_machine.history().last()
    assert (last.version, last.target, last.actor.kind) == (4, "done", "system")


class TestMessages:
    @pytest.fixture
    def order(self):
        return Order.objects.create()

    @pytest.fixture
    def tell(self, mount, order):
        def tell(step):
            for event in step.payload:
                step.send_to(order, event)

        mount(Machine("m", initial="a", states={"a": State(on={"tell": To(do=tell)})}))
        return lambda *events: Thing.objects.create().send("tell", events)

    def test_a_refusal_is_parked_and_later_ones_still_arrive(self, tell, clock):
        tell("checkout", "deliver", "pay")
        clock.advance(0)
        job = Job.objects.get()
        assert (Order.objects.get().state, job.status) == ("fulfilment.packing", "failed")
        assert 'cannot "deliver" in state "awaiting_payment"' in job.last_error

    def test_one_delivered_again_after_a_crash_applies_once(self, tell, clock, order):
        tell("checkout")
        job = Job.objects.get()
        clock.advance(0)
        job.save(force_insert=True)
        clock.advance(0)
        assert order.state_machine.history().count() == 2
        assert not Job.objects.filter(kind="message").exists()

    def test_the_next_owner_of_a_key_gets_none(self, tell, clock, order):
        tell("checkout")
        Order.objects.all().delete()
        Order.objects.create(pk=order.pk)
        clock.advance(0)
        assert (Order.objects.get().state, Job.objects.get().status) == ("cart", "failed")
