import json

import pytest

from shop.models import Order
from shop.webhooks import sign


@pytest.fixture
def order(clock):
    order = Order.objects.create(items=2)
    order.send("checkout")
    return order


@pytest.fixture
def notify(client, order):
    def post(signature=None, **changes):
        body = json.dumps({"id": "tr_1", "order": order.pk, "amount": "25.00", **changes}).encode()
        headers = {"X-Signature": sign(body) if signature is None else signature}
        return client.post("/webhooks/bank/", body, "application/json", headers=headers)

    return post


def test_a_repeat_counts_once(order, notify):
    assert notify().json() == {"state": "fulfilment.packing", "replayed": False}
    assert notify().json() == {"state": "fulfilment.packing", "replayed": True}
    assert order.state_machine.history().filter(event="bank_confirmed").count() == 1


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"signature": ""}, 403),
        ({"signature": "é"}, 403),
        ({"signature": sign(b"another body")}, 403),
        ({"id": ""}, 400),
        ({"amount": "NaN"}, 400),
        ({"order": 10**30}, 404),
        ({"amount": "24.99"}, 409),
    ],
)
def test_a_bad_notice_changes_nothing(notify, changes, status):
    assert notify(**changes).status_code == status
    assert Order.objects.get().state == "awaiting_payment.ready"


def test_money_that_comes_too_late_is_refused(clock, notify):
    clock.advance(20)
    assert notify().json()["code"] == "wrong_state"
