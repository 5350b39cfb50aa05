from datetime import timedelta
from functools import partial

import pytest
from celery import current_app

from django_statekit import Invoke, Machine, State
from tests.helpers import events, fresh

from . import models
from .models import HOUR, Invoice, Ticket

pytestmark = pytest.mark.django_db


def test_factory_boy(clock):
    factory = pytest.importorskip("factory")

    class TicketFactory(factory.django.DjangoModelFactory):
        class Meta:
            model = Ticket

    rows = [TicketFactory(), TicketFactory(state="open")]
    assert TicketFactory.build().can("open")
    clock.advance(HOUR)
    assert [(fresh(row).state, row.entries) for row in rows] == [("new", 1), ("closed", 0)]


def test_model_bakery(clock):
    baker = pytest.importorskip("model_bakery.baker")
    rows = [baker.make(Invoice), baker.make(Invoice, state="open"), baker.make(models.OneToOneKey)]
    clock.advance(HOUR)
    assert [fresh(row).state for row in rows] == ["new", "closed", "new"]
    [bulk] = baker.make(models.UUIDKey, _quantity=1, _bulk_create=True)
    bulk.send("open")
    assert (bulk.entries, events(bulk)) == (2, ["create", "open"])


@pytest.mark.parametrize("fill", [False, True])
def test_django_dynamic_fixture(clock, fill):
    make = partial(pytest.importorskip("ddf").G, Ticket, fill_nullable_fields=fill)
    rows = [make(), make(state="open")]
    clock.advance(HOUR)
    assert [(fresh(row).state, row.entries) for row in rows] == [("new", 1), ("closed", 0)]


def test_simple_history_sees_every_transition(clock):
    pytest.importorskip("simple_history")
    row = models.Audited.objects.create()
    models.Audited.objects.all().send("open")
    clock.advance(HOUR)
    records = row.audit.order_by("history_id")
    assert [record.state for record in records] == ["new", "new", "open", "closed"]
    assert records.filter(state__matches="open").get().get_state_display() == "Yes"
    assert records.last().instance.state_machine.version == 3
    assert not hasattr(records.last(), "state_machine")


@pytest.mark.parametrize("package", ["django_filters", "django_filters.rest_framework"])
def test_django_filter_offers_the_state_and_never_its_data(package):
    filters = pytest.importorskip(package)

    class Everything(filters.FilterSet):
        class Meta:
            model = Ticket
            fields = "__all__"

    class ByState(filters.FilterSet):
        class Meta:
            model = Ticket
            fields = {"state": ["matches", "in"]}

    row, _ = Ticket.objects.create(state="open"), Ticket.objects.create()
    assert set(Everything.base_filters) == {"state", "entries", "note", "code"}
    assert list(Everything({"state": "open"}).qs) == [row]
    assert list(ByState({"state__matches": "open", "state__in": "open,closed"}).qs) == [row]
    assert 'Did you mean "open"' in ByState({"state__matches": "opne"}).errors["state__matches"][0]


def test_a_serializer_cannot_write_the_state():
    serializers = pytest.importorskip("rest_framework.serializers")

    class Everything(serializers.ModelSerializer):
        class Meta:
            model = Ticket
            fields = "__all__"

    row = Ticket.objects.create()
    serializer = Everything(row, {"state": "closed", "state_data": {}, "note": "x"})
    serializer.is_valid(raise_exception=True)
    serializer.save()
    assert (serializer.data["state"], fresh(row).state, fresh(row).note) == ("new", "new", "x")


def test_eager_celery_runs_calls_at_once_and_no_timer_early(transactional_db, mount, monkeypatch):
    monkeypatch.setitem(current_app.conf, "task_always_eager", True)
    states = {
        "idle": State(on={"go": "calling"}),
        "calling": State(invoke=Invoke(lambda call: None, on_done="waiting")),
        "waiting": State(after={timedelta(seconds=20): "idle"}),
    }
    row = mount(Machine("m", initial="idle", states=states)).objects.create()
    row.send("go")
    assert (fresh(row).state, events(row)) == ("waiting", ["create", "go", "result"])
