"""A batch gives the rows, history and times that single steps in key order would."""

import random
import time
from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.db.models import Exists, F, Min, OuterRef, Subquery, Window
from django.db.models.functions import RowNumber

from django_statekit import EventRefused, Machine, State, To
from django_statekit.db import querysets
from django_statekit.jobs import inline_worker
from django_statekit.models import Entry, Job
from django_statekit.rows import batches
from tests.app.models import Order, Thing

pytestmark = pytest.mark.django_db

HOUR = timedelta(hours=1)


def chart(guard=None, do=()):
    go = [To("b", guard=guard, do=do)]
    states = {"a": State(on={"go": go}, after={HOUR: go}), "b": State(after={2 * HOUR: "c"})}
    return Machine("m", initial="a", states=states | {"c": State()})


def following(step):
    return Thing.objects.filter(pk=step.instance.pk + 1)


def fail_on_two(step):
    1 / (step.instance.count - 2)


GUARDS = [
    None,
    lambda step: step.instance.count % 2,
    lambda step: Thing.objects.filter(state="b").count() < 4,
    lambda step: Entry.objects.filter(target="b").count() < 6,
    lambda step: following(step).update(count=F("count") + 1) and step.instance.count < 3,
]
ACTIONS = [
    fail_on_two,
    lambda step: setattr(step.instance, "count", step.instance.count + 1),
    lambda step: setattr(step.instance, "count", F("count") * 2),
    lambda step: following(step).update(count=F("count") + step.instance.count),
    lambda step: step.instance.extra.update(before=Thing.objects.filter(state="b").count()),
    lambda step: step.context.update(at=step.now),
    lambda step: step.instance.count == 3 and following(step).delete(),
]


def selections():
    waiting = Thing.objects.filter(state="a")
    place = Window(RowNumber(), partition_by="note", order_by="pk")
    peers = waiting.filter(note=OuterRef("note"))
    first = peers.values("note").annotate(first=Min("pk")).values("first")[:1]
    return [
        Thing.objects.all(),
        waiting.filter(note="x"),
        waiting.annotate(n=place).filter(n=1),
        waiting.annotate(n=place).filter(n__gt=1),
        waiting.filter(pk=Subquery(first)),
        waiting.filter(Exists(peers.exclude(pk=OuterRef("pk")))),
        waiting.filter(parent__state="a"),
    ]


def stored():
    rows = Thing.objects.order_by("pk")
    columns = "object_id", "version", "event", "source", "target", "created_at", "stayed"
    return (
        [(r.pk, r.state, r.count, r.extra, r.state_machine.snapshot.context) for r in rows],
        sorted(Entry.objects.values_list(*columns)),
        sorted(Job.objects.values_list("object_id", "name", "due_at", "status")),
    )


@contextmanager
def undone():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def loop(rows):
    applied, errors = 0, {}
    for key in sorted(row.pk for row in rows.all()):
        try:
            for row in Thing.objects.filter(pk=key):
                applied += bool(row.send("go"))
        except Exception as error:
            errors[key] = type(error)
    return applied, errors


def random_rows(mount, monkeypatch, rng):
    monkeypatch.setattr(querysets, "CHUNK", rng.choice([3, 5, 50]))
    monkeypatch.setattr(batches, "LONGEST_HOLD", rng.choice([0, 60, 60]))
    mount(chart(rng.choice(GUARDS), rng.sample(ACTIONS, rng.randrange(3))))
    parent = None
    for _ in range(12):
        parent = Thing.objects.create(count=rng.randrange(4), note=rng.choice("xyz"), parent=parent)


@pytest.mark.parametrize("seed", range(40))
def test_a_bulk_send_equals_a_loop(mount, monkeypatch, clock, seed):
    rng = random.Random(seed)
    random_rows(mount, monkeypatch, rng)
    rows = selections()[seed % 7]
    with undone():
        expected = loop(rows), stored()
    result = rows.send("go")
    errors = {key: type(error) for key, error in (result.refused | result.failed).items()}
    assert ((result.applied, errors), stored()) == expected


@pytest.mark.parametrize("seed", range(15))
def test_a_batch_of_timers_equals_one_at_a_time(mount, monkeypatch, lag, seed):
    random_rows(mount, monkeypatch, random.Random(seed))
    lag(HOUR)
    with undone(), monkeypatch.context() as patch:
        patch.setattr(inline_worker, "CHUNK", 1)
        inline_worker.run_due("default")
        expected = stored()
    inline_worker.run_due("default")
    assert stored() == expected


@pytest.fixture
def cachalot(settings):
    loaded = pytest.importorskip("cachalot.settings").cachalot_settings
    settings.CACHALOT_DATABASES = ["default"]
    loaded.load()
    yield
    loaded.unload()


def test_a_guard_counts_earlier_rows_through_a_query_cache(mount, cachalot):
    mount(chart(lambda step: Thing.objects.filter(state="b").count() < 2))
    Thing.objects.bulk_create(Thing() for _ in range(5))
    assert Thing.objects.filter(state="b").count() == 0
    assert Thing.objects.all().send("go").applied == 2
    assert Thing.objects.filter(state="b").count() == 2


def test_a_write_is_noticed_whatever_its_sql_starts_with(mount):
    """Inside `pghistory.context`, each starts with SELECT."""

    def disguise(execute, sql, *rest):
        prefix = "SELECT 1; " if connection.vendor == "postgresql" else "/* a comment */ "
        return execute(prefix + sql if sql.startswith("UPDATE") else sql, *rest)

    mount(chart(lambda step: not step.instance.count, lambda step: Thing.objects.update(count=1)))
    Thing.objects.bulk_create(Thing() for _ in range(5))
    with connection.execute_wrapper(disguise):
        result = Thing.objects.all().send("go")
    assert (result.applied, {type(e) for e in result.refused.values()}) == (1, {EventRefused})


def test_each_step_has_its_own_time(mount):
    mount(chart(do=lambda step: time.sleep(0.02)))
    Thing.objects.bulk_create(Thing() for _ in range(3))
    Thing.objects.all().send("go")
    times = [entry.created_at for entry in Entry.objects.filter(event="go").order_by("id")]
    assert min(times[1] - times[0], times[2] - times[1]) >= timedelta(seconds=0.02)
    assert sorted(Job.objects.values_list("due_at", flat=True)) == [t + 2 * HOUR for t in times]


def test_each_row_has_its_own_auto_now():
    Order.objects.bulk_create(Order() for _ in range(3))
    Order.objects.all().send("checkout")
    times = list(Order.objects.order_by("pk").values_list("updated_at", flat=True))
    assert times == sorted(set(times))


@pytest.mark.django_db(transaction=True)
def test_a_slow_batch_commits_as_it_goes(mount, monkeypatch):
    def slow(step):
        seen.append(len(committed))
        transaction.on_commit(lambda: committed.append(step.instance.pk))
        time.sleep(0.02)

    seen, committed = [], []
    monkeypatch.setattr(batches, "LONGEST_HOLD", 0.01)
    mount(chart(do=slow)).objects.bulk_create(Thing() for _ in range(3))
    assert (Thing.objects.all().send("go").applied, seen) == (3, [0, 1, 2])
