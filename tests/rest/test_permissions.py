import pytest
from rest_framework import permissions

from django_statekit.testing import place
from tests.app.models import Order
from tests.rest.urls import Orders, Tickets

CHECKOUT, SHIP = "/orders/1/events/checkout/", "/orders/1/events/ship/"
BULK, HISTORY = "/orders/events/checkout/", "/orders/1/history/"
MODEL = permissions.DjangoModelPermissions


@pytest.fixture(params=[permissions.AllowAny, MODEL, permissions.IsAdminUser | MODEL])
def any_policy(request, monkeypatch):
    # As a method that ignores `permission_classes`, the way projects often write it.
    monkeypatch.setattr(Orders, "get_permissions", lambda view: [request.param()])


def is_denied(response):
    return (response.status_code, response.json()["code"]) == (403, "not_permitted")


def test_an_anonymous_caller_can_neither_send_nor_read_history(anonymous, order, any_policy):
    assert is_denied(anonymous.post(CHECKOUT))
    assert is_denied(anonymous.post(BULK, {"ids": [1]}))
    assert is_denied(anonymous.get(HISTORY))
    assert Order.objects.get().state == "cart"


@pytest.mark.parametrize("held", ["view_order", "add_order", "ship_order"])
def test_sending_needs_the_change_permission(caller, order, any_policy, held):
    client = caller(held)
    assert client.get("/orders/1/state/").json()["events"] == []
    assert is_denied(client.post(CHECKOUT))
    assert is_denied(client.post(BULK, {"ids": [1]}))
    assert caller("change_order").post(CHECKOUT).status_code == 200


def test_a_declared_permission_is_needed_and_enough(caller, order, any_policy):
    place(order, "fulfilment")
    assert is_denied(caller("change_order").post(SHIP, {"tracking": "1Z"}))
    assert caller("ship_order").post(SHIP, {"tracking": "1Z"}).status_code == 200


def test_a_private_event_looks_like_one_that_does_not_exist(caller, order, any_policy):
    assert caller().post("/orders/1/events/bank_confirmed/").json()["code"] == "unknown_event"


def test_history_needs_view_or_change(caller, order, any_policy):
    assert is_denied(caller("add_order").get(HISTORY))
    assert caller("view_order").get(HISTORY).status_code == 200
    assert caller("change_order").get(HISTORY).status_code == 200


def test_creating_still_needs_the_add_permission(api, order, monkeypatch):
    monkeypatch.setattr(Orders, "permission_classes", [MODEL])
    assert api.post(CHECKOUT).status_code == 200
    assert api.post("/orders/", {}).status_code == 403


def test_a_permission_function_decides_by_row(api, caller, ticket, monkeypatch):
    monkeypatch.setattr(Tickets, "permission_classes", [MODEL])
    assert is_denied(caller("change_ticket").post("/tickets/t/events/claim/"))
    assert api.post("/tickets/t/events/claim/").status_code == 200


def test_the_queryset_hides_a_row_from_every_endpoint(api, db):
    Order.objects.create(pk=1, note="hidden")
    for response in (api.get("/orders/1/state/"), api.get(HISTORY), api.post(CHECKOUT)):
        assert (response.status_code, response.json()["code"]) == (404, "not_found")


class WritesOnlyTheSecond(permissions.BasePermission):
    def has_object_permission(self, request, view, obj):
        return request.method in permissions.SAFE_METHODS or obj.pk == 2


class GrantsTheSecond:
    def has_perm(self, user, perm, obj=None):
        return obj is not None and obj.pk == 2 and perm == "app.change_order"


@pytest.mark.parametrize("policy", [WritesOnlyTheSecond, permissions.DjangoObjectPermissions])
def test_object_permissions_apply_to_each_row(api, order, monkeypatch, settings, policy):
    settings.AUTHENTICATION_BACKENDS = [
        *settings.AUTHENTICATION_BACKENDS,
        f"{__name__}.GrantsTheSecond",
    ]
    monkeypatch.setattr(Orders, "permission_classes", [policy])
    Order.objects.create(pk=2)
    assert is_denied(api.post(CHECKOUT))
    body = api.post(BULK, {"ids": [1, 2]}).json()
    assert (body["applied"], body["refused"]["1"]["code"]) == (1, "not_permitted")
    assert Order.objects.get(pk=1).state == "cart"
