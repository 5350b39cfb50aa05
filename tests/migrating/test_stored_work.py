"""What a row remembers beside its state, through edits to its chart and back."""

import pytest

from .test_chart_edits import paying, waiting


def test_the_payload_that_a_row_keeps_for_its_call_is_converted(shop):
    shop.deploy(*paying())
    shop.run("Order.objects.create().send('pay', {'token': 't1'})")
    shop.deploy(*paying(name="card"), answers="y\n")
    said = shop.run("""
        from django_statekit.jobs.manual_actions import retry_job
        Job.objects.all().delete()
        Order.objects.get().save_base(raw=True)
        retry_job(Job.objects.get(kind="invocation"), actor=None, reason="")
        clock.advance(0)
    """)
    assert said == ["charged t1"]


def billed(shop, days, field="began", answers=""):
    every = f'{{Every({days} * DAY, since="{field}"): To(do=says("bill"))}}' if days else "{}"
    shop.edit(f"""initial="open", states={{
        "open": State(after={every}, on={{"pause": "paused"}}),
        "paused": State(on={{"resume": "open"}}),
    }}""")
    with (shop.project.folder / "shop/models.py").open("a") as models:
        models.write(f"    {field} = models.DateTimeField(auto_now_add=True)\n")
    shop.manage("makemigrations", answers=answers)
    shop.manage("migrate")


@pytest.mark.parametrize("days", [None, 10])
def test_the_ticks_of_a_timer_go_with_it(shop, days):
    billed(shop, 30)
    shop.run("Order.objects.create(); Order.objects.create().send('pause')")
    billed(shop, days)
    ticks = shop.value(
        "[list(o.state_data.get('ticks', ())) for o in Order.objects.order_by('pk')]"
    )
    assert ticks == [["open|after every 10d since began"] if days else [], []]


def test_a_tick_is_still_owed_after_its_field_is_renamed(shop):
    billed(shop, 30)
    shop.run("Order.objects.create(); Order.objects.create().send('pause')", days=-40)
    shop.run("Order.objects.update(began=timezone.now() - 35 * DAY)", days=-35)
    billed(shop, 30, "started", answers="y\n")
    said = shop.run("Order.objects.last().send('resume'); clock.advance(1)")
    assert sorted(said) == ["bill 1", "bill 2"]


def test_a_migration_that_is_reversed_and_applied_again_starts_its_calls(shop):
    shop.deploy(waiting("{}"))
    shop.run("Order.objects.create()")
    shop.deploy(waiting('{}, invoke=Invoke(says("call"))'), answers="y\n")
    shop.manage("migrate", "shop", "0001")
    assert shop.jobs() == []
    shop.manage("migrate")
    assert shop.run("clock.advance(1)") == ["call 1"]


def test_a_reversed_payload_can_be_read_by_the_old_code(shop):
    shop.deploy(*paying())
    old = shop.old()
    shop.deploy(*paying(name="card"), answers="y\n")
    shop.run("Order.objects.create().send('pay', {'card': 't1'})")
    shop.manage("migrate", "shop", "0001")
    started = old.value("Order.objects.get().state_data['invocations']")
    assert started == {"charging|charge": ["pay", {"token": "t1"}, None]}
    assert old.run("clock.advance(0)") == ["charged t1"]


def test_children_can_be_renamed_and_removed_under_waiting_parents(shop):
    def deploy(relation, invoke, answers=""):
        parcel = f"""
            class Parcel(StateMachineMixin, models.Model):
                order = models.ForeignKey("Order", models.CASCADE, related_name="{relation}")
                state = StateField(Machine("parcel", initial="out", states={{
                    "out": State(on={{"land": "home"}}), "home": Final()
                }}))
        """
        shop.deploy(waiting(f"{{}}, invoke={invoke}"), after=parcel, answers=answers)

    land = "Parcel.objects.get(pk={}).send('land'); clock.advance(1)"
    deploy("parcels", 'Children("parcels", on_done="closed")')
    shop.run("for _ in 'ab': Parcel.objects.create(order=Order.objects.create())")
    deploy("boxes", 'Children("boxes", on_done="closed")', "y\n")
    shop.run(land.format(1))
    assert shop.states() == ["closed", "open"]
    deploy("boxes", "()", "y\n")
    shop.run(land.format(2))
    assert (shop.states(), shop.jobs()) == (["closed", "open"], [])


def noting(name, sent):
    chart = f"""initial="a", events={{"note": Event(payload=Note)}}, states={{"a": State(on={{
        "note": To(do=lambda step: print(step.payload.{name})),
        "tell": To(do=lambda step: step.send_to(Order.objects.first(), "note", {sent!r})),
    }})}}"""
    return chart, f"@dataclass\nclass Note:\n    {name}: str = 'lost'"


TELL = "Order.objects.create(); Order.objects.create().send('tell')"


def test_a_message_waits_rather_than_lose_a_field_of_its_payload(shop):
    shop.deploy(*noting("text", {"text": "x"}))
    shop.run(TELL)
    shop.deploy(*noting("body", {"body": "x"}))
    assert shop.run("clock.advance(0); print(Job.objects.get().status)") == ["parked"]
    shop.project.migration("0002_body", 'RenamePayloadField("order", "note", "text", "body")')
    shop.manage("migrate")
    assert shop.run("run_due('default')", days=1) == ["x"]


def test_a_message_is_delivered_with_a_key_that_its_sender_ignored_too(shop):
    shop.deploy(*noting("text", {"text": "x", "other": 1}))
    assert shop.run(f"{TELL}; clock.advance(0)") == ["x"]
