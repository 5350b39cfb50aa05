from importlib.util import find_spec

import pytest
from django.contrib.auth.models import Permission, User
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from tests.app.models import Order
from tests.rest.models import Ticket

collect_ignore_glob = [] if find_spec("rest_framework") else ["test_*.py"]


class JsonClient(Client):
    def post(self, path, data="", content_type="application/json", **options):
        return super().post(path, data, content_type, **options)


@pytest.fixture(autouse=True)
def _urls(settings):
    settings.ROOT_URLCONF = "tests.rest.urls"


@pytest.fixture
def caller(db):
    """Makes a client that is logged in as a user with the given permissions."""

    def caller(*codenames, name=None):
        user = User.objects.create(username=name or f"user{User.objects.count()}")
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client = JsonClient()
        client.force_login(user)
        return client

    return caller


@pytest.fixture
def api(caller):
    return caller("change_order", "ship_order", "change_ticket", "change_post", name="ann")


@pytest.fixture
def anonymous(db):
    return JsonClient()


@pytest.fixture
def order(db):
    return Order.objects.create(pk=1)


@pytest.fixture
def ticket(db):
    return Ticket.objects.create(pk="t", owner="ann")


@pytest.fixture
def count_queries(db):
    """Counts a request's queries, apart from savepoints and those that identify its user."""

    def count_queries(request):
        with CaptureQueriesContext(connection) as queries:
            assert request().status_code == 200
        others = ("auth_", "django_session", "SAVEPOINT")
        return sum(not any(word in query["sql"] for word in others) for query in queries)

    return count_queries
