import random
from datetime import UTC, date, datetime, timedelta

import pytest
from django.contrib.auth.models import AnonymousUser, User
from django.db import connection
from django.db.models import F

from django_statekit import SYSTEM, EventRefused, Machine, State
from django_statekit.changes.states import MoveState
from django_statekit.db import querysets
from django_statekit.maintenance.pruning import Pruning
from django_statekit.maintenance.rewriting import StoredMachine
from django_statekit.models import Entry, forget_actor
from django_statekit.testing import virtual_time
from tests.app.models import Order, Thing
from tests.children.models import Crate, Trailer, Truck
from tests.maintenance.models import Lamp

START, DAY = datetime(2030, 1, 1, tzinfo=UTC), timedelta(days=1)


@pytest.fixture
def clock(db):
    with virtual_time(START) as clock:
        yield clock


def state_at(row, moment, field="state"):
    """Asked in both ways."""
    rows = type(row).objects.with_state_at(moment, field=field)
    answer = getattr(row, f"{field}_machine").state_at(moment)
    assert rows.get(pk=row.pk).state_at == answer
    return answer


def test_before_during_and_after_each_step(clock):
    order = Order.objects.create()
    clock.advance(DAY)
    order.send("checkout")
    order.send("pay")
    moments = [START - DAY, START, START + DAY - timedelta(microseconds=1), START + DAY]
    assert [state_at(order, m) for m in moments] == [None, "cart", "cart", "fulfilment.packing"]
    assert state_at(order, date(2030, 1, 1)) == "cart"
    assert Order.objects.with_state_at(START).filter(state_at="cart").count() == 1
    with pytest.raises(TypeError, match="a datetime or a date"):
        Order.objects.with_state_at(None)


def test_every_kind_of_key(clock, other_collation):
    truck, lamp = Truck.objects.create(), Lamp.objects.create(code="é 1")
    lamp.dimmer_machine.send("flip")
    assert [state_at(lamp, START, field) for field in ("power", "dimmer")] == ["off", "on"]
    assert state_at(Trailer.objects.create(truck=truck), START) == "owed"
    assert state_at(Crate.objects.create(carrier=truck), START) == "packed"


@pytest.fixture
def other_collation(db):
    """On MySQL, the connection's collation need not be the tables'."""
    is_mysql = connection.vendor == "mysql"
    with connection.cursor() as cursor:
        if is_mysql:
            cursor.execute("SET @was = @@collation_connection")
            cursor.execute("SET collation_connection = 'utf8mb4_swedish_ci'")
        yield
        if is_mysql:
            cursor.execute("SET collation_connection = @was")


def test_a_key_that_is_used_again_has_no_past(clock):
    Order.objects.create(pk=1).delete()
    clock.advance(DAY)
    assert state_at(Order.objects.create(pk=1), START) is None


def test_a_run_that_looks_like_a_number(clock):
    order = Order.objects.create()
    Entry.objects.update(run="1234567890e12345")
    Order.objects.update(state_data=order.state_data | {"run": "1234567890e12345"})
    order.refresh_from_db()
    assert sum(Pruning("default", START + DAY).entries()) == 0
    assert state_at(order, START) == "cart"


def test_a_moment_from_the_row(clock):
    Thing.objects.create(due_at=START - DAY)
    Thing.objects.create(due_at=START)
    rows = Thing.objects.with_state_at(F("due_at")).order_by("pk")
    assert [row.state_at for row in rows] == [None, "a"]


def test_naive_times(settings, clock):
    settings.USE_TZ, settings.TIME_ZONE = False, "America/Los_Angeles"
    order = Order.objects.create()
    assert state_at(order, START) == state_at(order, datetime(2029, 12, 31, 16)) == "cart"
    assert state_at(order, datetime(2029, 12, 31, 15)) is None


def test_todays_names_through_a_swap_a_move_and_a_reversal(mount, clock):
    def deploy(first, second):
        states = {first: State(on={"flip": second}), second: State(on={"flip": first})}
        mount(Machine("m", initial=first, states=states))

    def rename(*pairs):
        for old, new in pairs:
            StoredMachine("default", Thing._meta.get_field("state")).apply(MoveState(old, new))

    def flip():
        clock.advance(DAY)
        thing.send("flip")

    def days():
        return [state_at(thing, START + n * DAY) for n in range(4)]

    deploy("a", "b")
    thing = Thing.objects.create()
    flip()
    rename(("a", "spare"), ("b", "a"), ("spare", "b"))
    deploy("b", "a")
    flip()
    flip()
    assert days() == ["b", "a", "b", "a"]
    rename(("a", "c.d"), ("c", "e"))
    assert days() == ["b", "e.d", "b", "e.d"]
    rename(("e.d", "a"))
    assert days() == ["b", "a", "b", "a"]
    assert [entry.target for entry in thing.state_machine.history()] == ["a", "b", "b", "a"]


def test_prune_changes_no_answer_after_its_cut(clock, monkeypatch):
    monkeypatch.setattr(querysets, "PAGE", 4)
    luck, lamps = random.Random(3), [Lamp.objects.create(code=str(n)) for n in range(6)]
    for _ in range(10):
        clock.advance(DAY)
        for lamp in luck.sample(lamps[1:], 2):
            lamp.send("flip")
    lamps.pop().delete()
    cut = START + 6.5 * DAY

    def answers():
        return [state_at(lamp, cut + n * DAY, "power") for lamp in lamps for n in range(5)]

    before = answers()
    counted = sum(Pruning("default", cut, dry_run=True).entries())
    assert sum(Pruning("default", cut).entries()) == counted
    assert answers() == before
    assert None not in before
    assert Entry.objects.filter(created_at__lt=cut).count() == 2 * len(lamps)


@pytest.mark.django_db(databases=["default", "other"])
def test_forget_actor_blanks_one_person_on_every_database():
    ann, bob = User.objects.create(username="ann"), User.objects.create(username="bob")
    here, there = Order.objects.create(), Order.objects.using("other").create()
    here.send("checkout", actor=ann, key="k")
    here.send("pay", actor=bob)
    there.send("checkout", actor=ann)
    assert forget_actor(User(pk=ann.pk)) == 2
    assert [e.actor_label for e in here.state_machine.history()] == ["", "", "bob"]
    assert there.state_machine.history().last().actor == ("auth.user", "", "")
    with pytest.raises(EventRefused, match="already used"):
        here.send("checkout", actor=ann, key="k")


@pytest.mark.django_db(databases=["default", "other"])
def test_forget_actor_tells_names_apart():
    for name in ("ann", "Ann"):
        Order.objects.create().send("checkout", actor=name)
    assert forget_actor("ann") == 1


@pytest.mark.parametrize("nobody", [None, SYSTEM, AnonymousUser(), User(username="deleted")])
def test_forget_actor_needs_a_person(nobody):
    with pytest.raises(ValueError, match="cannot tell who"):
        forget_actor(nobody)


@pytest.mark.timeout(600)
def test_renames_from_before_the_upgrade_count(project):
    chart = """
    class Order(StateMachineMixin, models.Model):
        {} = StateField(Machine("order", initial="{state}", states={{"{state}": State()}}))
    """
    project.models(chart.format("state", state="review"))
    project.manage("makemigrations")
    project.manage("migrate")
    project.python("Order.objects.create()")
    project.manage("migrate", "django_statekit", "0001")
    project.migration(
        "0002_rename",
        'RenameState("order", "review", "approval")',
        'migrations.RenameField("order", "state", "status")',
        'migrations.RenameField("order", "state_data", "status_data")',
        'RenameMachine("shop.Order.state", "shop.Order.status")',
    )
    project.models(chart.format("status", state="approval"))
    project.manage("migrate", "shop")
    project.manage("squashmigrations", "shop", "0002", "--no-input")
    project.manage("migrate")
    ask = (
        "import datetime; print(Order.objects.with_state_at(datetime.date(2999, 1, 1))[0].state_at)"
    )
    assert project.python(ask) == "approval"
