"""No secret outlives the job that needed it."""

from datetime import timedelta

import pytest
from django.apps import apps
from django.core.management.sql import emit_post_migrate_signal
from django.db.migrations import Migration
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone
from pydantic import SecretStr

from django_statekit.models import Entry, Job
from django_statekit.retry import Permanent
from tests.app.models import Thing

pytestmark = pytest.mark.django_db

DAY = timedelta(days=1)
CARD = SecretStr("card-4242")


def stored():
    return repr([list(model.objects.values()) for model in (Job, Entry, Thing)])


def quote(call):
    raise ConnectionError(f"Bad card {call.payload.get_secret_value()}")


def quote_a_part(call):
    if call.attempt == 1:
        raise ConnectionError(call.payload.get_secret_value()[2:])


def decline(call):
    raise Permanent(call.payload.get_secret_value())


@pytest.mark.parametrize("charge", [lambda call: [CARD], quote, quote_a_part, decline])
@pytest.mark.parametrize("cancel", [False, True])
def test_nothing_that_is_left_holds_the_secret(charging, clock, charge, cancel):
    def charge_and_cancel(call):
        call.instance.send("cancel")
        return charge(call)

    charging(charge_and_cancel if cancel else charge, CARD, input=CARD)
    assert "card-4242" in stored()
    clock.advance(DAY)
    assert Job.objects.get().status in Job.FINISHED
    assert "rd-4242" not in stored()


def test_a_live_jobs_error_is_kept_with_the_secret_masked(charging, clock):
    charging(quote, CARD)
    clock.advance(0)
    error = Job.objects.get().last_error
    assert error.startswith("ConnectionError: Bad card **********")
    assert "card-4242" not in error


@pytest.mark.parametrize("compensates", [True, False])
def test_a_late_success_gives_its_compensation_the_secrets(
    charging, clock, refunds, outlive_lease, compensates
):
    def charge(call):
        call.instance.send("cancel")
        outlive_lease()
        assert "card-4242" not in stored()
        return CARD

    charging(charge, CARD, compensate=refunds.append if compensates else None)
    clock.advance(DAY)
    expected = [(CARD, None), (CARD, CARD)] if compensates else []
    assert [(call.payload, call.result) for call in refunds] == expected
    assert Job.objects.get().effect == "late"
    assert "card-4242" not in stored()


def test_every_migrate_cleans_the_jobs_that_an_earlier_release_finished(charging, clock):
    charging(lambda call: None, CARD)
    Thing.objects.create().send("pay", "no secret")
    Job.objects.update(status="applied", lane="", due_at=None, last_error="OSError: card-4242")
    Thing.objects.create().send("pay", CARD)
    emit_post_migrate_signal(0, False, "default", apps=apps, plan=[])
    assert [(job.data["payload"], job.last_error) for job in Job.objects.order_by("id")] == [
        ("**********", "OSError"),
        ("no secret", "OSError: card-4242"),
        ({"$secret": "card-4242"}, ""),
    ]


@pytest.mark.parametrize("is_in_plan", [True, False])
def test_migrate_stops_searching_jobs_after_one_that_is_long_past_the_upgrade(charging, is_in_plan):
    charging(lambda call: None, CARD)
    Job.objects.update(status="applied", lane="", due_at=None)
    later = timezone.now() + 30 * DAY
    row = MigrationRecorder.Migration.objects.create(app="shop", name="0009_later", applied=later)
    plan = [(Migration("0009_later", "shop"), False)] if is_in_plan else []
    emit_post_migrate_signal(0, False, "default", apps=apps, plan=plan)
    row.delete()  # No flush empties this table.
    assert (Job.objects.get().data["payload"] == "**********") is is_in_plan
