import pytest
from django.db import connection
from django.db.models.signals import post_save
from rest_framework.generics import GenericAPIView
from rest_framework.permissions import BasePermission

from tests.admin_site.models import Line
from tests.app.models import Order

from .urls import Orders, Tickets

CHECKOUT = "/orders/events/checkout/"


def codes(response):
    return {given: body["code"] for given, body in response.json()["refused"].items()}


def test_more_rows_cost_no_more_queries(api, count_queries):
    ids = [order.pk for order in Order.objects.bulk_create(Order(pk=n) for n in range(1, 23))]
    few = count_queries(lambda: api.post(CHECKOUT, {"ids": ids[:2]}))
    many = count_queries(lambda: api.post(CHECKOUT, {"ids": [*ids[2:], 98, 99]}))
    assert many == few
    assert not Order.objects.filter(state="cart")


class NotFrozen(BasePermission):
    def has_object_permission(self, request, view, obj):
        return obj.note != "frozen" and int(view.kwargs["pk"]) == obj.pk


@pytest.mark.parametrize("is_overridden", [False, True])
def test_one_query_permits_what_get_object_does(api, monkeypatch, is_overridden):
    monkeypatch.setattr(Orders, "permission_classes", [NotFrozen])
    if is_overridden:
        monkeypatch.setattr(Orders, "get_object", lambda self: GenericAPIView.get_object(self))
    for pk, note in enumerate(["", "", "frozen", "hidden"], 1):
        Order.objects.create(pk=pk, note=note)
    absent = ["4", "5", "x", "", "9" * 30, "\0", "1.5"]
    answer = api.post(CHECKOUT, {"ids": [1, "02", 3, *absent]})
    assert codes(answer) == {"3": "not_permitted"} | dict.fromkeys(absent, "not_found")
    assert answer.json()["applied"] == 2


def test_a_queryset_that_reads_the_id_is_asked_for_each(api, monkeypatch):
    def get_queryset(self):
        return Order.objects.none() if self.kwargs.get("pk") == "2" else Order.objects.all()

    monkeypatch.setattr(Orders, "get_queryset", get_queryset)
    Order.objects.bulk_create([Order(pk=1), Order(pk=2)])
    assert codes(api.post(CHECKOUT, {"ids": [1, 2]})) == {"2": "not_found"}


def test_a_camel_case_renderer_leaves_ids_alone(api, ticket, monkeypatch):
    render = pytest.importorskip("djangorestframework_camel_case.render")
    monkeypatch.setattr(Tickets, "renderer_classes", [render.CamelCaseJSONRenderer])
    refused = api.post("/tickets/events/note add/", {"ids": ["no_such", "noSuch"]}).json()[
        "refused"
    ]
    assert {key: body["id"] for key, body in refused.items()} == {
        "no_such": "no_such",
        "noSuch": "noSuch",
    }


@pytest.mark.django_db(transaction=True)
def test_a_deferred_constraint_refuses_only_its_own_row(api, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    Order.objects.bulk_create([Order(pk=1), Order(pk=2), Order(pk=3)])

    def add_orphan(instance, **kwargs):
        if instance.pk == 2:
            Line.objects.create(order_id=10**9)

    post_save.connect(add_orphan, Order)
    try:
        answer = api.post(CHECKOUT, {"ids": [1, 2, 3]})
    finally:
        post_save.disconnect(add_orphan, Order)
    assert (answer.json()["applied"], codes(answer)) == (2, {"2": "invalid_row"})
    assert Order.objects.get(state="cart").pk == 2
