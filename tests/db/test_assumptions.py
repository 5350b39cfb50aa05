"""What `db/` takes for granted about Django and the drivers. Each fails when that changes."""

import inspect
import weakref

import pytest
from django.db import connection, connections, models, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.dispatch import Signal

from django_statekit.db import patches, save_hooks, select_sql
from django_statekit.db.multi_statement import multi_statement
from django_statekit.db.querysets import for_writing
from django_statekit.db.transaction import (
    Transaction,
    callback_count,
    is_callback_pending,
    is_in_savepoint,
    needs_rollback,
)
from tests.app.models import Order, Thing

pytestmark = pytest.mark.django_db(transaction=True)


def select(row):
    select_sql.select("default", Order, Order._meta.pk, [row.pk], "wait")


def books():
    names = "in_atomic_block", "commit_on_exit", "autocommit", "needs_rollback"
    lengths = len(connection.atomic_blocks), len(connection.savepoint_ids)
    return [getattr(connection, name) for name in names], lengths


def test_the_installed_releases_are_tested_ones():
    assert patches.is_tested_django()
    if connection.vendor == "postgresql":
        assert patches.is_tested("psycopg", connection.Database.__version__)


def test_a_transaction_keeps_the_books_that_atomic_does():
    order, seen = Order.objects.create(), []
    for block in (lambda: Transaction(connections["default"]), transaction.atomic):
        with block():
            select(order)
            outer = books()
            with block():
                select(order)
                inner = books()
        seen.append((outer, inner, books()))
    assert seen[0] == seen[1]


def test_callbacks_are_listed_until_their_savepoint_is_undone():
    with transaction.atomic():
        transaction.on_commit(kept := lambda: None)
        with transaction.atomic():
            transaction.on_commit(dropped := lambda: None)
            transaction.set_rollback(True)
        assert callback_count(connection) == 1
        assert [is_callback_pending(connection, each) for each in (kept, dropped)] == [True, False]
        dropped = weakref.ref(dropped)
        assert dropped() is None


def test_a_savepoint_and_a_doomed_transaction_are_seen():
    with transaction.atomic():
        assert not is_in_savepoint(connection)
        assert not needs_rollback(connection)
        with transaction.atomic():
            transaction.set_rollback(True)
            assert is_in_savepoint(connection)
            assert needs_rollback(connection)


def test_a_queryset_that_is_marked_for_writing_asks_the_router_so(monkeypatch):
    monkeypatch.setattr(router, "db_for_read", lambda model, **hints: "replica")
    rows = Order.objects.all()
    assert (rows.db, for_writing(rows).db) == ("replica", "default")


def test_a_signal_lists_its_receivers():
    signal = Signal()
    assert not save_hooks.has_receivers(signal)
    signal.connect(lambda **_: None, Order, weak=False)
    assert save_hooks.has_receivers(signal)


def test_the_hooks_match_djangos_own_methods():
    def parameters(method):
        return list(inspect.signature(method).parameters)

    hooked = save_hooks.HookedModel
    assert parameters(hooked._save_table) == parameters(models.Model._save_table)
    assert parameters(hooked._do_update)[:6] == parameters(models.Model._do_update)[:6]


def test_plain_django_does_not_count_as_patched():
    assert save_hooks.save_observers(Thing) == "none"
    assert not patches.is_patched(connections["default"], "cursor", "commit", "savepoint")


@pytest.mark.parametrize("package", ["django", "psycopg"])
def test_an_untested_release_gets_plain_atomic(monkeypatch, package):
    order = Order.objects.create()
    monkeypatch.setitem(patches.TESTED, package, (0, 0))
    connection.close()
    assert order.send("checkout").target == "awaiting_payment"
    is_ours = package == "django" or connection.vendor == "postgresql"
    assert not (is_ours and multi_statement(connections["default"]))


@pytest.mark.parametrize("method", ["cursor", "_cursor", "commit", "_commit"])
def test_a_tracer_on_djangos_class_sees_a_send(monkeypatch, method):
    first, second, calls = Order.objects.create(), Order.objects.create(), []
    first.send("checkout")
    original = getattr(BaseDatabaseWrapper, method)
    monkeypatch.setattr(BaseDatabaseWrapper, method, lambda *a: (calls.append(1), original(*a))[1])
    second.send("checkout")
    assert len(calls) >= (2 if "cursor" in method else 1)


def test_a_send_inside_a_pipeline():
    order = Order.objects.create()
    with getattr(connection.connection, "pipeline", transaction.atomic)():
        order.send("checkout")
    assert Order.objects.get().state == "awaiting_payment"
