import random
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from billing import gateway
from billing.gateway import Payment
from billing.models import Subscription
from django_statekit.models import Job
from django_statekit.testing import virtual_time

DAY = timedelta(days=1)
START = datetime(2027, 1, 1, tzinfo=UTC)
LAST_DAYS = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]


@pytest.fixture
def clock(db):
    with virtual_time(START) as clock:
        yield clock


def subscribe(customer, zone="UTC", day=15, hour=9):
    trial_end = datetime(2027, 1, day, hour, tzinfo=ZoneInfo(zone))
    return Subscription.objects.create(customer=customer, zone=zone, trial_ends_at=trial_end)


def paid_periods(row):
    paid = Payment.objects.filter(subscription=row.pk, status="paid")
    return sorted(paid.values_list("period", flat=True))


def test_over_a_year_each_period_is_charged_exactly_once(clock, monkeypatch):
    chance, post, late, asked = random.Random(17), gateway.notify, [], defaultdict(dict)

    def accepts(call):
        period, tries = call.context["period"], call.context["tries"]
        asked[call.instance.customer].setdefault((period, tries), clock.now())
        if call.instance.customer == "broke":
            return period < 3
        return call.instance.customer != "slow payer" or tries > period % 4

    def notify(payment):
        """Early, late or both, and one answer in five is lost."""
        for delay in chance.choice([[0], [0, 0], [1], [0, 3], [2, 40]]):
            if delay and payment.status == "paid":
                late.append((clock.now() + delay * DAY, payment))
            else:
                assert post(payment) == 204
        if chance.random() < 0.2 and payment.reference not in lost:
            lost.add(payment.reference)
            raise TimeoutError

    lost = set()
    monkeypatch.setattr(gateway, "accepts", accepts)
    monkeypatch.setattr(gateway, "notify", notify)
    punctual = [
        subscribe("month end", "America/New_York", day=31, hour=23),
        subscribe("midnight", "Pacific/Auckland", day=2, hour=0),
        subscribe("leap day", "Asia/Kolkata", day=29),
        subscribe("slow payer", "Europe/Berlin", day=10),
    ]
    broke, traveller, leaver = map(subscribe, ["broke", "traveller", "leaver"])
    plans = {
        "03-20": (traveller, "pause"),
        "06-01": (traveller, "resume"),
        "07-20": (leaver, "cancel"),
    }
    for _ in range(366):
        clock.advance(DAY)
        for due, payment in [each for each in late if each[0] <= clock.now()]:
            late.remove((due, payment))
            assert post(payment) == 204
        if clock.now().year == 2027 and (plan := plans.get(f"{clock.now():%m-%d}")):
            plan[0].send(plan[1])

    for row in punctual:
        zone = ZoneInfo(row.zone)
        first = row.trial_ends_at.astimezone(zone)
        assert paid_periods(row)[:12] == list(range(12))
        assert len(set(paid_periods(row))) == len(paid_periods(row))
        assert [asked[row.customer][period, 1].astimezone(zone) for period in range(12)] == [
            first.replace(month=month, day=min(first.day, last))
            for month, last in enumerate(LAST_DAYS, 1)
        ]
    # April lay wholly in the pause. May's period was still running on the day of the return.
    assert paid_periods(traveller) == [0, 1, 2, *range(4, 12)]
    assert paid_periods(leaver) == list(range(7))
    assert paid_periods(broke) == [0, 1, 2]
    tries = [at for (period, _), at in asked["broke"].items() if period == 3]
    assert [(at - tries[0]).days for at in tries] == [0, 1, 3, 7]
    assert Subscription.objects.filter(state="cancelled").count() == 2
    assert lost
    assert not Job.objects.filter(status="failed").exists()


def test_a_pause_waits_for_the_charge_in_hand(clock, monkeypatch):
    post = gateway.notify
    monkeypatch.setattr(gateway, "notify", lambda payment: None)
    row = subscribe("ada")
    clock.advance(15 * DAY)
    assert row.send("pause").deferred
    post(Payment.objects.get())
    clock.advance(60 * DAY)
    row.refresh_from_db()
    assert (row.state, paid_periods(row)) == ("paused", [0])


@pytest.mark.parametrize(
    ("customer", "state", "paid"), [("ada", "active", [0, 1]), ("declined", "cancelled", [])]
)
def test_the_gateway_is_asked_if_no_webhook_comes(clock, monkeypatch, customer, state, paid):
    monkeypatch.setattr(gateway, "notify", lambda payment: None)
    row = subscribe(customer)
    clock.advance(50 * DAY)
    row.refresh_from_db()
    assert (row.state, paid_periods(row)) == (state, paid)


def test_a_webhook_after_the_answer_changes_nothing(clock, monkeypatch):
    post = gateway.notify
    monkeypatch.setattr(gateway, "notify", lambda payment: None)
    subscribe("ada")
    clock.advance(20 * DAY)
    assert post(Payment.objects.get()) == 204
    assert Subscription.objects.get().state == "active"


def test_an_unsigned_webhook_changes_nothing(clock, client):
    notice = {"subscription": subscribe("ada").pk, "status": "cancel", "charge": "1"}
    assert client.post("/webhooks/gateway/", notice, "application/json").status_code == 403
    assert Subscription.objects.get().state == "trial"
