"""Edits to a chart that has live rows, through makemigrations and migrate."""

import re

import pytest

from .project import block

DUNNING = """context=Billing, initial="dunning", states={
    "dunning": State(on={"fail": To(do=count), "retry": "charging"}),
    "charging": State(invoke=Invoke(charge, on_done="dunning")),
}"""
BILLING = """
@dataclass
class Billing:
    {name}: {kind} = {default}
def count(step):
    step.context.{name} += {one}
def charge(call):
    print("charge", repr(call.context.{name}))
"""
PAYING = """initial="cart", events={{"{event}": Event(payload=Card)}}, states={{
    "cart": State(on={{"{event}": "charging"}}),
    "charging": State(invoke=Invoke({function}, on_done="paid")),
    "paid": Final(),
}}"""
CARD = """
@dataclass
class Card:
    {name}: {kind}
def charge(call):
    print("charged", call.payload.{name})
def capture(call):
    print("captured", call.payload.{name})
"""
FAILED_TWICE = """
for event in ("fail", "retry"):
    order = Order.objects.create()
    order.send("fail"), order.send("fail"), order.send(event)
"""
CONTEXTS = "[order.state_data['context'] for order in Order.objects.order_by('pk')]"


def billing(name="failures", kind="int", default=0, one=1):
    return BILLING.format(name=name, kind=kind, default=default, one=one)


def paying(function="charge", name="token", kind="str", event="pay"):
    return PAYING.format(function=function, event=event), CARD.format(name=name, kind=kind)


def waiting(after, **others):
    states = "".join(f'"{name}": {state}, ' for name, state in others.items())
    return f"""initial="open", on={{"ping": To()}}, states={{
        "open": State(after={after}), "closed": Final(), {states}
    }}"""


def test_a_renamed_context_field_keeps_its_value(shop):
    shop.deploy(DUNNING, billing())
    shop.run(FAILED_TWICE)
    said = shop.refused(DUNNING, billing("declines"))
    assert "2 orders have a value for the context field 'failures', which no longer" in said
    assert "1 pending job has a value" in said
    assert "RenameContextField('order', 'failures', 'declines')" in said

    shop.undo_last_makemigrations()
    said = shop.deploy(DUNNING, billing("declines"), answers="y\n")
    assert 'Was the context field "failures" renamed to "declines"?' in said
    assert shop.value(CONTEXTS) == [{"declines": 3}, {"declines": 2}]
    shop.manage("makemigrations", "--check")
    shop.manage("migrate", "shop", "0001")
    assert shop.value(CONTEXTS) == [{"failures": 3}, {"failures": 2}]
    shop.manage("migrate")
    assert shop.run("clock.advance(0)") == ["charge 2"]


def test_a_context_field_is_deleted_only_when_told_to(shop):
    shop.deploy(DUNNING, billing())
    shop.run(FAILED_TWICE)
    shop.edit(DUNNING, billing("other"))
    shop.manage("makemigrations", answers="n\nn\n")
    assert "RemoveContextField" in shop.manage("migrate", status=1)
    shop.undo_last_makemigrations()
    shop.deploy(DUNNING, billing("other"), answers="n\ny\n")
    assert shop.value(CONTEXTS) == [{}, {}]


def test_a_timer_that_has_fired_does_not_fire_again_at_its_new_time(shop):
    shop.deploy(waiting('{7 * DAY: To(do=says("escalate"))}'))
    assert shop.run("Order.objects.create(); clock.advance(7 * DAY)", days=-9) == ["escalate 1"]
    shop.run("Order.objects.create()", days=-6)
    assert "No changes detected" in shop.deploy(waiting('{8 * DAY: To(do=says("escalate"))}'))
    assert shop.manage("statekit", "doctor", "--fix") == "No problems found.\n"
    assert shop.run("clock.advance(1.5 * DAY)") == []
    assert shop.run("clock.advance(30 * DAY)") == ["escalate 2"]


def test_waiting_rows_get_a_shorter_timer(shop):
    shop.deploy(waiting('{30 * MINUTE: "closed"}'))
    shop.run("Order.objects.create()")
    said = shop.deploy(waiting('{10 * MINUTE: "closed"}'))
    assert "Fitted rows of shop.order.state to its chart: 1." in said
    assert shop.jobs() == ["open|after 10m"]
    shop.run("clock.advance(10 * MINUTE)")
    assert shop.states() == ["closed"]


def test_a_merged_row_gets_the_timer_of_its_new_state(shop):
    monthly = '{30 * DAY: To(do=says("bill"))}'
    shop.deploy(waiting(monthly, paused='State(after={90 * DAY: "closed"})'))
    shop.run("Order.objects.create(state='paused')")
    assert "1 order is in state 'paused', which no longer exists" in shop.refused(waiting(monthly))
    shop.undo_last_makemigrations()
    said = shop.deploy(waiting(monthly), answers="opne\nopen\n")
    assert 'Did you mean "open"?' in said
    assert "merge=True" in shop.last_migration().read_text()
    assert shop.jobs() == ["open|after 30d"]
    assert shop.run("clock.advance(90 * DAY)") == ["bill 1"]


@pytest.mark.parametrize(
    ("edit", "operation", "printed"),
    [
        (
            {"function": "capture"},
            "RenameInvocation('order', 'charging', 'charge', 'capture')",
            "captured t",
        ),
        ({"name": "card"}, "RenamePayloadField('order', 'pay', 'token', 'card')", "charged t"),
        ({"event": "buy"}, "RenameEvent('order', 'pay', ", "charged t"),
    ],
)
def test_a_pending_call_follows_a_rename(shop, edit, operation, printed):
    shop.deploy(*paying())
    shop.run("Order.objects.create().send('pay', {'token': 't'})")
    said = shop.refused(*paying(**edit))
    assert "1 pending job has" in said
    assert operation in said
    shop.undo_last_makemigrations()
    shop.deploy(*paying(**edit), answers="y\n")
    assert shop.run("clock.advance(0)") == [printed]
    assert shop.states() == ["paid"]


def test_a_pending_payload_is_converted(shop):
    shop.deploy(*paying())
    shop.run("Order.objects.create().send('pay', {'token': 't'})")
    assert "ChangePayload('order', 'pay', ..., ...)" in shop.refused(*paying(kind="list[str]"))
    shop.project.migration("0003_x", 'ChangePayload("order", "pay", lambda p: {"token": ["t"]})')
    shop.manage("migrate")
    assert shop.run("clock.advance(0)") == ["charged ['t']"]
    assert "not reversible" in shop.manage("migrate", "shop", "0002", status=1)


def test_a_removed_invocation_is_cancelled_unless_it_is_owed_a_compensation(shop):
    chart = 'initial="a", on={{"ping": To()}}, states={{"a": State({})}}'
    shop.deploy(
        chart.format(
            'invoke=Invoke(charge, compensate=says("refund"), retry=Retry(backoff=Constant(600)))'
        ),
        "from django_statekit.retry import Constant, Retry\ndef charge(call): raise OSError",
    )
    shop.run("Order.objects.create(); clock.advance(0); Order.objects.create()")
    shop.edit(chart.format(""))
    shop.manage("makemigrations", answers="y\n")
    assert "1 pending job has a compensation to run" in shop.manage("migrate", status=1)
    shop.run("Job.objects.filter(object_id='1').update(effect='')")
    shop.manage("migrate")
    assert shop.jobs() == []
    assert shop.manage("statekit", "doctor") == "No problems found.\n"


def test_a_context_field_with_a_new_type_needs_converting(shop):
    shop.deploy(DUNNING, billing())
    shop.run(FAILED_TWICE)
    as_text = billing(kind="str", default='""', one='"x"')
    shop.edit(DUNNING, as_text)
    problem = "2 orders have a context that no longer fits its type, at 'failures'"
    assert problem in shop.manage("check", "--database", "default", status=1)
    assert problem in shop.refused(DUNNING, as_text)

    shop.project.migration("0003_wrong", 'ChangeContext("order", lambda c: c["missing"])')
    assert "While converting shop.order.state 1" in shop.manage("migrate", status=1)
    shop.undo_last_makemigrations()
    to_text = 'lambda c: {"failures": "x" * c["failures"]}'
    to_number = 'lambda c: c.update(failures=len(c["failures"]))'
    shop.project.migration("0003_text", f'ChangeContext("order", {to_text}, {to_number})')
    shop.manage("check", "--database", "default")
    shop.manage("migrate")
    assert shop.run("Order.objects.first().send('fail'); clock.advance(0)") == ["charge 'xx'"]
    shop.manage("migrate", "shop", "0001")
    assert shop.value(CONTEXTS) == [{"failures": 4}, {"failures": 2}]
    shop.edit(DUNNING, billing())
    for path in shop.project.folder.glob("shop/migrations/000[23]*.py"):
        path.unlink()
    assert shop.run("print(Order.objects.first().send('fail').target)") == ["dunning"]


def test_the_conversion_in_the_manual(shop):
    shop.deploy('context={"total": Decimal("1.25")}, ' + waiting("{}"))
    shop.run("Order.objects.create()")
    shop.project.write(
        "shop/migrations/0002_cents.py", block("changing-charts.md", "0002_cents.py")
    )
    shop.manage("migrate")
    assert shop.value(CONTEXTS) == [{"total": 125}]


def test_a_misspelt_target_is_refused(shop):
    shop.deploy(waiting("{}", review="State()"))
    shop.run("Order.objects.create(state='review')")
    shop.edit(waiting("{}", approval="State()"))
    shop.project.migration("0002_rename", 'RenameState("order", "review", "aproval")')
    said = shop.manage("migrate", status=1)
    assert "1 order is in state 'aproval', which no longer exists" in said
    assert 'Did you mean "approval"?' in said
    assert shop.states() == ["review"]


@pytest.mark.parametrize(("answer", "calls"), [("y", ["verify 1"]), ("n", [])])
def test_waiting_rows_start_a_new_invocation_if_told_to(shop, answer, calls):
    shop.deploy(waiting("{}", review="State()"))
    shop.run("Order.objects.create(state='review'); Order.objects.create()")
    chart = waiting("{}", review='State(invoke=Invoke(says("verify"), on_done="closed"))')
    said = shop.refused(chart)
    assert "1 order is in 'review' and would never start the invocation 'verify'" in said
    assert "AddInvocation('order', 'review', 'verify', start=True)" in said
    shop.undo_last_makemigrations()
    shop.deploy(chart, answers=f"{answer}\n")
    assert shop.run("clock.advance(0)") == calls


def test_a_merge_starts_the_invocation_only_for_the_rows_that_it_moves(shop):
    review = 'State(invoke=Invoke(says("verify")))'
    shop.deploy(waiting("{}", review=review, held="State()"))
    shop.run("""
        Order.objects.create().state_machine.force("review", actor=None, reason="test")
        Order.objects.create(state="held")
        clock.advance(0)
        Job.objects.all().delete()
    """)
    shop.deploy(waiting("{}", review=review), answers="review\ny\n")
    assert shop.run("clock.advance(0)") == ["verify 2"]


def test_regions_are_entered_and_left(shop):
    def chart(*names):
        region = """State(initial="x", states={{"x": State(
            after={{DAY: To(do=says("{0}"))}}, invoke=Invoke(says("start_{0}"))
        )}})"""
        regions = ", ".join(f'"{name}": {region.format(name)}' for name in names)
        return f"parallel=True, states={{{regions}}}"

    shop.deploy(chart("a", "b"))
    shop.run("Order.objects.create(); clock.advance(0)")
    shop.deploy(chart("a", "b", "c"), answers="y\n")
    assert shop.states() == ["a.x|b.x|c.x"]
    assert "RemoveRegion" in shop.refused(chart("a", "c"))
    shop.undo_last_makemigrations()
    shop.deploy(chart("a", "c"), answers="y\n")
    assert shop.states() == ["a.x|c.x"]
    assert sorted(shop.run("clock.advance(2 * DAY)")) == ["a 1", "c 1", "start_c 1"]


def test_a_renamed_delay_function_keeps_its_deadline(shop):
    shop.deploy(waiting('{grace: "closed"}'), "def grace(step): return DAY")
    shop.run("Order.objects.create()")
    shop.deploy(waiting('{leeway: "closed"}'), "def leeway(step): return 9 * DAY", answers="y\n")
    shop.run("clock.advance(DAY)")
    assert shop.states() == ["closed"]


def test_a_repeating_timer_takes_its_new_period(shop):
    shop.deploy(waiting('{Every(30 * DAY): To(do=says("tick"))}'))
    shop.run("Order.objects.create()")
    assert "No changes" in shop.deploy(waiting('{Every(10 * DAY): To(do=says("tick"))}'))
    assert shop.jobs() == ["open|after every 10d"]
    assert shop.run("clock.advance(31 * DAY)") == ["tick 1"] * 3


def test_deferred_events_are_converted_and_released(shop):
    def chart(event, name, defer):
        states = f"""initial="a", events={{"{event}": Event(payload=Note)}}, states={{
            "a": State(defer={defer}, on={{"go": "b"}}),
            "b": State(on={{"{event}": To(do=lambda step: print(step.payload.{name}))}}),
        }}"""
        return states, f"@dataclass\nclass Note:\n    {name}: str"

    shop.deploy(*chart("note", "text", ["note"]))
    shop.run("for text in 'xy': Order.objects.create().send('note', {'text': text})")
    edited = chart("remark", "body", ["remark"])
    said = shop.refused(*edited)
    assert "2 orders have a deferred event with the event 'note', which no longer exists" in said
    shop.undo_last_makemigrations()
    shop.deploy(*edited, answers="y\ny\n")
    assert shop.run("Order.objects.first().send('go')") == ["x"]
    shop.deploy(*chart("remark", "body", []))
    assert shop.value("Entry.objects.filter(event='statekit.drop').count()") == 1


def test_a_parent_hears_of_a_child_that_a_merge_has_finished(shop):
    def parcel(states):
        return f"""
            class Parcel(StateMachineMixin, models.Model):
                order = models.ForeignKey("Order", models.CASCADE, related_name="parcels")
                state = StateField(Machine("parcel", initial="out", states={states}))
        """

    children = parcel('{"out": State(), "lost": State(), "home": Final()}')
    shop.deploy(waiting("{}"), after=children)
    shop.run("Parcel.objects.create(order=Order.objects.create(), state='lost')")
    joined = waiting('{}, invoke=Children("parcels", on_done="closed")')
    shop.deploy(joined, after=children)
    assert shop.run("clock.advance(1); print(Order.objects.get().state)") == ["open"]
    shop.deploy(joined, after=parcel('{"out": State(), "home": Final()}'), answers="home\n")
    assert shop.run("clock.advance(1); print(Order.objects.get().state)") == ["closed"]


def test_nested_fields_are_renamed_in_every_record(shop):
    extra = """
        @dataclass
        class Line:
            {}: str
        @dataclass
        class Basket:
            lines: list[Line] = default(default_factory=lambda: [Line("a"), Line("b")])
    """
    shop.deploy("context=Basket, " + waiting("{}"), extra.format("sku"))
    shop.run("Order.objects.create()")
    said = shop.deploy("context=Basket, " + waiting("{}"), extra.format("code"), answers="y\n")
    assert 'Rename context field "lines.sku" to "lines.code" on order' in said
    assert shop.value(CONTEXTS) == [{"lines": [{"code": "a"}, {"code": "b"}]}]


def test_edits_that_touch_no_stored_row_need_no_migration(shop):
    chart, card = paying()
    shop.deploy(chart, card)
    assert not re.search(r"^(from|import) shop", shop.last_migration().read_text(), re.M)
    chart = chart.replace(
        'State(on={"pay": "charging"})',
        'State(label="Basket", entry=print, on={"pay": To("charging", guard=bool), "note": To()})',
    )
    chart = chart.replace("events={", 'events={"note": Event(payload=int), ')
    shop.edit(chart.replace("Card", "Means"), card.replace("Card", "Means"))
    shop.manage("makemigrations", "--check")
