from django_statekit import Final, Refuse, State, To
from tests.app.models import Order
from tests.charts.helpers import chart


def test_a_deferred_event_is_accepted_but_not_applied(api, mount, monkeypatch):
    states = {"busy": State(defer="pay", on={"ready": "ready"}), "ready": State(on={"pay": "paid"})}
    mount(chart(states | {"paid": Final()}), Order)
    Order.objects.bulk_create([Order(pk=1), Order(pk=2)])
    for _ in range(2):
        response = api.post("/orders/1/events/pay/", headers={"Idempotency-Key": "k"})
        assert (response.status_code, response.json()["entry"]["deferred"]) == (202, True)
    monkeypatch.setattr("django_statekit.charts.limits.DEFERRED_EVENTS", 1)
    response = api.post("/orders/1/events/pay/")
    assert (response.status_code, response.json()["code"]) == (409, "too_many_deferred")
    assert api.post("/orders/events/pay/", {"ids": [2]}).json()["deferred"] == 1
    response = api.post("/orders/1/events/ready/")
    assert (response.status_code, response.json()["state"]) == (200, "paid")


def test_a_guards_errors_come_by_field(api, mount):
    to = To(guard=lambda step: Refuse("Check the form.", {"card": "It has expired."}))
    mount(chart({"cart": State(on={"pay": to})}), Order).objects.create(pk=1)
    assert api.post("/orders/1/events/pay/").json()["errors"] == {"card": ["It has expired."]}
