import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection, connections
from django.db.migrations.state import ProjectState

from django_statekit import Final, History, Invoke, Machine, Parallel, State, To
from django_statekit.changes.states import MoveState
from django_statekit.jobs.inline_worker import run_due
from django_statekit.models import Entry, Job
from django_statekit.operations import RenameMachine, RenameState
from tests.app.models import Order, Thing

from .models import DeskLamp, Lamp

HOUR = timedelta(hours=1)
pytestmark = pytest.mark.django_db


@pytest.fixture(scope="module")
def migrate():
    state = ProjectState.from_apps(apps)

    def migrate(operation, app="app", backwards=False):
        run = operation.database_backwards if backwards else operation.database_forwards
        run(app, SimpleNamespace(connection=connection), state, state)

    return migrate


def stored(model=Thing):
    jobs = Job.objects.order_by("id").values()
    rows = list(model.objects.order_by("pk").values())
    for row in rows:
        del row["state_data"]["stamp"]
    return rows, list(jobs)


def review_chart(name, **options):
    inside = {"a": State(on={"next": "b"}), "b": State(), "back": History()}
    return Machine(
        "m",
        initial=name,
        states={
            name: State(initial="a", states=inside, on={"hold": "held"}, **options),
            "held": State(on={"release": f"{name}.back"}),
            "end": Final(),
        },
    )


def test_rows_keep_their_deadlines_and_memory_and_can_go_back(mount, clock, migrate):
    mount(review_chart("review", after={HOUR: "end"}))
    waiting = [Thing.objects.create() for _ in range(7)]
    held = Thing.objects.create()
    held.send("next")
    held.send("hold")
    before = stored()
    operation = RenameState("Thing", "review", "approval")
    migrate(operation)
    assert "review" not in str(stored())
    migrate(operation, backwards=True)
    assert stored() == before

    clock.advance(HOUR / 2)
    migrate(operation)
    mount(review_chart("approval", after={HOUR: "end"}))
    assert Thing.objects.in_state("approval.a", longer_than=HOUR / 4).count() == 7
    assert held.send("release").target == "approval.b"
    clock.advance(HOUR / 2)
    assert Thing.objects.filter(state="end").count() == 7
    events = [entry.event for entry in waiting[0].state_machine.history()]
    assert events == ["statekit.create", "statekit.after.approval.1h"]


def test_a_save_from_before_the_rename_does_not_undo_it(mount, migrate):
    thing = mount(review_chart("review")).objects.create()
    stamp = thing.state_data["stamp"]
    migrate(RenameState("thing", "review", "approval"))
    thing.note = "edited"
    thing.save()
    assert (thing.state, thing.state_data["stamp"] != stamp) == ("approval.a", True)


def test_parked_jobs_run_at_once(mount, clock, migrate):
    def charge(call):
        return 1

    options = {"invoke": Invoke(charge, on_done=".b")}
    mount(review_chart("review", **options))
    thing = Thing.objects.create()
    mount(review_chart("approval", **options))
    run_due("default")
    assert Job.objects.get().status == "parked"
    migrate(RenameState("thing", "review", "approval"))
    run_due("default")
    thing.refresh_from_db()
    assert thing.state == "approval.b"


def test_a_compensation_follows_its_state_after_the_row_is_gone(mount, clock, migrate):
    refunds = []

    def charge(call):
        call.instance.send("hold")
        mount(review_chart("approval", **options))
        return 5

    options = {"invoke": Invoke(charge, compensate=lambda call: refunds.append(call.result))}
    mount(review_chart("review", **options)).objects.create()
    run_due("default")
    Thing.objects.all().delete()
    assert refunds == []
    migrate(RenameState("thing", "review", "approval"))
    run_due("default")
    assert refunds == [5]


@pytest.mark.parametrize(
    ("old", "new", "value", "expected"),
    [
        ("p.a", "p.z", "p.a.x|p.b.x", "p.b.x|p.z.x"),
        ("p.b.x", "p.b.y", "p.a.x|p.b.x", "p.a.x|p.b.y"),
        ("p.a", "p.b", "p.a|p.b", "p.b"),
        ("paid", "done", "Paid", "Paid"),
        ("paid", "done", "paid ", "paid "),
        ("paid", "done", "páid", "páid"),
        ("paid", "done", "paid_late", "paid_late"),
        ("paid", "done", "late.paid", "late.paid"),
        ("Paid", "paid", "Paid", "paid"),
        ("a%", "b", "ab", "ab"),
        ("geprüft", "完了", "geprüft.x", "完了.x"),
        ("a", "a.b", "a", "a.b"),
        ("a", "a.b", "a.b", "a.b"),
        ("a.b", "a", "a.b.c", "a.c"),
        ("a", "b", "", ""),
    ],
)
def test_only_the_exact_path_moves(migrate, old, new, value, expected):
    Thing.objects.create()
    Thing._base_manager.update(state=value, state_data=None)
    migrate(RenameState("thing", old, new))
    assert Thing.objects.values_list("state", "state_data").get() == (expected, None)
    assert Thing.objects.filter(state_data__isnull=True).exists()


def test_a_renamed_region_carries_on_with_no_extra_entry(mount, clock, migrate):
    def chart(name):
        timed = State(initial="x", states={"x": State(after={HOUR: "y"}), "y": State()})
        return Machine("m", initial="p", states={"p": Parallel(states={name: timed, "m": timed})})

    thing = mount(chart("a")).objects.create()
    migrate(RenameState("thing", "p.a", "p.z"))
    mount(chart("z"))
    clock.advance(HOUR)
    thing.refresh_from_db()
    assert (thing.state, thing.state_machine.version) == ("p.m.y|p.z.y", 3)


def test_a_state_moved_into_a_parent_has_been_in_it_all_along(mount, clock, migrate):
    mount(Machine("m", initial="b", states={"b": State()})).objects.create()
    clock.advance(HOUR)
    migrate(RenameState("thing", "b", "review.b"))
    mount(review_chart("review"))
    assert Thing.objects.in_state("review", longer_than=HOUR / 2).count() == 1


def test_reversing_a_merge_leaves_the_rows_that_were_always_there(migrate):
    orders = [Order.objects.create(state=state) for state in ("on_hold", "awaiting_payment")]
    operation = RenameState("order", "on_hold", "awaiting_payment", merge=True)
    migrate(operation)
    migrate(operation, backwards=True)
    assert [order.send("cancel").source for order in orders] == ["awaiting_payment"] * 2


def test_only_the_named_machine_moves(migrate):
    Lamp.objects.create(code="a")
    with pytest.raises(ValueError, match="Pass field="):
        migrate(RenameState("lamp", "off", "dark"), "maintenance")
    migrate(RenameState("lamp", "off", "dark", field="dimmer"), "maintenance")
    assert Lamp.objects.values_list("power", "dimmer").get() == ("off", "dark")


def test_a_router_keeps_it_off_other_databases(migrate, settings):
    Order.objects.create()
    settings.DATABASE_ROUTERS = [SimpleNamespace(allow_migrate=lambda db, app, **hints: False)]
    migrate(RenameState("order", "cart", "basket"))
    assert Order.objects.get().state == "cart"


def test_mistakes_are_named(migrate):
    for path in ("", "a|b", "a..b", None):
        with pytest.raises(ValueError, match="path of one state"):
            RenameState("order", path, "b")
    with pytest.raises(ValueError, match=r"shop\.Order\.state"):
        RenameMachine("order", "purchase")
    with pytest.raises(LookupError, match=r'no model "app\.ordr"'):
        migrate(RenameState("ordr", "a", "b"))
    with pytest.raises(LookupError, match='no StateField named "status"'):
        migrate(RenameMachine("app.Order.state", "app.Order.status"))


def test_a_machine_takes_its_history_timers_and_incoming_messages(mount, clock, migrate):
    orders = [Order.objects.create() for _ in range(4)]
    for order in orders:
        order.send("checkout")
    tell = To(do=lambda step: step.send_to(orders[0], "pay"))
    mount(Machine("m", initial="a", states={"a": State(on={"go": tell})}))
    Thing.objects.create().send("go")
    message = Job.objects.filter(kind="message").values("name", "data")
    before = message.get()

    operation = RenameMachine("shop.Purchase.status", "app.Order.state")
    migrate(operation, backwards=True)
    assert set(Entry.objects.values_list("machine", flat=True)) == {
        "shop.purchase.status",
        "app.thing.state",
    }
    assert message.get()["name"] == f"shop.purchase.status {orders[0].pk}"
    clock.advance(HOUR)
    assert Job.objects.filter(status="parked").count() == 5

    migrate(operation)
    assert message.get() == before
    assert Entry.objects.filter(machine="app.order.state").count() == 8
    assert Job.objects.filter(status="pending").count() == 5
    run_due("default")
    assert Order.objects.filter(state="expired").count() == 4


def test_a_machine_may_change_only_its_case(migrate):
    Order.objects.create()
    migrate(RenameMachine("app.Order.State", "app.Order.state"), backwards=True)
    migrate(RenameMachine("app.Order.STATE", "app.Order.state"))
    assert Entry.objects.get().machine == "app.order.State"


def test_rows_remember_a_renamed_subclass(migrate):
    DeskLamp.objects.create(code="a")
    operation = RenameMachine("maintenance.TableLamp.power", "maintenance.DeskLamp.power")
    migrate(operation, backwards=True)
    assert Lamp.objects.get().power_data["model"] == "maintenance.tablelamp"
    migrate(operation)
    assert Lamp.objects.get().power_data["model"] == "maintenance.desklamp"


@pytest.mark.django_db(transaction=True)
def test_no_step_is_lost_beside_live_senders(mount, migrate):
    def count(step):
        step.context["n"] += 1

    states = {n: State(on={"tick": To(n, do=count)}, after={HOUR: n}) for n in ("a", "b")}
    mount(Machine("m", initial="a", context={"n": 0}, states=states))
    things = [Thing.objects.create() for _ in range(5)]

    def tick():
        for _ in range(15):
            for thing in Thing.objects.all():
                thing.send("tick")
        connections.close_all()

    senders = [threading.Thread(target=tick) for _ in range(2)]
    for sender in senders:
        sender.start()
    while any(sender.is_alive() for sender in senders):
        migrate(RenameState("thing", "b", "a"))
        migrate(RenameState("thing", "a", "b"))
    for thing in things:
        thing.refresh_from_db()
        handle = thing.state_machine
        assert (thing.state, handle.snapshot.context["n"], handle.version) == ("b", 30, 31)
        assert [job.name for job in handle.jobs()] == ["b|after 1h"]


def test_a_rename_that_could_move_a_state_twice_is_refused():
    with pytest.raises(ValueError, match=r'Rename "x\.a\.a" first'):
        MoveState("x.a", "x").value("x.a.a")
