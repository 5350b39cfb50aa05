from decimal import Decimal

import pytest

from django_statekit import SYSTEM
from django_statekit.db import clock as db_clock
from django_statekit.jobs import inline_worker
from django_statekit.recipes import SagaStep, saga
from django_statekit.retry import Permanent, Retry, RetryAfter
from tests.helpers import events
from tests.recipes.helpers import DAY, Killed

NAMES = ["pay", "stock", "ship"]


class Shop:
    """`faults` says what each call raises, attempt by attempt."""

    def __init__(self, **faults):
        self.faults, self.log, self.calls = faults, [], {}

    def function(self, name):
        def call_shop(call):
            self.log.append(name)
            self.calls.setdefault(name, []).append(call)
            if self.faults.get(name):
                raise self.faults[name].pop(0)
            return {name: Decimal("1.50")}

        return call_shop

    def steps(self):
        return [(name, self.function(name), self.function(f"un{name}")) for name in NAMES]

    def saga(self, **options):
        return saga(steps=self.steps(), **options)


def finish(machine):
    machine.send("start", {"order": 7})
    for _ in range(10):
        try:
            return machine.wait(DAY)
        except Killed:
            continue
    raise AssertionError("The saga keeps killing its worker.")


def test_steps_run_in_order_with_the_payload_and_earlier_results(run):
    shop = Shop()
    machine = run(shop.saga())
    assert (finish(machine), shop.log) == ("completed", NAMES)
    assert machine.context.results == {name: {name: Decimal("1.50")} for name in NAMES}
    [ship] = shop.calls["ship"]
    assert (ship.payload, set(ship.context.results)) == ({"order": 7}, {"pay", "stock"})


def test_each_step_of_each_saga_has_its_own_key(run):
    shop = Shop()
    for _ in range(2):
        finish(run(shop.saga()))
    assert len({call.key for calls in shop.calls.values() for call in calls}) == 6


@pytest.mark.parametrize(
    ("failing", "undone"), [("pay", []), ("stock", ["unpay"]), ("ship", ["unstock", "unpay"])]
)
def test_only_finished_steps_are_compensated_in_reverse(run, failing, undone):
    shop = Shop(**{failing: [RetryAfter(1), RetryAfter(1), Permanent("down")]})
    machine = run(shop.saga())
    assert finish(machine) == "failed"
    assert shop.log == [*NAMES[: NAMES.index(failing)], *[failing] * 3, *undone]
    assert (machine.context.failed_step, machine.context.error["message"]) == (failing, "down")
    for name in machine.context.compensated:
        [done], [undo] = shop.calls[name], shop.calls[f"un{name}"]
        assert (undo.key, undo.result) == (done.key, {name: Decimal("1.50")})
    assert [f"un{name}" for name in machine.context.compensated] == undone


def test_a_step_may_have_no_compensation_and_its_own_retry(run):
    shop = Shop(ship=[OSError()])
    pay, stock, ship = shop.steps()
    steps = [pay, stock[:2], SagaStep(*ship, retry=Retry(attempts=1))]
    assert finish(run(saga(steps=steps))) == "failed"
    assert shop.log == [*NAMES, "unship", "unpay"]


def test_functions_may_be_async_and_a_compensation_may_return_anything(run):
    async def pay(call):
        return 5

    machine = run(saga({"pay": (pay, lambda call: object()), "ship": lambda call: 1 / 0}))
    assert (finish(machine), machine.context.results) == ("failed", {"pay": 5})


def test_a_failed_compensation_stops_the_unwinding(run):
    shop = Shop(ship=[Permanent()], unstock=[OSError("stuck")] * 3)
    machine = run(shop.saga())
    assert finish(machine) == "compensation_failed"
    assert shop.log == [*NAMES, *["unstock"] * 3]
    assert machine.context.compensation_error["message"] == "stuck"
    assert (machine.context.failed_step, machine.context.compensated) == ("ship", [])


def test_an_operator_resumes_after_a_failed_compensation(on_row):
    machine = on_row(Shop(ship=[Permanent()], unstock=[Permanent()]).saga())
    assert finish(machine) == "compensation_failed"
    machine.driver.row.state_machine.force("compensating_stock", actor=SYSTEM, reason="Fixed.")
    assert (machine.wait(0), machine.context.compensated) == ("failed", ["stock", "pay"])


@pytest.mark.parametrize("victim", NAMES)
def test_a_killed_step_is_run_again_with_its_key(run, victim):
    shop = Shop(**{victim: [Killed()]})
    assert finish(run(shop.saga())) == "completed"
    assert shop.log == sorted([*NAMES, victim], key=NAMES.index)
    assert [(c.attempt, c.key) for c in shop.calls[victim]] == [
        (attempt, shop.calls[victim][0].key) for attempt in (1, 2)
    ]


@pytest.mark.parametrize("victim", ["unstock", "unpay"])
def test_a_killed_compensation_is_run_again(run, victim):
    shop = Shop(ship=[Permanent()], **{victim: [Killed()]})
    assert finish(run(shop.saga())) == "failed"
    assert shop.log == [*NAMES, *sorted(["unstock", "unpay", victim], reverse=True)]


@pytest.mark.parametrize("faults", [[Killed] * 3, [OSError] * 3, [Killed, OSError, Permanent]])
def test_a_step_whose_outcome_is_unknown_is_compensated_first_and_once(run, faults):
    shop = Shop(stock=faults.copy())
    assert finish(run(shop.saga())) == "failed"
    assert shop.log == ["pay", *["stock"] * 3, "unstock", "unpay"]
    [undo] = shop.calls["unstock"]
    assert (undo.result, undo.key) == (None, shop.calls["stock"][0].key)


def test_failing_to_compensate_an_unknown_outcome_is_not_hidden(run):
    shop = Shop(pay=[Killed] * 3, unpay=[Permanent()])
    assert finish(run(shop.saga())) == "compensation_failed"


def test_a_step_that_succeeds_after_it_was_given_up_is_compensated_again(on_row, clock):
    undone = []

    def pay(call):
        db_clock.virtual = lambda: max(call.deadline, clock.now())
        inline_worker.run_due("default")
        return "charged at last"

    machine = on_row(saga([("pay", pay, undone.append)], retry=Retry(attempts=1)))
    assert finish(machine) == "failed"
    assert [call.result for call in undone] == [None, "charged at last"]


def test_history_has_no_compensation_job_for_what_the_chart_undid(on_row):
    machine = on_row(Shop(pay=[OSError] * 3).saga())
    assert finish(machine) == "failed"
    assert events(machine.driver.row) == ["create", "start", "error", "result"]


def test_a_step_that_is_left_by_force_with_an_unknown_outcome_is_compensated(on_row):
    shop = Shop(pay=[OSError])
    machine = on_row(shop.saga())
    machine.send("start")
    machine.wait(0)
    machine.driver.row.state_machine.force("failed", actor=SYSTEM, reason="Given up.")
    machine.wait(DAY)
    assert (shop.log, shop.calls["unpay"][0].key) == (["pay", "unpay"], shop.calls["pay"][0].key)


def test_each_step_has_a_name_of_its_own_for_logs_and_circuits(run):
    names = []

    def note(call, proceed):
        names.append(call.name)
        return proceed(call)

    def refuse(call):
        raise Permanent

    order = run(saga([("pay", repr, repr), ("ship", refuse)], middleware=[note]))
    order.send("start")
    assert (order.wait(1), names) == ("failed", ["pay", "ship", "undo pay"])
