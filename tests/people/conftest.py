import pytest
from django.contrib.auth.models import Permission, User
from django.test import Client

from .models import Claim


@pytest.fixture(autouse=True)
def _urls(settings):
    settings.ROOT_URLCONF = "tests.people.urls"


@pytest.fixture
def person(db):
    """Makes a member of staff with these permissions on claims, and a `client` of their own."""

    def person(name, *actions, **fields):
        user = User.objects.create(username=name, is_staff=True, **fields)
        codenames = [f"{action}_claim" for action in actions]
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        user.client = Client()
        user.client.force_login(user)
        return user

    return person


@pytest.fixture
def ann(person):
    return person("ann", "view")


@pytest.fixture
def root(person):
    return person("root", is_superuser=True)


@pytest.fixture
def claim(ann):
    claim = Claim.objects.create(title="<i>Taxi</i>")
    claim.reviewers.add(ann)
    return claim
