"""What save() or the database refuses is a message, not a server error."""

import pytest

from .models import Clause, Contract
from .pages import act, inputs, press, said, state, text, url

pytestmark = pytest.mark.django_db

LIST = "/bare/admin_site/contract/"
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
