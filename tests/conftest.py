import threading
from contextlib import ExitStack

import pytest
from django.db import connections, transaction
from django.db.models.signals import post_save
from django.test import TransactionTestCase

from django_statekit.db import clock as db_clock
from django_statekit.retry import Retry
from django_statekit.rows.bound_machine import machine_of
from django_statekit.testing import virtual_time
from tests.app.models import Thing

KEPT_TABLES = {"auth_permission", "django_content_type"}


@pytest.fixture
def clock(db):
    with virtual_time() as clock:
        yield clock


@pytest.fixture
def lag(clock):
    """Lets time pass with no worker running."""

    def lag(duration):
        later = db_clock.virtual() + duration
        db_clock.virtual = lambda: later

    return lag


@pytest.fixture
def mount(db, monkeypatch):
    """Puts a chart written in a test on the `Thing` model, as a deploy would."""

    def mount(machine, model=Thing, field=None):
        bound = machine_of(model, field)
        changed = type(bound)(machine, bound.field, bound.data_field)
        monkeypatch.setattr(bound.field, "machine", machine)
        for name, value in vars(changed).items():
            monkeypatch.setattr(bound, name, value)
        return model

    return mount


@pytest.fixture(params=["compiled", "save"])
def write_path(request):
    """Runs a test on both ways of writing a step. Any receiver makes a step call save()."""

    def receiver(**kwargs):
        pass

    if request.param == "save":
        post_save.connect(receiver)
    yield
    post_save.disconnect(receiver)


@pytest.fixture
def together(transactional_db):
    """Runs each function in a thread with a connection of its own, and returns their results."""

    def together(*functions):
        results, errors = [None] * len(functions), []
        gate = threading.Barrier(len(functions))

        def run(number, function):
            try:
                gate.wait()
                results[number] = function()
            except Exception as error:
                errors.append(error)
            finally:
                connections.close_all()

        threads = [threading.Thread(target=run, args=pair) for pair in enumerate(functions)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert errors == []
        return results

    return together


@pytest.fixture(autouse=True)
def exact_default_waits(request, monkeypatch):
    if "jitter" not in request.node.name:
        monkeypatch.setitem(vars(Retry().backoff), "jitter", 0)


def empty_used_tables(test):
    """In place of Django's flush, which truncates every table and makes all permissions again."""
    for alias in test._databases_names(include_mirrors=False):
        connection = connections[alias]
        names = set(connection.introspection.django_table_names(only_existing=True))
        tables = list(map(connection.ops.quote_name, names - KEPT_TABLES))
        probes = (f"SELECT {n} WHERE EXISTS (SELECT 1 FROM {t})" for n, t in enumerate(tables))
        with connection.constraint_checks_disabled(), transaction.atomic(alias):
            cursor = connection.cursor()
            cursor.execute(" UNION ALL ".join(probes))
            for (number,) in cursor.fetchall():
                cursor.execute(f"DELETE FROM {tables[number]}")


@pytest.fixture(autouse=True, scope="session")
def quick_flush():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransactionTestCase, "_fixture_teardown", empty_used_tables)
        yield


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that is skipped")
    parser.addoption(
        "--sql",
        choices=["committed", "observed"],
        help="commit steps, instead of nesting them in the test's transaction; or watch each query",
    )


def pytest_collection_modifyitems(config, items):
    for item in items if config.getoption("--sql") == "committed" else ():
        marker = item.get_closest_marker("django_db")
        if marker or "db" in item.fixturenames:
            options = (marker.kwargs if marker else {}) | {"transaction": True}
            item.add_marker(pytest.mark.django_db(**options), append=False)


@pytest.fixture(autouse=True)
def observed_sql(request):
    with ExitStack() as stack:
        for connection in connections.all() if request.config.option.sql == "observed" else ():
            stack.enter_context(connection.execute_wrapper(lambda run, *query: run(*query)))
        yield


def fail_if_skipped(config, report):
    if not report.skipped:
        return report
    needs_newer_django = "new in Django" in str(report.longrepr)
    if config.getoption("--no-skips") and not needs_newer_django:
        report.outcome, report.longrepr = "failed", f"Skipped under --no-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped(collector.config, (yield))
