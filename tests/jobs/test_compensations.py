"""Which outcomes are compensated, and what history then says."""

from datetime import timedelta

import pytest
from django.db import connection

from django_statekit import SYSTEM, Invoke, Machine, State, To
from django_statekit.admin.timeline import Wording
from django_statekit.jobs import inline_worker
from django_statekit.maintenance.doctor import job_problems
from django_statekit.middleware import FailOn, Unique
from django_statekit.models import Entry, Job, JobRefused, discard_job, retry_job
from django_statekit.presentation import show_entry
from django_statekit.retry import Permanent, RetryAfter
from django_statekit.rows import compensations
from django_statekit.signals import entry_recorded, post_transition
from tests.app.models import Thing
from tests.helpers import events, fresh
from tests.rows.helpers import call_without_applying

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("write_path")]

DAY = timedelta(days=1)
EVENT = "statekit.compensate.charging.charge"


def raising(*errors):
    def function(call):
        raise errors[min(call.attempt, len(errors)) - 1]

    return function


def recorded():
    entries = Entry.objects.filter(event=EVENT).order_by("version")
    return [(entry.version, entry.outcome, entry.attempts) for entry in entries]


@pytest.fixture
def cancelled(charging, clock):
    """A finished row whose compensation is due."""

    def make(**options):
        row = charging(raising(ConnectionResetError), **options)
        clock.advance(0)
        row.send("cancel")
        return row

    return make


@pytest.mark.parametrize(
    ("errors", "unknown"),
    [
        ([ConnectionResetError], True),
        ([ConnectionResetError, Permanent], True),
        ([RetryAfter(1), ValueError, KeyError], True),
        ([Permanent], False),
        ([KeyError], False),
        ([RetryAfter(1)], False),
    ],
)
def test_a_failure_is_compensated_unless_every_attempt_had_proof(
    charging, clock, refunds, errors, unknown
):
    row = charging(raising(*errors), middleware=[FailOn(KeyError)])
    clock.advance(DAY)
    error = row.state_machine.history().get(source="charging")
    assert (error.target, error.payload.get("uncertain", False)) == ("declined", unknown)
    assert len(refunds) == len(recorded()) == unknown


def test_a_duplicate_was_never_called_and_is_not_compensated(charging, clock, refunds):
    charging(lambda call: None, middleware=[Unique(lambda call: "one")])
    (second := Thing.objects.create()).send("pay")
    clock.advance(DAY)
    error = second.state_machine.history().last()
    assert (error.payload["type"], error.attempts, refunds) == ("DuplicateJob", 0, [])
    assert "uncertain" not in error.payload


def test_a_late_attempt_that_raises_after_its_compensation_is_compensated_again(
    charging, clock, refunds, outlive_lease
):
    def charge(call):
        call.instance.send("cancel")
        outlive_lease()
        raise ConnectionResetError

    charging(charge)
    clock.advance(DAY)
    assert (len(refunds), recorded()) == (2, [(4, "succeeded", 1), (5, "succeeded", 1)])


def test_a_compensation_is_an_entry_on_a_finished_machine(cancelled, clock):
    row = cancelled(compensate=lambda call: 1 / (call.attempt - 1))
    clock.advance(DAY)
    handle = fresh(row).state_machine
    entry = handle.history().last()
    assert (entry.source, entry.target, entry.actor.kind) == ("cancelled", "cancelled", "system")
    assert (recorded(), handle.version, handle.jobs().count()) == ([(4, "succeeded", 2)], 4, 0)
    shown = show_entry(handle.machine, entry, True)
    assert (shown["outcome"], shown["attempts"], "payload" in shown) == ("succeeded", 2, False)


def test_a_result_says_how_many_attempts_it_took(charging, clock):
    row = charging(lambda call: 1 / (call.attempt - 1))
    clock.advance(DAY)
    assert [entry.attempts for entry in row.state_machine.history()] == [None, None, 2]


def test_it_is_no_transition(mount, clock):
    invoke = Invoke(raising(OSError), name="charge", compensate=lambda call: None)
    states = {
        "charging": State(invoke=invoke, on={"cancel": "cancelled"}),
        "cancelled": State(on={"*": "caught"}, always=To("caught", lambda s: s.instance.count)),
        "caught": State(),
    }
    row = mount(Machine("m", initial="charging", states=states)).objects.create()
    clock.advance(0)
    row.send("cancel")
    Thing.objects.update(count=1)
    heard = []

    def receiver(signal, entry, **kwargs):
        heard.append((signal, entry.event))

    for signal in (post_transition, entry_recorded):
        signal.connect(receiver)
    clock.advance(DAY)
    for signal in (post_transition, entry_recorded):
        signal.disconnect(receiver)
    assert (fresh(row).state, heard) == ("cancelled", [(entry_recorded, EVENT)])


def test_a_failed_one_is_in_history_and_troubles_doctor_until_it_succeeds(cancelled, clock):
    row = cancelled(compensate=lambda call: 1 / call.instance.count)
    clock.advance(DAY)
    assert recorded() == [(4, "failed", 3)]
    assert Entry.objects.get(event=EVENT).payload["type"] == "ZeroDivisionError"
    [problem] = job_problems("default", DAY)
    assert "1 job is failed" in repr(problem)
    Thing.objects.update(count=1)
    retry_job(Job.objects.get())
    clock.advance(DAY)
    assert events(row)[3:] == ["compensate", "retry", "compensate"]
    assert (recorded()[1], list(job_problems("default", DAY))) == ((6, "succeeded", 1), [])
    wording = Wording(row.state_machine.bound)
    assert [wording.title(entry) for entry in row.state_machine.history()[3:]] == [
        "Undoing “Charge” failed",
        "Retried: Undoing “Charge”",
        "Undoing “Charge” succeeded",
    ]


def test_a_crash_before_the_entry_neither_loses_it_nor_repeats_the_call(cancelled, clock, refunds):
    cancelled()
    call_without_applying(Job.objects.get())
    assert (len(refunds), recorded()) == (1, [])
    with pytest.raises(JobRefused, match="has just ended"):
        discard_job(Job.objects.get())
    clock.advance(DAY)
    assert (len(refunds), recorded()) == (1, [(4, "succeeded", 1)])


def test_an_entry_that_cannot_be_written_is_tried_again(cancelled, clock, refunds, monkeypatch):
    cancelled()
    with monkeypatch.context() as patch:
        patch.setattr(compensations, "write_step", lambda *arguments: 1 / 0)
        clock.advance(5)
    clock.advance(DAY)
    assert (len(refunds), recorded()) == (1, [(4, "succeeded", 1)])


def test_workers_that_race_write_one_entry(cancelled, together):
    cancelled()
    call_without_applying(Job.objects.get())
    together(*[lambda: inline_worker.run_due("default")] * 3)
    assert recorded() == [(4, "succeeded", 1)]


@pytest.mark.parametrize("key_is_reused", [False, True])
def test_a_deleted_rows_history_goes_on(cancelled, clock, key_is_reused):
    row = cancelled()
    Thing.objects.all().delete()
    if key_is_reused:
        Thing.objects.create(pk=row.pk)
    clock.advance(DAY)
    entry = Entry.objects.get(event=EVENT)
    assert (entry.version, entry.target, entry.run) == (4, "cancelled", row.state_data["run"])
    assert Job.objects.get().status == "abandoned"


def test_a_history_that_was_erased_with_its_row_is_not_started_again(cancelled, clock, refunds):
    cancelled()
    Thing.objects.all().delete()
    Entry.objects.all().delete()
    clock.advance(DAY)
    assert (len(refunds), Entry.objects.count(), Job.objects.get().status) == (1, 0, "abandoned")


def test_a_stranded_row_is_refunded_at_once_and_gets_its_entry_later(
    cancelled, clock, refunds, lag
):
    row = cancelled()
    with connection.cursor() as cursor:
        cursor.execute("UPDATE app_thing SET state = 'gone'")
    clock.advance(0)
    assert (len(refunds), recorded(), Job.objects.get().status) == (1, [], "parked")
    fresh(row).state_machine.force("new", actor=SYSTEM, reason="Its state is gone.")
    lag(DAY)
    inline_worker.run_due("default")
    assert (len(refunds), recorded()) == (1, [(5, "succeeded", 1)])


def kept():
    entries = Entry.objects.filter(event="statekit.abandon.charging.charge").order_by("version")
    return [entry.outcome for entry in entries]


@pytest.mark.parametrize("leave", [lambda row: row.send("cancel"), Thing.delete])
@pytest.mark.parametrize(
    ("error", "outcomes"),
    [(None, ["succeeded"]), (ConnectionResetError, ["unknown"]), (Permanent, [])],
)
def test_an_overtaken_call_with_no_compensation_is_in_history(
    charging, clock, leave, error, outcomes
):
    def charge(call):
        leave(Thing.objects.get())
        if error:
            raise error

    charging(charge, compensate=None)
    clock.advance(DAY)
    assert kept() == outcomes
    assert Job.objects.get().status == "abandoned"


def test_a_late_success_follows_an_unknown_outcome_in_history(charging, clock, outlive_lease):
    def charge(call):
        row.send("cancel")
        outlive_lease()

    row = charging(charge, compensate=None)
    clock.advance(DAY)
    assert kept() == ["unknown", "succeeded"]
    wording = Wording(row.state_machine.bound)
    assert [wording.title(entry) for entry in row.state_machine.history()][-2:] == [
        "Charge may have succeeded",
        "Charge succeeded",
    ]


def test_an_unknown_outcome_that_on_error_took_needs_no_second_entry(charging, clock):
    row = charging(raising(ConnectionResetError), compensate=None)
    clock.advance(DAY)
    assert events(row) == ["create", "pay", "error"]
