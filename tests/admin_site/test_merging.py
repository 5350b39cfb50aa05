"""A form stores only what its user changed."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy
from datetime import UTC, date, datetime
from decimal import Decimal
from threading import Barrier

import pytest
from django import forms
from django.contrib import admin
from django.core import signing
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.test import Client

from .models import Clause, Contract, Order, Party
from .pages import filled, inputs, said, state, text, url
from .urls import ClauseInline, ContractAdmin, ContractForm

pytestmark = pytest.mark.django_db

LIST = "/bare/admin_site/contract/"
SAVE = {"_save": "Save"}
RECORD = "_statekit_shown"
MOMENT = datetime(2030, 1, 2, 3, 4, 5, 678901, tzinfo=UTC)


@pytest.fixture(autouse=True)
def _local_formats(settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path
    settings.TIME_ZONE = "Europe/Berlin"
    settings.FORMAT_MODULE_PATH = "django.conf.locale"
    settings.USE_THOUSAND_SEPARATOR = True


@pytest.fixture
def contract():
    ada, _bob, _cy = (Party.objects.create(pk=n, name=x) for n, x in enumerate(["A", "B", "C"], 1))
    contract = Contract.objects.create(
        title=" two\nlines ",
        body="\n one\ntwo\r\n",
        party=ada,
        starts=MOMENT,
        day=date(2030, 5, 6),
        terms={"b": [1.0, True], "a": "é"},
        price=Decimal("1234.500"),
        scan="first.txt",
        pin="hunter2",
    )
    contract.witnesses.add(ada)
    return contract


def stored(row):
    values = Contract.objects.values().get(pk=row.pk)
    return values | {"witnesses": sorted(row.witnesses.values_list("pk", flat=True))}


def change(row, **values):
    if "witnesses" in values:
        row.witnesses.set(values.pop("witnesses"))
    type(row).objects.filter(pk=row.pk).update(**values)


def load(client, row):
    return inputs(client.get(url(row)))


def save(client, row, data, **edits):
    response = client.post(url(row), data | edits)
    assert response.status_code == 302, text(response)


def conflicts(page):
    return text(page, "statekit-conflicts")


# The field, what another person stores, what this one types, its value, and the two as shown.
KINDS = [
    ("title", "theirs", {"title": "<b>mine"}, "<b>mine", "theirs <b>mine"),
    ("body", " x\ny ", {"body": "a\r\nb"}, "a\r\nb", "x y a b"),
    ("body", None, {"body": "a"}, "a", "- a"),
    ("party_id", 2, {"party": 3}, 3, "B C"),
    ("party_id", None, {"party": 3}, 3, "- C"),
    ("witnesses", [1, 2], {"witnesses": [3]}, [3], "A, B C"),
    ("witnesses", [2], {"witnesses": []}, [], "B -"),
    ("checked", True, {"checked": "false"}, False, "Yes No"),
    ("size", "m", {"size": "l"}, "l", "mmm lll"),
    (
        "starts",
        MOMENT.replace(microsecond=1),
        {"starts_1": "12:00:00"},
        datetime(2030, 1, 2, 11, tzinfo=UTC),
        "2030-01-02 04:04:05 2030-01-02 12:00:00",
    ),
    ("day", date(2031, 1, 1), {"day_day": 7}, date(2030, 5, 7), "2031 1 1 2030 5 7"),
    ("terms", {"a": 1}, {"terms": '{"a":true}'}, {"a": True}, '{"a": 1} {"a": true}'),
    ("price", Decimal("2.125"), {"price": "1,000.5"}, Decimal("1000.5"), "2.125 1,000.5"),
    ("pin", "other", {"pin": "1234"}, "hashed 1234", "(hidden) (hidden)"),
]


@pytest.mark.parametrize("language", ["en", "de"])
def test_an_untouched_form_changes_nothing(admin_client, contract, settings, language):
    settings.LANGUAGE_CODE = language
    before = stored(contract)
    save(admin_client, contract, load(admin_client, contract))
    assert stored(contract) == before
    assert admin_client.session["changed"] == []


@pytest.mark.parametrize("language", ["en", "de"])
@pytest.mark.parametrize("pick", [dict, lambda pairs: dict(reversed(pairs))])
def test_an_old_page_keeps_later_changes_of_each_kind(
    admin_client, contract, settings, language, pick
):
    settings.LANGUAGE_CODE = language
    data = load(admin_client, contract)
    change(contract, urgent=True, scan="second.txt", **pick([kind[:2] for kind in KINDS]))
    expected = stored(contract) | {"limit": 5000}
    save(admin_client, contract, data, limit=5000)
    assert stored(contract) == expected
    assert admin_client.session["changed"] == ["limit"]


@pytest.mark.parametrize(("name", "theirs", "typed", "mine", "both"), KINDS)
def test_a_conflict_shows_both_values_and_the_second_try_wins(
    admin_client, contract, name, theirs, typed, mine, both
):
    data = load(admin_client, contract)
    change(contract, **{name: theirs})
    before = stored(contract)
    page = admin_client.post(url(contract), data | typed | {"slot": 4})
    assert f"{both} It has changed" in conflicts(page)
    assert stored(contract) == before
    save(admin_client, contract, inputs(page), **(typed if name == "pin" else {}))
    assert stored(contract) == before | {name: mine, "slot": 4}


@pytest.mark.parametrize(("name", "theirs", "typed", "mine", "both"), KINDS[:-1])
def test_the_same_change_by_both_is_no_conflict(
    admin_client, contract, name, theirs, typed, mine, both
):
    data = load(admin_client, contract)
    save(admin_client, contract, data, **typed)
    save(admin_client, contract, data, **typed)
    assert stored(contract)[name] == mine


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("raw_id_fields", ["party", "witnesses"]),
        ("autocomplete_fields", ["party", "witnesses"]),
        ("filter_horizontal", ["witnesses"]),
        ("radio_fields", {"party": admin.VERTICAL, "size": admin.VERTICAL}),
    ],
)
def test_the_admins_other_widgets(admin_client, contract, monkeypatch, option, value):
    monkeypatch.setattr(ContractAdmin, option, value)
    data = load(admin_client, contract)
    change(contract, party_id=2, witnesses=[2, 3], size="m")
    before = stored(contract)
    save(admin_client, contract, data)
    assert stored(contract) == before
    page = admin_client.post(url(contract), data | {"party": 3, "witnesses": 3})
    assert "Party B C" in conflicts(page)
    assert "Witnesses B, C C" in conflicts(page)


def test_a_select_that_posts_nothing_is_cleared(admin_client, contract):
    data = load(admin_client, contract)
    del data["party"]
    save(admin_client, contract, data)
    assert stored(contract)["party_id"] is None


def test_an_extra_field_that_stands_for_stored_data(admin_client, contract, monkeypatch):
    class Own(ContractForm):
        colour = forms.CharField()

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.initial["colour"] = self.instance.terms["a"]

        def save(self, commit):
            self.instance.terms = self.instance.terms | {"a": self.cleaned_data["colour"]}
            return super().save(commit)

    monkeypatch.setattr(ContractAdmin, "form", Own)
    data = load(admin_client, contract)
    change(contract, terms={"a": "red"})
    save(admin_client, contract, data)
    assert stored(contract)["terms"] == {"a": "red"}
    page = admin_client.post(url(contract), data | {"colour": "blue"})
    assert "Colour red blue" in conflicts(page)
    save(admin_client, contract, inputs(page))
    assert stored(contract)["terms"] == {"a": "blue"}


def test_an_event_from_an_old_page_keeps_a_correction(admin_client):
    order = Order.objects.create(items=1)
    data = filled(admin_client, order, "checkout")
    save(admin_client, order, load(admin_client, order), items=8)
    save(admin_client, order, data)
    assert (state(order), order.items) == ("awaiting_payment", 8)


def test_a_conflict_stops_an_event_until_it_is_pressed_again(admin_client):
    order = Order.objects.create(items=1)
    data = filled(admin_client, order, "checkout", {"reason": "why"}, edits={"items": 3})
    change(order, items=8)
    page = admin_client.post(url(order), data)
    assert "Items 8 3" in conflicts(page)
    assert (state(order), order.items) == ("cart", 8)
    save(admin_client, order, inputs(page), _statekit="state:checkout:")
    assert (state(order), order.items) == ("awaiting_payment", 3)
    assert order.state_machine.history().last().reason == "why"


def test_a_change_after_the_conflict_page_is_a_new_conflict(admin_client, contract):
    data = load(admin_client, contract)
    contract.send("sign")
    page = admin_client.post(url(contract), data | {"title": "mine"})
    assert "Title signed mine" in conflicts(page)
    change(contract, title="third")
    assert "Title third mine" in conflicts(admin_client.post(url(contract), inputs(page)))


def test_a_callable_default_can_be_set_back_from_the_conflict_page(admin_client, contract):
    change(contract, terms={})
    data = load(admin_client, contract)
    change(contract, terms={"a": 1})
    page = admin_client.post(url(contract), data | {"terms": "[2]"})
    save(admin_client, contract, inputs(page), terms="{}")
    assert (stored(contract)["terms"], admin_client.session["changed"]) == ({}, ["terms"])


def test_removing_surrounding_spaces_is_an_edit(admin_client, contract):
    save(admin_client, contract, load(admin_client, contract), title="twolines")
    assert stored(contract)["title"] == "twolines"


def test_a_time_is_kept_when_it_is_ambiguous_or_the_zone_changes(admin_client, contract, settings):
    twice = datetime(2030, 10, 27, 0, 30, tzinfo=UTC)
    change(contract, starts=twice)
    data = load(admin_client, contract)
    save(admin_client, contract, data)
    settings.TIME_ZONE = "Asia/Tokyo"
    save(admin_client, contract, data)
    assert stored(contract)["starts"] == twice


def test_uploads(admin_client, contract):
    data = load(admin_client, contract)
    change(contract, scan="second.txt")
    assert "second.txt -" in conflicts(
        admin_client.post(url(contract), data | {"scan-clear": "on"})
    )
    upload = {"scan": SimpleUploadedFile("mine.txt", b"text"), "_statekit": "state:close:"}
    page = admin_client.post(url(contract), data | upload)
    assert "second.txt mine.txt" in conflicts(page)
    assert said(page).count("Choose the files again.") == 1
    assert stored(contract)["scan"] == "second.txt"
    save(admin_client, contract, inputs(page), scan=SimpleUploadedFile("mine.txt", b"text"))
    assert stored(contract)["scan"] == "mine.txt"


def test_a_page_with_errors_remembers_what_the_user_changed(admin_client, contract):
    data = load(admin_client, contract)
    change(contract, size="m")
    page = admin_client.post(url(contract), data | {"limit": "many", "title": "mine", "slot": 1})
    assert inputs(page)["size"] == ["m"]
    change(contract, size="l", slot=2)
    page = admin_client.post(url(contract), inputs(page) | {"limit": 5000})
    assert "Slot 2 1" in conflicts(page)
    save(admin_client, contract, inputs(page))
    assert {"size": "l", "slot": 1, "title": "mine"}.items() <= stored(contract).items()


def test_validation_sees_the_merged_row(admin_client, contract):
    data = load(admin_client, contract)
    change(contract, limit=2000, title="theirs")
    assert "over the limit" in text(admin_client.post(url(contract), data | {"price": 3000}))
    save(admin_client, contract, data, shout="on")
    assert stored(contract)["title"] == "THEIRS"


def test_a_value_that_the_form_suggests_is_stored(admin_client, contract, monkeypatch):
    def suggest(form, *args, **kwargs):
        super(ContractForm, form).__init__(*args, **kwargs)
        form.initial["slot"] = 7

    monkeypatch.setattr(ContractForm, "__init__", suggest)
    save(admin_client, contract, load(admin_client, contract))
    assert stored(contract)["slot"] == 7


def test_a_get_form_that_does_not_call_super(admin_client, contract, monkeypatch):
    class Own(ContractForm):
        class Meta:
            model = Contract
            fields = ["title", "slot"]

    monkeypatch.setattr(ContractAdmin, "get_form", lambda *args, **kwargs: Own)
    data = load(admin_client, contract)
    change(contract, slot=2)
    save(admin_client, contract, data, title="mine")
    assert {"title": "mine", "slot": 2}.items() <= stored(contract).items()


def test_an_edit_to_a_field_that_became_read_only(admin_client, contract):
    data = load(admin_client, contract)
    contract.send("sign")
    before = stored(contract)
    edits = {"limit": 7777, "urgent": "on", "pin": "4321", "slot": 1}
    page = admin_client.post(url(contract), data | edits)
    for line in ("Limit 100,000 7777", "Urgent No on", "Pin (hidden) (hidden)"):
        assert f"{line} It can no longer be edited." in conflicts(page)
    assert stored(contract) == before
    save(admin_client, contract, inputs(page) | edits)
    assert stored(contract) == before | {"slot": 1}


def test_fields_that_became_read_only_or_editable_and_were_left_alone(admin_client, contract):
    clause = Clause.objects.create(contract=contract, text="one")
    change(contract, urgent=True)
    editable = load(admin_client, contract)
    contract.send("sign")
    save(admin_client, contract, editable)
    read_only = load(admin_client, contract)
    contract.send("reopen")
    before = stored(contract)
    save(admin_client, contract, read_only)
    assert (stored(contract), state(clause, "text")) == (before, "one")


@pytest.mark.parametrize("button", [SAVE, {"_statekit": "state:sign:"}])
def test_a_row_that_became_view_only(admin_client, contract, button):
    data = load(admin_client, contract) | {"slot": 5, "clause_set-0-text": "new"}
    contract.send("close")
    page = admin_client.post(url(contract), data | button)
    assert "Slot - 5 It can no longer be edited. Clause (new): Text - new" in conflicts(page)
    assert "Title" not in conflicts(page)
    assert (stored(contract)["slot"], Clause.objects.count()) == (None, 0)


def test_save_as_new_copies_the_page(admin_client, contract):
    Clause.objects.create(contract=contract, text="one")
    data = load(admin_client, contract)
    change(contract, title="theirs")
    save(admin_client, contract, data, title="copy", _saveasnew="1")
    assert sorted(Clause.objects.values_list("contract__title", flat=True)) == ["copy", "theirs"]


def test_a_popup_merges_too(admin_client, contract):
    address = url(contract) + "?_popup=1&_to_field=id"
    data = inputs(admin_client.get(address))
    change(contract, slot=2)
    admin_client.post(address, data | {"title": "mine"})
    assert {"title": "mine", "slot": 2}.items() <= stored(contract).items()


def test_a_post_without_a_record_is_plain_django(admin_client):
    order = Order.objects.create(items=8, note="theirs")
    save(admin_client, order, {"customer": "Bo", "items": 1})
    assert (state(order, "items"), order.note) == (1, "")


def test_the_record_reveals_nothing_and_cannot_be_altered(admin_client, contract):
    page = admin_client.get(url(contract))
    data, again = inputs(page), load(admin_client, contract)
    signer = signing.Signer(salt="django_statekit.admin.page_record")
    first, second = (signer.unsign_object(each[RECORD][0])[1][""][2] for each in (data, again))
    assert "hunter2" not in page.text + str(first)
    assert first[str(contract.pk)]["pin"] != second[str(contract.pk)]["pin"]
    assert admin_client.post(url(contract), data | {RECORD: "x:y"}).status_code == 400


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("where", ["form", "inline", "list"])
def test_of_several_edits_at_once_one_is_stored(admin_client, where):
    party = Party.objects.create(name="A")
    contract = Contract.objects.create(party=party)
    pages = {
        "form": (url(contract), "limit"),
        "inline": (url(party), "contract_set-0-limit"),
        "list": (LIST, "form-0-limit"),
    }
    posts = [pages[where], pages["form"]] * 2
    loaded = [inputs(admin_client.get(address)) for address, _ in posts]
    together = Barrier(len(posts))

    def post(number):
        client = Client()
        client.cookies = copy(admin_client.cookies)
        address, name = posts[number]
        together.wait()
        try:
            return client.post(address, loaded[number] | SAVE | {name: 10 + number}).status_code
        finally:
            connection.close()

    with ThreadPoolExecutor(len(posts)) as pool:
        statuses = list(pool.map(post, range(len(posts))))
    assert sorted(statuses) == [200, 200, 200, 302]
    assert stored(contract)["limit"] == 10 + statuses.index(302)


@pytest.fixture
def clauses(contract):
    return [Clause.objects.create(contract=contract, text=text) for text in ("one", "two")]


def all_clauses():
    return list(Clause.objects.order_by("pk").values_list("text", "weight"))


def test_inlines_merge_with_rows_changed_added_and_deleted(admin_client, contract, clauses):
    data = load(admin_client, contract)
    clauses[0].delete()
    change(clauses[1], weight=8)
    Clause.objects.create(contract=contract, text="three")
    save(admin_client, contract, data | {"clause_set-1-text": "2", "clause_set-2-text": "four"})
    assert all_clauses() == [("2", 8), ("three", 1), ("four", 1)]


def test_a_conflict_in_an_inline(admin_client, contract, clauses):
    data = load(admin_client, contract)
    change(clauses[1], weight=8)
    page = admin_client.post(url(contract), data | {"clause_set-1-weight": 3, "slot": 1})
    assert f"Clause {clauses[1].pk}: Weight 8 3" in conflicts(page)
    assert stored(contract)["slot"] is None
    save(admin_client, contract, inputs(page))
    assert all_clauses() == [("one", 1), ("two", 3)]


def test_an_edit_to_a_deleted_inline_comes_back_as_a_new_row(admin_client, contract, clauses):
    data = load(admin_client, contract)
    clauses[0].delete()
    edits = {"clause_set-0-weight": 3, "clause_set-1-weight": 4}
    page = admin_client.post(url(contract), data | edits)
    assert "Weight - 3 The row has been deleted." in conflicts(page)
    assert all_clauses() == [("two", 1)]
    save(admin_client, contract, inputs(page))
    assert all_clauses() == [("two", 4), ("one", 3)]


def test_a_row_that_only_left_the_inline_is_not_copied(
    admin_client, contract, clauses, monkeypatch
):
    monkeypatch.setattr(ClauseInline, "get_queryset", lambda *args: Clause.objects.filter(weight=1))
    data = load(admin_client, contract)
    change(clauses[0], weight=8)
    page = admin_client.post(url(contract), data | {"clause_set-0-text": "1"})
    assert "no longer listed here" in conflicts(page)
    save(admin_client, contract, inputs(page))
    assert all_clauses() == [("one", 8), ("two", 1)]


def test_deleting_an_inline_that_has_changed_asks_first(admin_client, contract, clauses):
    data = load(admin_client, contract) | {f"clause_set-{n}-DELETE": "on" for n in (0, 1)}
    clauses[0].delete()
    change(clauses[1], weight=8)
    page = admin_client.post(url(contract), data)
    assert "Weight 8 Delete" in conflicts(page)
    assert "has been deleted" not in conflicts(page)
    save(admin_client, contract, inputs(page))
    assert all_clauses() == []


def test_an_inline_that_became_read_only(admin_client, contract, clauses):
    data = load(admin_client, contract)
    contract.send("sign")
    edits = {"clause_set-0-text": "1", "clause_set-2-text": "three"}
    page = admin_client.post(url(contract), data | edits)
    assert "Text one 1 It can no longer be edited. Clause (new): Text - three" in conflicts(page)
    save(admin_client, contract, inputs(page))
    assert all_clauses() == [("one", 1), ("two", 1)]


def test_an_inline_that_appears_or_goes(admin_client, contract, clauses, monkeypatch):
    with_inline = load(admin_client, contract)
    with monkeypatch.context() as patch:
        patch.setattr(ContractAdmin, "inlines", [])
        without = load(admin_client, contract)
        page = admin_client.post(url(contract), with_inline | {"clause_set-0-text": "1"})
        assert "Text - 1 It can no longer be edited." in conflicts(page)
    save(admin_client, contract, without, slot=1)
    assert all_clauses() == [("one", 1), ("two", 1)]


def test_a_row_with_a_machine_as_an_inline_of_one_without(admin_client, contract):
    data = load(admin_client, contract.party)
    contract.send("sign")
    save(admin_client, contract.party, data | {"contract_set-0-limit": 5000})
    assert {"title": "signed", "limit": 5000}.items() <= stored(contract).items()


def test_the_list_stores_only_what_was_changed(admin_client, contract):
    other, gone = Contract.objects.create(), Contract.objects.create()
    data = inputs(admin_client.get(LIST)) | SAVE
    change(contract, limit=2000)
    other.send("sign")
    gone.delete()
    page = admin_client.post(LIST, data | {"form-0-title": "mine"}, follow=True)
    assert said(page) == "1 contract was changed successfully."
    assert list(Contract.objects.order_by("pk").values_list("title", "limit")) == [
        ("mine", 2000),
        ("signed", 100_000),
    ]


def test_a_conflict_in_a_list_whose_rows_have_moved(admin_client, contract):
    gone, other = Contract.objects.create(), Contract.objects.create()
    address = LIST + "?state__matches=draft"
    data = inputs(admin_client.get(address)) | SAVE
    contract.send("sign")
    gone.delete()
    edits = {"form-0-title": "mine", "form-1-title": "lost", "form-2-limit": 9}
    page = admin_client.post(address, data | edits)
    assert "Title signed mine It has changed" in conflicts(page)
    assert "Title - lost The row has been deleted" in conflicts(page)
    assert [row.pk for row in page.context["cl"].result_list] == [contract.pk, other.pk]
    assert state(other, "limit") == 100_000
    assert admin_client.post(address, inputs(page) | SAVE).status_code == 302
    assert (state(contract, "title"), state(other, "limit")) == ("mine", 9)


@pytest.mark.parametrize("event", ["sign", "close"])
def test_a_field_in_the_list_that_became_read_only(admin_client, contract, event):
    data = inputs(admin_client.get(LIST)) | SAVE
    contract.send(event)
    page = admin_client.post(LIST, data | {"form-0-limit": 7777})
    assert "Limit 100,000 7777 It can no longer be edited." in conflicts(page)
    assert admin_client.post(LIST, inputs(page) | SAVE).status_code == 302
    assert state(contract, "limit") == 100_000


def test_a_list_that_became_view_only(admin_client, contract, monkeypatch):
    data = inputs(admin_client.get(LIST)) | SAVE | {"form-0-limit": 7777}
    monkeypatch.setattr(ContractAdmin, "has_change_permission", lambda *args: False)
    assert "7777 It can no longer be edited." in conflicts(admin_client.post(LIST, data))
    assert state(contract, "limit") == 100_000
