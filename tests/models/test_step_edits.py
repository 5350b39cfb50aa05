"""A step stores every edit that it causes, and no others."""

import copy
from decimal import Decimal

import pytest
from django.db import models as django_models
from django.db.models.signals import post_save, pre_save

from django_statekit import Machine, State, To
from django_statekit.models import Entry
from tests.app.models import Thing
from tests.helpers import events, fresh

from . import models
from .models import ChildTicket, Listing, OddFields, Ticket

pytestmark = pytest.mark.django_db


def on_go(*actions):
    return Machine(
        "m", initial="a", states={"a": State(on={"go": To("b", do=actions)}), "b": State()}
    )


@pytest.mark.parametrize(
    "send", [lambda row: row.send("open"), lambda row: Listing.objects.all().send("open")]
)
def test_a_field_that_save_works_out_from_the_state(clock, send):
    send(row := Listing.objects.create())
    assert fresh(row).visible
    clock.advance(models.HOUR)
    assert not fresh(row).visible


@pytest.mark.parametrize("model", [Ticket, ChildTicket])
def test_a_field_that_a_receiver_works_out_from_the_state(model):
    def derive(instance, **kwargs):
        instance.note, instance.level = f"is {instance.state}", len(instance.state)

    row = model.objects.create()
    pre_save.connect(derive, sender=model)
    row.send("open")
    pre_save.disconnect(derive, sender=model)
    assert row.note == fresh(row).note == "is open"
    assert getattr(fresh(row), "level", 4) == 4


def test_a_field_that_works_itself_out_from_the_state():
    pytest.importorskip("model_utils")
    row = models.SoftAfter.objects.create()
    assert fresh(row).moved_at is None
    row.send("open")
    assert row.moved_at == fresh(row).moved_at is not None


def test_a_field_whose_descriptor_keeps_its_value_elsewhere(mount, write_path):
    row = mount(on_go(lambda step: setattr(step.instance, "aside", 5)), OddFields).objects.create()
    row.send("go")
    assert row.aside == fresh(row).aside == 5


def test_a_field_whose_select_has_a_parameter():
    row = OddFields.objects.create()
    assert (row.send("open").target, row.wrapped) == ("open", 7)


def test_reading_a_field_is_not_changing_it(mount):
    pytest.importorskip("djmoney")
    written = []

    def receiver(update_fields, **kwargs):
        written.append(update_fields)

    model = mount(on_go(lambda step: step.instance.price), models.Priced)
    stale = fresh(model.objects.create(price=Decimal(5)))
    post_save.connect(receiver, sender=model)
    fresh(stale).send("go")
    post_save.disconnect(receiver, sender=model)
    assert written == [{"state", "state_data"}]
    model.objects.update(price=Decimal(6))
    assert stale.price.amount == 5
    stale.save()
    assert fresh(stale).price.amount == stale.price.amount == 6


@pytest.mark.parametrize("saves", [True, False])
def test_cloning_the_locked_instance_itself_is_refused(mount, write_path, saves):
    def clone(step):
        step.instance.pk = None
        if saves:
            step.instance.save()

    row = mount(on_go(clone)).objects.create()
    with pytest.raises(ValueError, match=r"changed the key of step.instance.*copy\.copy"):
        row.send("go")
    assert (Thing.objects.get().state, events(row)) == ("a", ["create"])


def test_cloning_a_copy(mount, write_path):
    def clone(step):
        twin = copy.copy(step.instance)
        twin.pk, twin.note = None, "twin"
        twin.save()

    mount(on_go(clone)).objects.create().send("go")
    rows = [(row.note, row.state, events(row)) for row in Thing.objects.order_by("pk")]
    assert rows == [("", "b", ["create", "go"]), ("twin", "a", ["create"])]


@pytest.mark.parametrize("method", ["save", "save_base"])
def test_a_patch_on_djangos_model_class_sees_a_step(monkeypatch, method):
    row, seen, original = Ticket.objects.create(), [], getattr(django_models.Model, method)

    def patched(self, *args, **kwargs):
        seen.append(self.state)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(django_models.Model, method, patched)
    row.send("open")
    assert seen == ["open"]


@pytest.mark.parametrize(
    "send", [lambda: Ticket.objects.get().send("open"), lambda: Ticket.objects.all().send("open")]
)
def test_receivers_that_query_see_the_row_before_and_after_its_update(send):
    def receiver(**kwargs):
        seen.append((Ticket.objects.get().state, Entry.objects.count()))

    seen = []
    Ticket.objects.create()
    for signal in (pre_save, post_save):
        signal.connect(receiver, sender=Ticket)
    send()
    for signal in (pre_save, post_save):
        signal.disconnect(receiver, sender=Ticket)
    assert seen == [("new", 2), ("open", 2)]


def test_what_a_receiver_edits_after_the_save_is_not_stored(mount):
    def receiver(instance, **kwargs):
        instance.extra["late"] = True

    row = mount(on_go(lambda step: step.instance.extra.update(early=True))).objects.create()
    post_save.connect(receiver, sender=Thing)
    row.send("go")
    post_save.disconnect(receiver, sender=Thing)
    assert fresh(row).extra == {"early": True}
