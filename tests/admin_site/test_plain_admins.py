"""An admin that lacks the mixin undoes no step either."""

import pytest

from tests.models import models as other_models

from .models import Contract, Party
from .pages import inputs, text, url

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("/bare/admin_site/party/1/change/", "contract_set-0-limit"),
        ("/plain/admin_site/party/1/change/", "contract_set-0-limit"),
        ("/plain/admin_site/contract/1/change/", "limit"),
        ("/plain/admin_site/contract/", "form-0-limit"),
    ],
)
def test_a_step_outlives_an_older_page(admin_client, address, name):
    contract = Contract.objects.create(pk=1, party=Party.objects.create(pk=1, name="A"))
    data = inputs(admin_client.get(address))
    contract.send("sign")
    assert admin_client.post(address, data | {name: 7, "_save": "Save"}).status_code == 302
    assert Contract.objects.values_list("title", "limit").get() == ("signed", 7)


def test_a_currency_that_has_changed_conflicts_with_an_edit_of_the_amount(admin_client):
    money = pytest.importorskip("djmoney.money").Money
    row = other_models.Priced.objects.create(price=money(5, "EUR"))
    data = inputs(admin_client.get(url(row, "plain")))
    row.price = money(5, "USD")
    row.save()
    assert "conflict" in text(admin_client.post(url(row, "plain"), data | {"price_0": 3}))
    assert other_models.Priced.objects.get().price == money(5, "USD")
