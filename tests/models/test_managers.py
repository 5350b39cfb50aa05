"""A project's managers keep their behaviour, and gain the state methods."""

import pickle

import pytest
from django.contrib.auth.models import UserManager
from django.db import models as django_models
from django.db.migrations.state import ModelState
from django.test.utils import isolate_apps

from django_statekit.models import StateField, StateMachineMixin
from tests.helpers import events

from . import models
from .models import Member, PlainManager

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("name", ["SoftAfter", "SoftBefore"])
def test_soft_deletion_in_either_order_of_bases(name):
    pytest.importorskip("model_utils")
    model = getattr(models, name)
    kept, removed = model.available_objects.bulk_create([model(), model()])
    model.available_objects.filter(pk=removed.pk).delete()
    assert model.all_objects.count() == 2
    assert list(model._default_manager.in_state("new")) == [kept]
    rows = pickle.loads(pickle.dumps(model.objects.all()))
    assert (list(rows), rows.send("open").applied) == ([kept], 1)


def test_a_user_model_can_log_in():
    member = Member.objects.create_user("ada", password="secret")
    assert Member._default_manager.get_by_natural_key("ada").check_password("secret")
    assert list(Member.objects.in_state("new")) == [member]


def test_migrations_see_the_projects_own_manager():
    [(name, manager)] = ModelState.from_model(Member).managers
    assert (name, manager.deconstruct()[1]) == ("objects", "django.contrib.auth.models.UserManager")
    assert [UserManager()] == [manager]
    assert ModelState.from_model(PlainManager).managers == []
    assert ModelState.from_model(PlainManager).bases == (django_models.Model,)


def test_a_plain_manager_starts_rows():
    PlainManager.objects.bulk_create([PlainManager()])
    assert events(PlainManager.objects.get()) == ["create"]


@isolate_apps("tests.models")
def test_the_default_manager_and_the_projects_own_methods_stay():
    class Letters(django_models.QuerySet):
        def send(self):
            return "by post"

    class Scoped(django_models.Model):
        everyone = django_models.Manager()
        mine = Letters.as_manager()

        class Meta:
            abstract, default_manager_name = True, "mine"

    class Doc(Scoped, StateMachineMixin):
        state = StateField(models.ticket_machine)

    assert Doc._default_manager.name == "mine"
    assert Doc.mine.in_state("new").send() == "by post"
    assert [manager.name for manager in Doc._meta.managers] == ["mine", "everyone", "objects"]
