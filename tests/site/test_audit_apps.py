import pytest
from auditlog.models import LogEntry
from auditlog.registry import auditlog
from django.db.models.signals import post_save

from django_statekit.models import Entry, Job
from tests.helpers import fresh

from .shop.models import HOUR, Plain, Purchase

pytestmark = pytest.mark.django_db

SECRET = "tok_planted"
WAYS = {
    "send": lambda row: fresh(row).send("pay", SECRET),
    "bulk": lambda row: Purchase.objects.all().send("pay", SECRET),
    "force": lambda row: fresh(row).state_machine.force("paid", actor="ann", reason="Paid cash."),
}
every_way = pytest.mark.parametrize("pay", WAYS.values(), ids=WAYS)


def logged(row, name):
    entries = LogEntry.objects.get_for_object(row).order_by("id")
    return [tuple(entry.changes[name]) for entry in entries if name in entry.changes]


def everything_logged():
    return repr(list(LogEntry.objects.values()))


@pytest.fixture
def register():
    models = []

    def register(model, **options):
        models.append(model)
        auditlog.register(model, **options)

    yield register
    for model in models:
        auditlog.unregister(model)


@every_way
def test_each_step_is_recorded_once_and_a_stale_save_adds_only_its_edit(clock, pay):
    stale = Purchase.objects.create()
    pay(stale)
    stale.note = "gift"
    stale.save()
    clock.advance(HOUR)

    assert logged(stale, "state") == [("None", "cart"), ("cart", "paid"), ("paid", "expired")]
    assert logged(stale, "note") == [("None", ""), ("", "gift")]
    assert LogEntry.objects.get_for_object(stale).count() == 4
    records = stale.records.order_by("history_id").values_list("state", "note")
    assert list(records) == [("cart", ""), ("paid", ""), ("paid", "gift"), ("expired", "gift")]


def test_a_tracker_sees_a_send_once():
    seen = []

    def hook(instance, **kwargs):
        seen.append(instance.tracker.changed())

    row = Purchase.objects.create()
    post_save.connect(hook, Purchase)
    try:
        row.send("pay")
        row.note = "gift"
        row.save()
    finally:
        post_save.disconnect(hook, Purchase)
    assert seen == [{"state": "cart"}, {"note": ""}]


@every_way
def test_a_monitor_field_is_set_by_a_step_and_kept_by_a_stale_save(pay):
    stale = Purchase.objects.create()
    assert fresh(stale).moved_at is None
    pay(stale)
    moved_at = fresh(stale).moved_at
    stale.save()
    assert moved_at is not None
    assert fresh(stale).moved_at == moved_at


def test_neither_app_copies_a_secret():
    row = Purchase.objects.create()
    row.send("pay", SECRET)
    assert SECRET in repr(fresh(row).state_data)
    row.delete()
    assert LogEntry.objects.latest("id").serialized_data["fields"]["state"] == "paid"
    assert SECRET not in everything_logged() + repr(list(Purchase.records.values()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"exclude_fields": ["note"]},
        {"serialize_data": True, "serialize_auditlog_fields_only": True},
        {"serialize_data": True, "serialize_kwargs": {"use_natural_foreign_keys": True}},
    ],
)
@pytest.mark.parametrize("as_json", [False, True])
def test_auditlog_leaves_out_the_context_however_a_model_is_registered(
    register, settings, options, as_json
):
    settings.AUDITLOG_STORE_JSON_CHANGES = as_json
    register(Plain, **options)
    row = Plain.objects.create()
    row.send("pay", SECRET)
    assert logged(row, "state")[-1] == ("cart", "paid")
    assert "state_data" not in everything_logged()


def test_auditlog_copies_the_context_if_asked_by_name(register):
    register(Plain, include_fields=["state_data"])
    Plain.objects.create().send("pay", SECRET)
    assert SECRET in everything_logged()


def test_auditing_all_models_copies_no_history_or_job(register):
    register(Entry)
    register(Job)
    Plain.objects.create().send("pay", SECRET)
    assert (Entry.objects.all().delete()[0], Job.objects.all().delete()[0]) == (2, 1)
    assert not LogEntry.objects.exists()
