"""What is typed in an event's form is sent or kept."""

from datetime import UTC, datetime
from typing import Literal

import pytest
from pydantic import BaseModel, SecretStr

from django_statekit import Event, State, To
from django_statekit.recipes._secret_json import SecretJson
from tests.charts.helpers import chart

from .models import Document, Order
from .pages import buttons, filled, inputs, press, said, state, text, url

pytestmark = pytest.mark.django_db

TRACKING, REASON = "state:ship:-payload-tracking", "state:hold:-reason"


@pytest.fixture
def packing():
    return Order.objects.create(state="fulfilment.packing")


def post(client, row, typed):
    return client.post(url(row), inputs(client.get(url(row))) | typed, follow=True)


@pytest.mark.parametrize("button", ["_continue", "_save", "_addanother"])
def test_saving_the_row_keeps_it(admin_client, packing, button):
    page = post(admin_client, packing, {TRACKING: "1Z", "note": "x", button: "Save"})
    assert "“Ship” was not sent" in said(page)
    assert (inputs(page)[TRACKING], state(packing), packing.note) == (
        ["1Z"],
        "fulfilment.packing",
        "x",
    )
    assert inputs(admin_client.get(url(packing)))[TRACKING] == [""]


class Letter(BaseModel):
    copies: Literal[1, 2] = 1
    body: str = " Dear\ncustomer"
    pin: SecretStr = SecretStr("0000")
    at: datetime = datetime(2030, 1, 2, 3, 4, tzinfo=UTC)


def test_defaults_are_not_taken_for_typing(admin_client, mount):
    machine = chart({"open": State(on={"write": To()})}, events={"write": Event(payload=Letter)})
    order = mount(machine, Order).objects.create()
    reworded = {"state:write:-payload-at": "2030-01-02T03:04", "_continue": "Save"}
    assert "not sent" not in said(post(admin_client, order, reworded))
    assert "not sent" in said(post(admin_client, order, {"state:write:-payload-copies": "2"}))


def test_a_save_that_fails_keeps_it_without_calling_it_incomplete(admin_client, packing):
    page = post(admin_client, packing, {"state:ship:-reason": "why", "items": "x", "_save": "Save"})
    assert inputs(page)["state:ship:-reason"] == ["why"]
    assert "required" not in text(page, "statekit-state")


def test_another_button_keeps_it_even_if_its_event_has_gone(admin_client, packing):
    page = press(admin_client, packing, "hold", edits={TRACKING: "1Z"})
    assert (state(packing), inputs(page)[TRACKING]) == ("on_hold", ["1Z"])
    assert "Ship It is not possible in this state." in text(page)
    assert "state:ship:" not in buttons(page)


def test_a_stale_refusal_keeps_it(admin_client, packing):
    data = filled(admin_client, packing, "hold", {"reason": "ticket 7"})
    packing.send("hold")
    page = admin_client.post(url(packing), data)
    assert "has changed" in said(page)
    assert inputs(page)[REASON] == ["ticket 7"]


def test_it_is_kept_for_its_own_row_and_without_passwords(admin_client):
    document, other = Document.objects.create(), Document.objects.create()
    typed = {"review:quote:-payload-apiToken": "hunter2", "review:quote:-payload-tags": "[1]"}
    admin_client.post(url(document), inputs(admin_client.get(url(document))) | typed)
    assert "hunter2" not in str(dict(admin_client.session))
    assert inputs(admin_client.get(url(other)))["review:quote:-payload-tags"] == ["[]"]
    assert inputs(admin_client.get(url(document)))["review:quote:-payload-tags"] == ["[1]"]


@pytest.mark.parametrize("permissions", [["change_order"], ["view_order"]])
def test_enter_without_a_script_sends_the_only_form_typed_in(staff, packing, permissions):
    post(staff("ship_order", *permissions), packing, {TRACKING: "1Z", "_save": "enter"})
    assert (state(packing), packing.tracking) == ("fulfilment.shipped", "1Z")


@pytest.mark.parametrize(
    "typed", [{}, {TRACKING: "1Z", REASON: "x"}, {TRACKING: "1Z", "note": "x"}]
)
def test_enter_without_a_script_does_not_guess(admin_client, packing, typed):
    page = post(admin_client, packing, typed | {"_save": "enter"})
    assert said(page).startswith("Nothing was saved or sent.")
    assert {name: inputs(page)[name][0] for name in typed} == typed
    assert (state(packing), packing.note) == ("fulfilment.packing", "")


class Login(BaseModel):
    password: SecretStr
    fallback: "Login | None" = None


class Account(BaseModel):
    logins: list[Login]
    codes: dict[str, SecretStr]
    profile: SecretJson
    tags: list[str]


def test_secrets_typed_as_json_are_not_kept(admin_client, mount):
    machine = chart({"open": State(on={"add": To()})}, events={"add": Event(payload=Account)})
    order = mount(machine, Order).objects.create()
    values = {
        "logins": '[{"password": "hunter2"}]',
        "codes": '{"door": "hunter2"}',
        "profile": '"hunter2"',
        "tags": '["vip"]',
    }
    typed = {f"state:add:-payload-{name}": value for name, value in values.items()}
    admin_client.post(url(order), inputs(admin_client.get(url(order))) | typed)
    session = str(dict(admin_client.session))
    assert ("hunter2" in session, "vip" in session) == (False, True)
