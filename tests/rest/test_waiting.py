from datetime import timedelta

import pytest
from django.db import connection

from django_statekit import Invoke, Machine, State
from django_statekit.jobs import inline_worker
from django_statekit.retry import Permanent, RetryAfter
from tests.app.models import Order

PAY = "/orders/1/events/pay/"


@pytest.fixture
def charging(mount):
    def charging(charge=lambda call: None):
        states = {
            "cart": State(on={"pay": "charging"}),
            "charging": State(invoke=Invoke(charge, on_done="booking")),
            "booking": State(invoke=Invoke(lambda call: None, on_done="paid")),
            "paid": State(after={1: "cart"}),
        }
        mount(Machine("order", initial="cart", states=states), Order)
        return Order.objects.create(pk=1)

    return charging


def raising(error):
    def charge(call):
        raise error

    return charge


@pytest.mark.parametrize(
    "prefer", ["wait=5", 'respond-async, WAIT = "5"; x=1', 'a="b,wait=1",wait=5']
)
def test_it_answers_once_every_call_has_ended(api, clock, charging, prefer):
    charging()
    response = api.post(PAY, headers={"Prefer": prefer})
    body = response.json()
    assert (body["state"], body["version"], body["entry"]["target"]) == ("paid", 4, "charging")
    assert response["Preference-Applied"] == "wait=5"
    assert response["ETag"] == api.get("/orders/1/state/")["ETag"]


@pytest.mark.parametrize("prefer", ["", "wait", "wait=-1", "wait=1.5", "wait=0", "await=5"])
def test_any_other_preference_is_ignored(api, clock, charging, prefer):
    charging()
    response = api.post(PAY, headers={"Prefer": prefer})
    assert response.json()["state"] == "charging"
    assert "Preference-Applied" not in response


def test_the_wait_is_capped(api, clock, charging):
    charging(raising(RetryAfter(3600)))
    start = clock.now()
    response = api.post(PAY, headers={"Prefer": "wait=86400"})
    assert (response.status_code, response.json()["state"]) == (200, "charging")
    assert response["Preference-Applied"] == "wait=10"
    assert clock.now() - start == timedelta(seconds=10)


def test_a_failed_call_is_not_waited_for(api, clock, charging):
    charging(raising(Permanent()))
    start = clock.now()
    assert api.post(PAY, headers={"Prefer": "wait=5"}).json()["state"] == "charging"
    assert clock.now() == start


def test_reading_the_state_can_wait_too(api, clock, charging):
    charging()
    headers = {"If-None-Match": api.post(PAY)["ETag"]}
    assert api.get("/orders/1/state/", headers=headers).status_code == 304
    response = api.get("/orders/1/state/", headers=headers | {"Prefer": "wait=5"})
    assert (response.status_code, response.json()["state"]) == (200, "paid")


@pytest.mark.parametrize("is_atomic", [False, True])
def test_with_a_real_worker(together, api, charging, monkeypatch, is_atomic):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", is_atomic)
    if connection.vendor == "sqlite":
        monkeypatch.setitem(connection.settings_dict["OPTIONS"], "transaction_mode", "IMMEDIATE")
    order = charging()

    def work():
        assert order.state_machine.wait_for("charging", timeout=30)
        inline_worker.run_due("default")

    response, _ = together(lambda: api.post(PAY, headers={"Prefer": "wait=10"}), work)
    assert response.json()["version"] >= 4
