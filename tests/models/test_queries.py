from datetime import timedelta

import pytest
from django.db import connection
from django.db.models import Count, Exists, OuterRef, Q, QuerySet

from django_statekit import Machine, Parallel, State
from django_statekit.models import lookups
from django_statekit.testing import place
from tests.app.models import Order, Thing

from .models import Legacy

pytestmark = pytest.mark.django_db


def choice(*names, **children):
    states = dict.fromkeys(names, State()) | children
    return State(initial=next(iter(states)), states=states)


REGIONS = {"door": choice("shut", "open"), "door_2": choice(x=choice("deep", "deeper"), y=State())}
CHARTS = {
    "nested": (
        Machine(
            "m",
            initial="on",
            states={"on": choice(run=Parallel(states=REGIONS), idle=State()), "on%": State()},
        ),
        "on.run.",
        ["on%", "on.idle", "on", "on.run"],
    ),
    "parallel root": (Machine("m", states=REGIONS, parallel=True), "", []),
}


@pytest.mark.parametrize("most_values", [2000, 2])
@pytest.mark.parametrize("chart", CHARTS)
def test_matches_agrees_with_the_row_even_one_older_than_a_state(
    mount, monkeypatch, chart, most_values
):
    machine, prefix, others = CHARTS[chart]
    monkeypatch.setattr(lookups, "_MOST_VALUES", most_values)
    lookups.stored_values.cache_clear()
    mount(machine)
    doors = [None, "door", "door.shut", "door.open"]
    seconds = [None, "door_2", "door_2.x", "door_2.x.deep", "door_2.x.deeper", "door_2.y"]
    values = ["|".join(prefix + p for p in (a, b) if p) for a in doors for b in seconds] + others
    for value in values:
        Thing._base_manager.filter(pk=Thing.objects.create().pk).update(state=value)
    rows = list(Thing.objects.all())
    for path in filter(None, machine.chart.nodes):
        expected = {row.state for row in rows if row.state_machine.matches(path)}
        assert {row.state for row in Thing.objects.filter(state__matches=path)} == expected, path
        rest = {row.state for row in Thing.objects.exclude(state__matches=path)}
        assert rest == set(values) - expected, path


def test_matches_works_in_q_across_relations_and_in_subqueries(mount):
    mount(Machine("m", initial="a", states={"a": choice("x", "y"), "b": State()}))
    parent = Thing.objects.create(state="a.y")
    child = Thing.objects.create(state="b", parent=parent)
    rows = Thing.objects.order_by("pk")
    assert list(rows.filter(parent__state__matches="a")) == [child]
    assert list(rows.exclude(parent__state__matches="a")) == [parent]
    assert list(rows.filter(thing__state__matches="b")) == [parent]
    assert list(rows.exclude(thing__state__matches="b")) == [child]
    assert rows.filter(Q(parent__state__matches="a") | ~Q(state__matches="b")).count() == 2
    assert list(rows.filter(Exists(rows.filter(parent=OuterRef("pk"), state__matches="b")))) == [
        parent
    ]
    assert rows.aggregate(n=Count("pk", filter=Q(state__matches="a"))) == {"n": 1}
    assert rows.filter(parent__state__matches="a").update(count=1) == 1


def test_null_is_the_initial_state_but_a_missing_related_row_is_not():
    parent = Legacy.objects.create()
    child = Legacy.objects.create(parent=parent, status="open")
    Legacy.objects.filter(pk=parent.pk).update(status=None, status_data=None)
    assert list(Legacy.objects.in_state("new")) == [parent]
    assert list(Legacy.objects.filter(Q(parent__status__matches="new") | Q(pk=0))) == [child]


def test_a_misspelt_state_is_an_error():
    with pytest.raises(ValueError, match='Did you mean "fulfilment"'):
        Order.objects.filter(state__matches="fulfillment")
    with pytest.raises(ValueError, match='no state "packing"'):
        Order.objects.in_state("packing")
    with pytest.raises(ValueError, match="empty"):
        Order.objects.filter(state__matches="")


def test_matches_uses_the_index():
    QuerySet(Order).bulk_create(Order(state="completed") for _ in range(2000))
    if connection.vendor == "postgresql":
        connection.cursor().execute("ANALYZE app_order")
    plan = Order.objects.filter(state__matches="fulfilment").explain()
    assert "app_order_state" in plan
    assert " ALL " not in plan  # MySQL's word for a full scan


@pytest.mark.parametrize("inner", ["x", "2", "größe 'l'", 'say "hi"'])
def test_rows_in_a_state_for_longer_than_some_time(mount, clock, inner):
    a = State(initial="w", states={"w": State(on={"go": inner}), inner: State()})
    mount(Machine("m", initial="a", states={"a": a, "b": State()}))
    old = Thing.objects.create()
    place(Thing.objects.create(), "b")
    clock.advance(timedelta(days=2))
    old.send("go")
    Thing.objects.create()
    clock.advance(60)
    rows = Thing.objects
    assert list(rows.in_state("a", longer_than=timedelta(days=1))) == [old]
    assert list(rows.in_state(f"a.{inner}", longer_than=59.5)) == [old]
    assert list(rows.in_state(f"a.{inner}", longer_than=60.5)) == []
    assert rows.in_state("a", longer_than=1).in_state("a.w", longer_than=2).send("go").applied == 1
