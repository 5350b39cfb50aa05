import gc
import weakref

import pytest
from django.db import OperationalError, connection, transaction
from django.db.models import Count, F
from django.test.utils import CaptureQueriesContext

from django_statekit import SYSTEM, EventRefused, Machine, State, To
from django_statekit.db import querysets
from django_statekit.models import Entry
from tests.app.models import Order, Thing
from tests.helpers import events

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(querysets, "PAGE", 8)
    monkeypatch.setattr(querysets, "CHUNK", 4)


@pytest.fixture
def things(mount):
    """Rows numbered by `count`, whose event "go" runs the given actions."""

    def make(number, *actions, guard=None):
        states = {"a": State(on={"go": To("b", guard, actions)}), "b": State(on={"on": "c"})}
        mount(Machine("m", initial="a", states=states | {"c": State()}))
        Thing.objects.bulk_create(Thing(count=n) for n in range(number))
        return list(Thing.objects.order_by("pk"))

    return make


def states():
    return "".join(Thing.objects.order_by("pk").values_list("state", flat=True))


@pytest.mark.usefixtures("write_path")
def test_each_row_has_its_own_outcome(things):
    def act(step):
        step.instance.note = str(6 // (step.instance.count - 5))

    rows = things(10, act, guard=lambda step: step.instance.count != 2)
    totals = []
    result = Thing.objects.all().send("go", reason="r", progress=lambda r: totals.append(r.applied))
    assert (states(), totals) == ("bbabbabbbb", [3, 6, 8])
    assert {key: error.code for key, error in result.refused.items()} == {
        rows[2].pk: "guard_failed"
    }
    assert {key: type(error) for key, error in result.failed.items()} == {
        rows[5].pk: ZeroDivisionError
    }
    assert Entry.objects.filter(event="go", reason="r").count() == 8


@pytest.mark.parametrize(
    "shape",
    [
        lambda rows: rows.reverse(),
        lambda rows: rows.order_by("-count").reverse(),
        lambda rows: rows.order_by("?"),
        lambda rows: rows.values("note"),
        lambda rows: rows.only("note").select_related("parent").prefetch_related("thing_set"),
        lambda rows: rows.annotate(n=Count("thing")).filter(n__gte=0),
        lambda rows: rows.exclude(thing__count=-1).distinct(),
        lambda rows: rows.filter(parent__thing__count__gte=0),
    ],
)
def test_any_queryset_reaches_each_of_its_rows_once(things, shape):
    Thing.objects.update(parent=things(6)[0])
    result = shape(Thing.objects.all()).send("go")
    assert (result.applied, result.refused, states()) == (6, {}, "bbbbbb")


def test_what_is_wrong_for_every_row_is_raised(things):
    things(1)
    with pytest.raises(EventRefused, match="og"):
        Thing.objects.all().send("og")
    with pytest.raises(TypeError, match="slice"):
        Thing.objects.all()[:1].send("go")
    assert (Thing.objects.none().send("go").applied, states()) == (0, "a")


def test_permissions_payloads_and_overdue_timers_apply_to_each_row(clock):
    Order.objects.create(state="fulfilment.packing")
    rows = Order.objects.all()
    for code, actor in [("not_permitted", None), ("invalid_payload", SYSTEM)]:
        assert [error.code for error in rows.send("ship", {}, actor=actor).refused.values()] == [
            code
        ]
    late = Order.objects.create(state="awaiting_payment")
    clock._now += Order.state.field.machine.chart.nodes[late.state].timers[0].delay
    assert rows.send("pay").applied == 0
    assert events(late) == ["create", "after"]


def test_a_guard_sees_the_rows_before_it_in_the_chunk(things):
    things(6, guard=lambda step: Thing.objects.filter(state="b").count() < 2)
    assert (Thing.objects.all().send("go").applied, states()) == (2, "bbaaaa")


def test_an_action_sees_what_an_earlier_one_wrote_to_its_row(things):
    def act(step):
        step.instance.note = str(step.instance.count)
        Thing.objects.update(count=F("count") + 10)

    things(3, act)
    Thing.objects.all().send("go")
    found = Thing.objects.order_by("pk").values_list("note", "count")
    assert list(found) == [("0", 30), ("11", 31), ("22", 32)]


@pytest.mark.parametrize("change", ["leaves the filter", "is deleted", "is sent the event"])
def test_a_row_that_an_earlier_action_takes_out_of_the_queryset_is_left_out(things, change):
    def act(step):
        last = Thing.objects.filter(count=2)
        if step.instance.count == 0:
            if change == "is deleted":
                last.delete()
            elif change == "leaves the filter":
                last.update(note="spared")
            else:
                last.get().send("go")

    things(3, act)
    result = Thing.objects.filter(note="", state="a").send("go")
    assert (result.applied, result.refused, result.failed) == (2, {}, {})


def test_a_bulk_send_from_a_step_queues_the_event_for_that_steps_own_row(things):
    first, *_ = things(3, lambda step: Thing.objects.all().send("on"))
    Thing.objects.exclude(pk=first.pk).update(state="b")
    first.send("go")
    assert (states(), events(first)) == ("ccc", ["create", "go", "on"])


def test_rows_added_meanwhile_are_not_chased(things):
    things(5, lambda step: Thing.objects.create())
    assert (Thing.objects.all().send("go").applied, states()) == (5, "bbbbbaaaaa")


def test_finished_chunks_are_let_go_even_if_a_row_failed(things):
    seen, alive = [], []

    def act(step):
        seen.append(weakref.ref(step.instance))
        return 1 / (step.instance.count % 4 - 3)

    def progress(result):
        gc.collect()
        alive.append(sum(ref() is not None for ref in seen) - len(result.failed))

    things(12, act)
    Thing.objects.all().send("go", progress=progress)
    assert alive == [0, 0, 0]


def test_a_transaction_that_the_database_ended_is_not_reported_as_applied(things, monkeypatch):
    def lose_savepoint(sid):
        raise OperationalError  # as MySQL does after a deadlock

    things(6, lambda step: 1 / (step.instance.count - 5))
    monkeypatch.setattr(connection, "savepoint_rollback", lose_savepoint)
    with transaction.atomic(), pytest.raises((OperationalError, ZeroDivisionError)):
        Thing.objects.all().send("go")


def test_bulk_sends_beside_other_senders_move_each_row_once(together, things):
    def act(step):
        step.instance.note += "x"

    rows = things(60, act)

    def one_by_one():
        applied = 0
        for row in reversed(rows):
            try:
                applied += bool(row.send("go"))
            except EventRefused:
                continue
        return applied

    def in_bulk():
        result = Thing.objects.in_state("a").send("go")
        assert (result.refused, result.failed) == ({}, {})
        return result.applied

    assert sum(together(in_bulk, in_bulk, in_bulk, one_by_one)) == 60
    assert set(Thing.objects.values_list("state", "note")) == {("b", "x")}
    assert Entry.objects.filter(event="go").count() == 60


@pytest.mark.parametrize("failing", [{0}, {25}, {49}, {3, 4, 30}, set(range(50))])
def test_rows_that_raise_leave_the_others_in_a_few_batches(things, failing, monkeypatch):
    monkeypatch.setattr(querysets, "PAGE", 100)
    monkeypatch.setattr(querysets, "CHUNK", 100)
    runs = []

    def act(step):
        runs.append(step.instance.count)
        if step.instance.count in failing:
            raise ValueError

    rows = things(50, act)
    with CaptureQueriesContext(connection) as queries:
        result = Thing.objects.all().send("go")
    assert set(result.failed) == {rows[n].pk for n in failing}
    assert result.applied == Entry.objects.filter(event="go").count() == 50 - len(failing)
    assert max(map(runs.count, runs)) == 2
    locks = [query for query in queries if "statekit_now" in query["sql"]]
    assert len(locks) <= 1 + 4 * len(failing)


def test_bulk_create_with_only_some_keys_raises_the_entry_actions_error(mount):
    runs = []

    def divide(step):
        runs.append(step.instance.count)
        return 1 / step.instance.count

    mount(Machine("m", initial="a", states={"a": State(entry=divide)}))
    with pytest.raises(ZeroDivisionError):
        Thing.objects.bulk_create([Thing(pk=10**6), Thing(count=1)], ignore_conflicts=True)
    assert runs.count(0) == 2
