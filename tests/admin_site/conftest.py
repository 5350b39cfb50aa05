import pytest
from django.contrib.auth.models import Permission, User
from django.test import Client

from .models import Order


@pytest.fixture(autouse=True)
def _urls(settings):
    settings.ROOT_URLCONF = "tests.admin_site.urls"


@pytest.fixture
def staff(db):
    """Makes a client for a member of staff with these permissions, such as "view_order"."""

    def staff(*codenames, name="sam"):
        user = User.objects.create_user(name, is_staff=True)
        apps = ["admin_site", "children", "django_statekit"]
        granted = Permission.objects.filter(
            codename__in=codenames, content_type__app_label__in=apps
        )
        assert len(granted) == len(codenames)
        user.user_permissions.set(granted)
        client = Client()
        client.force_login(user)
        return client

    return staff


@pytest.fixture
def failed_job(clock):
    order = Order.objects.create(note="declined")
    order.send("checkout")
    order.send("pay")
    clock.advance(600)
    return order.state_machine.jobs().get()
