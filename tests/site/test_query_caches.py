from contextlib import nullcontext

import pytest
from django.apps import apps
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_statekit import EventRefused
from django_statekit.db.querysets import all_rows
from django_statekit.models import Entry, Job
from django_statekit.testing import virtual_time

from .shop.models import HOUR, Plain, Special

# Inside a transaction that has written, cacheops caches nothing.
pytestmark = pytest.mark.django_db(
    transaction=True,
    available_apps=[
        "django.contrib.auth",
        "django.contrib.contenttypes",
        "django_statekit",
        "tests.site.shop",
    ],
)

STATES = ["cart", "paid", "shipping", "shipped", "expired"]


@pytest.fixture
def clock():
    with virtual_time() as clock:
        yield clock


def queries_in(read):
    with CaptureQueriesContext(connection) as captured:
        read()
    return len(captured)


def behind_the_cache(assignment):
    with connection.cursor() as cursor:
        cursor.execute(f"UPDATE shop_plain SET {assignment}")


def seen(row, model=Plain):
    """The state, and the numbers of entries and jobs, after checking that all reads agree."""
    found = model.objects.get(pk=row.pk)
    machine = found.state_machine
    assert [s for s in STATES if model.objects.filter(state=s).exists()] == [found.state]
    assert len(machine.history()) == machine.history().count() == machine.version
    assert len(machine.jobs()) == machine.jobs().count()
    return found.state, machine.version, len(machine.jobs())


def test_the_cache_is_on():
    row = Plain.objects.create()
    assert [queries_in(lambda: Plain.objects.get(pk=row.pk)) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("block", [nullcontext, transaction.atomic])
@pytest.mark.parametrize("model", [Plain, Special])
@pytest.mark.parametrize(
    "pay",
    [
        lambda row: row.send("pay"),
        lambda row: type(row).objects.all().send("pay"),
        lambda row: row.state_machine.force("paid", actor="ann", reason="Paid cash."),
        lambda row: type(row).objects.update(state="paid"),
    ],
    ids=["send", "bulk", "force", "adopt"],
)
def test_reads_follow_a_step_and_its_timer(clock, pay, model, block):
    row = model.objects.create()
    assert seen(row) == seen(row, model) == ("cart", 1, 0)
    with block():
        pay(row)
        assert seen(row) == ("paid", 2, 1)
    assert seen(row) == seen(row, model) == ("paid", 2, 1)
    clock.advance(HOUR)
    assert seen(row) == seen(row, model) == ("expired", 3, 0)


def test_reads_follow_a_call(clock):
    row = Plain.objects.create(state="paid")
    row.send("ship")
    assert seen(row) == ("shipping", 2, 1)
    job = row.state_machine.jobs().get()
    job.refresh_from_db()
    clock.advance(0)
    job.refresh_from_db()
    assert (*seen(row), job.status) == ("shipped", 3, 0, "applied")


@pytest.mark.parametrize("bulk", [False, True])
def test_reads_follow_creation(bulk):
    assert (list(Plain.objects.filter(state="paid")), Entry.objects.count()) == ([], 0)
    row = Plain(state="paid")
    Plain.objects.bulk_create([row]) if bulk else row.save()
    assert (list(Plain.objects.filter(state="paid")), Entry.objects.count()) == ([row], 1)
    assert seen(row) == ("paid", 1, 1)


def test_a_step_goes_by_the_row_and_adopts_what_raw_sql_wrote():
    row = Plain.objects.create()
    assert seen(row) == ("cart", 1, 0)
    behind_the_cache("state = 'paid'")
    assert Plain.objects.get(pk=row.pk).state == "cart"
    row.send("ship")
    assert seen(row) == ("shipping", 3, 1)


def test_a_bulk_send_goes_by_the_rows():
    Plain.objects.create(note="due")
    due = Plain.objects.filter(note="due")
    assert len(due.send("ship").refused) == 1
    behind_the_cache("note = ''")
    result = due.send("pay")
    assert (result.applied, result.refused) == (0, {})


def test_an_assignment_that_has_ended_is_not_remembered():
    ann, row = User.objects.create(username="ann"), Plain.objects.create(note="ann")
    assert row.can("approve", actor=ann)
    behind_the_cache("note = 'bob'")
    with pytest.raises(EventRefused) as refused:
        row.send("approve", actor=ann)
    assert refused.value.code == "not_permitted"


@pytest.mark.parametrize(
    "read",
    [list, lambda rows: rows.count(), lambda rows: rows[:5].count(), lambda rows: rows.exists()],
    ids=["list", "count", "subquery", "exists"],
)
def test_the_librarys_own_reads_always_reach_the_database(read):
    tables = [model.objects.all() for model in apps.get_app_config("django_statekit").get_models()]
    for rows in (*tables, all_rows(Plain, "default")):
        assert [queries_in(lambda rows=rows: read(rows.all())) for _ in range(2)] == [1, 1]


def test_reading_past_the_cache_adds_no_sql():
    assert "WHERE" not in str(Job.objects.all().query)
