"""Writes that are neither steps nor ordinary saves leave no row without history or timers."""

import json

import pytest
from django.core import serializers
from django.core.management import call_command
from django.db import connection, transaction
from django.forms import modelform_factory

from django_statekit import SYSTEM, Invoke, Machine, State
from django_statekit.models import Job, retry_job
from tests.app.models import Thing
from tests.helpers import events, fresh

from .models import HOUR, Booking, ChildTicket, OneDraft, Ticket

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("model", [Ticket, ChildTicket])
def test_an_updated_state_is_adopted_at_once(clock, model):
    rows = [model.objects.create(), model.objects.create(note="left")]
    assert model.objects.filter(state="new", note="").update(state="open") == 1
    assert [events(fresh(row)) for row in rows] == [["create", "adopt"], ["create"]]
    clock.advance(HOUR)
    assert [fresh(row).state for row in rows] == ["closed", "new"]


def test_the_adoption_is_rolled_back_with_the_update(clock):
    row = Ticket.objects.create()
    with transaction.atomic():
        Ticket.objects.update(state="open")
        transaction.set_rollback(True)
    assert (fresh(row).state, events(row)) == ("new", ["create"])


def upsert(row, moment):
    targeted = connection.features.supports_update_conflicts_with_target
    Booking.objects.bulk_create(
        [Booking(code=row.code, extended_to=moment)],
        update_conflicts=True,
        update_fields=["extended_to"],
        unique_fields=["code"] if targeted else None,
    )


def save(row, moment, **options):
    row.extended_to = moment
    row.save(**options)


def bulk_update(row, moment):
    row.extended_to = moment
    Booking.objects.bulk_update([row], ["extended_to"])


@pytest.mark.parametrize(
    "write",
    [
        upsert,
        save,
        bulk_update,
        lambda row, moment: save(row, moment, update_fields=["extended_to"]),
        lambda row, moment: Booking.objects.update(extended_to=moment),
    ],
)
def test_a_generated_deadline_follows_its_sources(clock, write):
    row = Booking.objects.create(code="a", agreed_at=clock.now() + 9 * HOUR)
    write(row, clock.now())
    assert Job.objects.get().due_at == clock.now() + HOUR


def revert(dump):
    """As django-reversion does."""
    for version in serializers.deserialize("json", dump):
        version.save()


def test_a_revert_restores_the_fields_and_leaves_the_state(clock):
    row = Ticket.objects.create(note="first")
    dump = serializers.serialize("json", [row])
    row.note = "second"
    row.save()
    row.send("open")
    revert(dump)
    assert (fresh(row).state, fresh(row).note) == ("open", "first")
    clock.advance(HOUR)
    assert events(fresh(row)) == ["create", "open", "after"]


def test_a_recovered_row_goes_on_from_its_last_step(clock):
    row = Ticket.objects.create()
    dump = serializers.serialize("json", [row])
    row.send("open")
    Ticket.objects.all().delete()
    clock.advance(2 * HOUR)
    revert(dump)
    assert fresh(row).state == "open"
    clock.advance(HOUR)
    assert events(fresh(row)) == ["create", "open", "adopt", "after"]


def load(tmp_path, text):
    (path := tmp_path / "fixture.json").write_text(text)
    call_command("loaddata", path, verbosity=0)


def test_a_fixture_without_jobs_gets_its_timers_back(clock, tmp_path):
    row = Ticket.objects.create(state="open")
    dump = serializers.serialize("json", [row])
    Ticket.objects.all().delete()
    Job.objects.all().delete()
    load(tmp_path, dump)
    clock.advance(HOUR)
    assert fresh(row).state == "closed"


@pytest.mark.parametrize("has_jobs", [False, True])
def test_a_call_that_a_fixture_lacks_waits_for_an_operator(clock, tmp_path, mount, has_jobs):
    keys = []
    charge = Invoke(lambda call: keys.append(call.key), on_done="paid")
    mount(Machine("m", initial="a", states={"a": State(invoke=charge), "paid": State()}))
    row, job = Thing.objects.create(), Job.objects.get()
    dump = serializers.serialize("json", [row, job] if has_jobs else [row])
    Thing.objects.all().delete()
    Job.objects.all().delete()
    load(tmp_path, dump)
    clock.advance(HOUR)
    if not has_jobs:
        failed = Job.objects.get(status="failed", last_error__contains="restored without")
        assert not keys
        retry_job(failed, actor=SYSTEM, reason="Restored")
        clock.advance(0)
    assert (fresh(row).state, keys) == ("paid", [job.id.hex])


def test_a_fixture_that_names_only_states(clock, tmp_path, django_capture_on_commit_callbacks):
    row = Ticket.objects.create()
    written = [
        {"model": "models.ticket", "pk": pk, "fields": {"state": "open"}}
        for pk in (row.pk, row.pk + 1)
    ]
    with django_capture_on_commit_callbacks(execute=True):
        load(tmp_path, json.dumps(written))
    clock.advance(HOUR)
    histories = [events(each) for each in Ticket.objects.order_by("pk")]
    assert histories == [["create", "adopt", "after"], ["adopt", "after"]]


def test_a_form_checks_a_constraint_on_the_state():
    if not connection.features.supports_partial_indexes:
        return
    first, form = OneDraft.objects.create(note="x"), modelform_factory(OneDraft, fields=["note"])
    assert "one_new" in str(form({"note": "x"}).errors)
    first.send("open")
    assert form({"note": "x"}).is_valid()


def test_an_update_of_rows_that_are_selected_for_update(clock):
    row = Ticket.objects.create()
    assert Ticket.objects.select_for_update().update(state="open") == 1
    assert events(fresh(row)) == ["create", "adopt"]
