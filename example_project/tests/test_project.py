import re
import subprocess
import sys
from pathlib import Path
from queue import Empty

import pytest
from django.contrib import admin
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.urls import reverse
from kombu import Connection

from shop.models import Order

TESTS = Path(__file__).parent


def test_no_migration_is_missing(db):
    call_command("makemigrations", "--check", "--dry-run")


def test_no_system_check_warns(db):
    call_command("check", "--database=default", "--fail-level=WARNING")


def test_the_schema_is_valid(capsys):
    call_command("spectacular", "--validate", "--fail-on-warn")
    schema = capsys.readouterr().out
    assert "/api/orders/{id}/events/ship/" in schema
    assert "events/bank_confirmed" not in schema


def test_the_seeded_pages_open(clock, client):
    call_command("seed")
    call_command("seed")
    Order.objects.last().send("checkout")
    assert client.get("/").status_code == 302
    assert client.login(username="demo", password="demo")
    assert "Awaiting payment" in client.get("/").text
    for model in filter(admin.site.is_registered, Order._meta.apps.get_models()):
        name = f"admin:{model._meta.app_label}_{model._meta.model_name}"
        assert client.get(reverse(f"{name}_changelist"), follow=True).status_code == 200
        if row := model.objects.first():
            assert client.get(reverse(f"{name}_change", args=[row.pk])).status_code == 200


@pytest.mark.parametrize("codenames", [[], ["view_order"], ["view_shipment", "view_checkout"]])
def test_staff_see_and_are_led_to_only_what_they_may(clock, client, codenames):
    call_command("seed")
    ann = User.objects.get(username="ann")
    ann.user_permissions.set(Permission.objects.filter(codename__in=codenames))
    client.force_login(ann)
    home, may_view = client.get("/").text, "view_order" in codenames
    assert ("Is ready to pay" in home) == may_view
    order = f"/api/orders/{Order.objects.first().pk}/"
    for address in ("/api/orders/", order, f"{order}state/"):
        assert client.get(address).status_code == (200 if may_view else 403)
    for address in re.findall('<a [^>]*href="(/[^"]*)"', home):
        assert client.get(address).status_code == 200, address


def test_an_order_through_the_api(clock, client, admin_client):
    order = admin_client.post("/api/orders/", {"items": 2}, "application/json").json()
    assert (order["total"], order["machine"]["events"]) == ("25.00", ["checkout"])
    url = f"/api/orders/{order['id']}/"
    assert client.get(url).status_code == client.post(f"{url}events/checkout/").status_code == 403
    assert admin_client.post(f"{url}events/checkout/").json()["state"] == "awaiting_payment.ready"
    assert admin_client.post(f"{url}events/bank_confirmed/").status_code == 404


def test_the_middleware_tour():
    tour = [sys.executable, TESTS.parent / "middleware_tour.py"]
    assert subprocess.check_output(tour, text=True) == (TESTS / "middleware_tour.txt").read_text()


def test_the_file_broker_skips_a_half_written_message(tmp_path):
    (tmp_path / "1_a.jobs.msg").touch()
    options = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], str(tmp_path))
    with Connection(transport="config.file_broker:Transport", transport_options=options) as broker:
        queue = broker.SimpleQueue("jobs")
        with pytest.raises(Empty):
            queue.get_nowait()
        queue.put("whole")
        message = queue.get_nowait()
        message.ack()
        assert message.payload == "whole"
