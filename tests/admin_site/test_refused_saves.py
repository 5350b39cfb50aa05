"""What save() or the database refuses is a message, not a server error."""

import pytest
from django.core.exceptions import ValidationError
from django.db import connection

from .models import Clause, Contract, Seat
from .pages import act, inputs, press, said, state, text, url

pytestmark = pytest.mark.django_db

LIST = "/bare/admin_site/contract/"
SEATS = "/bare/admin_site/seat/"
REFUSALS = [("void", "Not void."), ("void", "state: Nor here."), ("unlucky", "No draft takes slot")]


@pytest.mark.parametrize(("title", "message"), REFUSALS)
@pytest.mark.parametrize("where", ["add", "change", "list", "button", "copy"])
def test_a_refused_save_is_a_form_error(admin_client, where, title, message):
    contract = Contract.objects.create()
    address = {"add": LIST + "add/", "list": LIST}.get(where, url(contract))
    name = "form-0-title" if where == "list" else "title"
    buttons = {"button": {"_statekit": "state:close:"}, "copy": {"_saveasnew": 1}}
    data = inputs(admin_client.get(address)) | buttons.get(where, {"_save": "Save"})
    page = admin_client.post(address, data | {name: title, "clause_set-0-text": "one"})
    assert message in text(page)
    assert inputs(page)[name] == [title]
    assert list(Contract.objects.values_list("title", "state")) == [("Lease", "draft")]
    assert not Clause.objects.exists()


def test_a_refused_inline_undoes_the_rest(admin_client):
    contract = Contract.objects.create()
    data = inputs(admin_client.get(url(contract))) | {"title": "mine", "clause_set-0-text": "void"}
    page = admin_client.post(url(contract), data)
    assert "No void clauses." in text(page)
    assert state(contract, "title") == "Lease"
    admin_client.post(url(contract), inputs(page) | {"clause_set-0-text": "one"})
    assert (state(contract, "title"), Clause.objects.get().text) == ("mine", "one")


@pytest.mark.parametrize(
    ("event", "target", "message"),
    [
        ("close", "closed", "An urgent contract stays open."),
        ("sign", "signed", "It must stay unsigned."),
    ],
)
def test_a_refused_step_is_a_message(admin_client, event, target, message):
    contract = Contract.objects.create(urgent=True, body="unsigned")
    page = press(admin_client, contract, event, edits={"slot": 1})
    assert said(page) == f"“{event.title()}” was not applied. {message}"
    page = press(admin_client, contract, "statekit.force", {"state": target, "reason": "why"})
    assert said(page) == f"“Force a state” was not applied. {message}"
    assert f"1 failed: {message}" in said(
        act(admin_client, LIST, f"send-state-{event}", [contract])
    )
    assert (state(contract), contract.slot) == ("draft", None)


def test_a_unique_constraint_on_the_state_is_an_error_of_the_add_form(admin_client):
    Seat.objects.create(number=1, guest="Ada")
    page = admin_client.post(SEATS + "add/", {"number": 2, "guest": "Ada"})
    assert "That guest has a seat." in text(page)
    assert Seat.objects.count() == 1


@pytest.mark.parametrize("is_atomic", [False, True])
@pytest.mark.parametrize("where", ["add", "change", "list", "button"])
def test_a_deferred_constraint(transactional_db, admin_client, monkeypatch, where, is_atomic):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", is_atomic)
    _, seat = (Seat.objects.create(number=number) for number in (1, 2))
    address = {"add": SEATS + "add/", "list": SEATS}.get(where, url(seat))
    name = "form-1-number" if where == "list" else "number"
    edits = {"_statekit": "state:move_up:"} if where == "button" else {name: 13, "_save": "Save"}
    page = admin_client.post(address, inputs(admin_client.get(address)) | edits, follow=True)
    is_refused = connection.features.supports_deferrable_unique_constraints
    assert ("That seat is taken." in text(page)) == is_refused
    assert ("successfully" in text(page)) == (not is_refused and where != "button")
    assert Seat.objects.filter(number=1).count() == (1 if is_refused else 2)


def test_an_error_after_the_commit_is_not_called_unsaved(transactional_db, admin_client):
    with pytest.raises(ValidationError):
        admin_client.post(SEATS + "add/", {"number": 99})
    assert Seat.objects.count() == 1
