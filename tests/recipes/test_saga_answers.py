"""Steps that wait for an event from outside, and steps that are run again."""

import pytest

from django_statekit import SYSTEM, ChartError, EventRefused
from django_statekit.recipes import SagaStep, saga
from django_statekit.retry import Permanent
from tests.recipes.helpers import DAY
from tests.recipes.test_saga import Shop


def waiting(shop, **options):
    pay = SagaStep("pay", shop.function("pay"), shop.function("unpay"), **options)
    return saga([shop.steps()[1], pay, shop.steps()[2]])


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(
    ("event", "ending", "then"),
    [("success", "completed", "ship"), ("failure", "failed", "unstock")],
)
def test_a_step_waits_for_its_answer(run, is_early, event, ending, then):
    machine = run(waiting(shop := Shop(), wait=60))
    machine.send("start")
    if not is_early:
        assert machine.wait(59) == "awaiting_pay"
    machine.send(event, {"id": "ch_1"})
    assert (machine.wait(DAY), shop.log) == (ending, ["stock", "pay", then])
    assert (machine.context.answers.get("pay") or machine.context.error) == {"id": "ch_1"}


def test_lint_finds_nothing():
    assert waiting(Shop(), wait=60, wait_compensated=60).lint() == []


def test_silence_undoes_the_step_itself(run):
    machine = run(waiting(shop := Shop(), wait=60))
    machine.send("start")
    assert (machine.wait(60), shop.log) == ("failed", ["stock", "pay", "unpay", "unstock"])
    assert (machine.context.failed_step, machine.context.error["type"]) == ("pay", "TimeoutError")


@pytest.mark.parametrize("is_confirmed", [True, False])
def test_a_compensation_waits_to_be_confirmed(run, is_confirmed):
    machine = run(waiting(Shop(ship=[Permanent()]), wait_compensated=60))
    machine.send("start")
    assert (machine.wait(59), machine.context.compensated) == ("awaiting_compensated_pay", [])
    if is_confirmed:
        machine.send("compensated")
    expected = ("failed", ["pay", "stock"]) if is_confirmed else ("compensation_failed", [])
    assert (machine.wait(1), machine.context.compensated) == expected


def test_one_steps_answer_never_passes_for_anothers(run):
    chart = saga([SagaStep("approve", wait=60), SagaStep("sign", wait=60)])
    machine = run(chart)
    machine.send("start")
    with pytest.raises(EventRefused, match='Set "step"'):
        machine.send("success")
    assert machine.send("success", {"step": "approve"}) == "sign"
    with pytest.raises(EventRefused, match='waiting for the step "sign"'):
        machine.send("success", {"step": "approve"})
    machine = run(chart)
    machine.send("start")
    assert machine.send("success", {"step": "sign"}) == "approve"
    assert machine.send("success", {"step": "approve"}) == "completed"


@pytest.mark.parametrize("options", [{}, {"wait": 0}, {"wait": 5, "wait_compensated": 5}])
def test_a_step_that_cannot_work_is_refused(options):
    with pytest.raises(ChartError, match="cannot be used"):
        saga([SagaStep("pay", **options)])


def live_charges(shop):
    """As a gateway counts them: one for each key, and none once that key is refunded."""
    return {call.key for call in shop.calls["pay"]} - {c.key for c in shop.calls.get("unpay", ())}


def force(machine, state):
    machine.driver.row.state_machine.force(state, actor=SYSTEM, reason="test")


@pytest.mark.parametrize("is_from_0_1_0", [False, True])
def test_forcing_the_current_step_leaves_one_charge(on_row, is_from_0_1_0):
    machine = on_row((shop := Shop(pay=[ConnectionResetError()])).saga())
    machine.send("start")
    assert machine.wait(0) == "pay"
    if is_from_0_1_0:
        row = machine.driver.row
        del row.state_data["context"]["keys"]
        type(row).objects.update(state_data=row.state_data)
    force(machine, "pay")
    assert machine.wait(DAY) == "completed"
    assert live_charges(shop) == {shop.calls["pay"][-1].key}


def test_a_saga_that_was_undone_starts_again_with_new_keys(on_row):
    machine = on_row((shop := Shop(ship=[Permanent(), Permanent()])).saga())
    machine.send("start")
    for ending, charges in [("failed", 0), ("failed", 0), ("completed", 1)]:
        assert (machine.wait(DAY), len(live_charges(shop))) == (ending, charges)
        force(machine, "pay")


def test_repeating_a_finished_step_neither_charges_nor_refunds(on_row):
    machine = on_row((shop := Shop()).saga())
    machine.send("start")
    machine.wait(DAY)
    shop.faults["pay"] = [ConnectionResetError()]
    force(machine, "pay")
    machine.wait(0)
    force(machine, "pay")
    force(machine, "pay")
    assert machine.wait(DAY) == "completed"
    assert live_charges(shop) == {shop.calls["pay"][0].key}
