"""Work on many rows takes the same queries for 20 rows as for 200."""

from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import QuerySet

from django_statekit import Machine, State
from django_statekit.jobs import inline_worker, sweeps
from django_statekit.models import Entry, Job
from tests.app.models import Thing

DAY = timedelta(days=1)


@pytest.fixture(autouse=True)
def chart(mount, clock):
    states = {"a": State(on={"go": "b"}, after={DAY: "b"}), "b": State()}
    mount(Machine("m", initial="a", states=states))


def create(rows):
    return Thing.objects.bulk_create(Thing() for _ in range(rows))


def count_queries(work, *args):
    queries = []

    def note(run, sql, *rest):
        # SQLite has Django split a long INSERT, and an outer transaction adds savepoints.
        if not sql.startswith(("BEGIN", "SAVEPOINT", "RELEASE", 'INSERT INTO "app_thing"')):
            queries.append(sql)
        return run(sql, *rest)

    with connection.execute_wrapper(note):
        work(*args)
    return len(queries)


@pytest.fixture(params=[20, 200])
def rows(request):
    return request.param


def expected(postgresql, mysql, sqlite):
    return {"postgresql": postgresql, "mysql": mysql, "sqlite": sqlite}[connection.vendor]


def test_bulk_create(rows):
    assert count_queries(create, rows) == expected(2, 5, 5)
    assert Job.objects.count() == rows


def test_a_bulk_send(rows):
    create(rows)
    assert count_queries(Thing.objects.filter(state="a").send, "go") == expected(4, 6, 7)
    assert Thing.objects.filter(state="b").count() == rows


def test_timers_that_are_due_together(rows, lag):
    create(rows)
    lag(DAY)
    assert count_queries(inline_worker.run_due, "default") == expected(13, 15, 18)
    assert Thing.objects.filter(state="b").count() == rows


def test_the_sweep(rows):
    create(rows)
    sweeps.sweep("default")
    assert count_queries(sweeps.sweep, "default") == 7


def test_adopting_rows():
    def fix():
        call_command("statekit", "doctor", "--fix", "--database=default", stdout=StringIO())

    # Not a fixed number, since the doctor also visits every other model.
    counts = []
    for rows in (20, 200):
        Thing.objects.all().delete()
        QuerySet(Thing).bulk_create(Thing(state="a") for _ in range(rows))
        counts.append(count_queries(fix))
    assert counts[0] == counts[1]
    assert Entry.objects.count() == 220


if connection.vendor == "postgresql":  # The others write a batch one key at a time.

    def test_a_small_batch_scans_no_whole_table():
        first, second, *_ = create(1000)

        def scans():
            cursor.execute("SELECT relname, seq_scan FROM pg_stat_xact_user_tables")
            return dict(cursor.fetchall())

        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(f"ANALYZE {Thing._meta.db_table}, {Job._meta.db_table}")
            before = scans()
            assert Thing.objects.filter(pk__in=[first.pk, second.pk]).send("go").applied == 2
            assert scans() == before
        assert Job.objects.count() == 998
