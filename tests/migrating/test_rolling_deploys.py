"""Old and new code on one database."""

import pytest

from .test_chart_edits import CONTEXTS, DUNNING, billing, waiting

REVIEW = """initial="cart", on={{"ping": To()}}, states={{
    "cart": State(on={{"submit": "{0}"}}), "{0}": State({1}), "closed": Final(),
}}"""
SUBMIT = "Order.objects.create().send('submit')"
IN_CENTS = 'ChangeContext("order", lambda c: {"failures": c["failures"] * 100})'


@pytest.mark.parametrize("by", ["the sweep", "its next event"])
def test_a_row_that_old_code_moves_after_the_migration_is_fitted(shop, by):
    shop.deploy(REVIEW.format("review", 'after={9 * DAY: "cart"}'))
    old = shop.old()
    work = 'after={DAY: "closed"}, invoke=Invoke(says("verify"))'
    shop.deploy(REVIEW.format("approval", work), answers="y\ny\n")
    old.run(SUBMIT)
    assert old.states() == ["review"]
    if by == "the sweep":
        assert "verify 1" in shop.manage("statekit", "run")
        assert shop.jobs() == ["approval|after 1d"]
    else:
        assert "verify 1" in shop.manage("shell", "-c", "Order.objects.get().send('ping')") + (
            shop.manage("statekit", "run")
        )
    assert shop.run("clock.advance(DAY)") == []
    assert (shop.states(), shop.jobs()) == (["closed"], [])


def test_a_new_invocation_runs_once_though_old_code_steps_the_row(shop):
    shop.deploy(REVIEW.format("review", ""))
    shop.run(SUBMIT)
    old = shop.old()
    shop.deploy(REVIEW.format("review", 'invoke=Invoke(says("verify"))'), answers="y\n")
    assert old.run("clock.advance(0); Order.objects.get().send('ping')") == []
    assert shop.run("clock.advance(0)", days=0.01) == []  # It is parked for a minute.
    assert "verify 1" in shop.run("run_due('default')", days=0.01)
    old.run("Order.objects.get().send('ping')", days=0.02)
    assert shop.run("Order.objects.get().send('ping'); clock.advance(DAY)", days=0.03) == []


def test_a_context_is_converted_once_whoever_writes_it_and_when(shop):
    shop.deploy(DUNNING, billing())
    make = "order = Order.objects.create(); order.send('fail'); order.send('retry')"
    shop.run(f"{make}\n{make}")
    old = shop.old()
    shop.project.migration("0002_cents", IN_CENTS)
    # New code may start before the migration, and old code may outlive it.
    assert shop.value("Order.objects.first().state_machine.snapshot.context.failures") == 100
    shop.run(
        f"{make}\nOrder.objects.first().state_machine.force('dunning', actor=None, reason='x')"
    )
    shop.manage("migrate")
    old.run(make)
    assert old.run("clock.advance(0)") == ["charge 1"]  # its own, and none of the converted ones
    old.run(make)
    said = old.run("""
        try:
            Order.objects.first().send("fail")
        except Stranded as refusal:
            print(refusal)
    """)
    assert "Finish the deploy" in said[0]
    said = shop.run("clock.advance(0); run_due('default')", days=0.01)
    assert sorted(said) == ["charge 1", "charge 100", "charge 100"]
    assert [each["failures"] for each in shop.value(CONTEXTS)] == [100, 100, 1, 100, 100]


def test_an_old_worker_leaves_a_message_that_it_does_not_understand(shop):
    chart = """initial="a", states={{"a": State(on={{"tell": To(do=tell), {}}}), "b": State()}}"""
    tell = "def tell(step): step.send_to(Order.objects.last(), 'hurry')"
    shop.deploy(chart.format(""), tell)
    old = shop.old()
    shop.deploy(chart.format('"hurry": "b"'), tell)
    shop.run("Order.objects.create(), Order.objects.create(), Order.objects.first().send('tell')")
    for days in (0, 1):
        assert old.run("clock.advance(0); print(Job.objects.get().status)", days) == ["parked"]
    shop.run("run_due('default')", days=1)
    assert shop.states() == ["a", "b"]


def test_old_code_leaves_outputs_for_a_listener_that_only_new_code_has(shop):
    chart = (
        'initial="a", states={"a": State(on={"go": To(do=lambda step: step.emit("order.went"))})}'
    )
    listener = 'machine.on_output("order.*")(says("hear"))'
    go = "Order.objects.create().send('go'); clock.advance(0)"
    work = "run_due('default')"
    shop.deploy(chart)
    old = shop.old()
    shop.deploy(chart, after=listener)
    assert old.run(go) == []
    assert shop.run(work, days=1) == ["hear 1"]

    old.run(go)
    shop.run("Order.objects.create().send('go')")
    said = old.manage("migrate", status=1)
    assert "The listener 'hear' of 'order.*' is gone. Pending outputs: 1." in said
    assert shop.run("clock.advance(0)") == ["hear 3"]
    old.manage("migrate")
    assert shop.jobs() == []


def test_an_old_worker_keeps_a_new_timer_and_neither_fires_it_twice(shop):
    shop.deploy(waiting('{7 * DAY: To(do=says("remind"))}'))
    old = shop.old()
    shop.run("Order.objects.create()")
    shop.deploy(waiting('{6 * DAY: To(do=says("remind")), DAY: To(do=says("greet"))}'))
    assert old.run("clock.advance(8 * DAY); Order.objects.get().send('ping')") == ["remind 1"]
    work = "run_due('default'); clock.advance(DAY)"
    assert shop.run(work, days=8) == ["greet 1"]
    assert shop.jobs() == []


def test_an_old_worker_does_not_cancel_a_call_that_new_code_has_renamed(shop):
    shop.deploy(waiting('{}, invoke=Invoke(says("charge"), on_done="closed")'))
    shop.run("Order.objects.create()")
    old = shop.old()
    shop.edit(waiting('{}, invoke=Invoke(says("capture"), on_done="closed")'))
    shop.manage("makemigrations", answers="y\n")
    shop.run("Order.objects.get().send('ping')")
    assert old.run("clock.advance(0)") == []
    shop.manage("migrate")
    assert shop.run("clock.advance(1)") == ["capture 1"]


def test_a_call_that_is_made_again_for_a_restored_row_is_not_converted_again(shop):
    shop.deploy(DUNNING, billing())
    shop.run("order = Order.objects.create(); order.send('fail'); order.send('retry')")
    shop.project.migration("0002_cents", IN_CENTS)
    shop.manage("migrate")
    said = shop.run("""
        from django_statekit.jobs.manual_actions import retry_job
        Job.objects.all().delete()
        Order.objects.get().save_base(raw=True)
        retry_job(Job.objects.get(kind="invocation"), actor=None, reason="")
        clock.advance(0)
    """)
    assert said == ["charge 100"]
