"""Staff on a row's page, while real workers run its calls."""

from functools import partial

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.test import Client
from django.urls import path

from django_statekit.admin import StateMachineAdminMixin
from faults.processes import wait_until
from tests.admin_site.pages import filled, inputs, press, said, text, url

from .cluster import BROKERS, Cluster
from .models import QUEUE, Errand
from .rows import events


class ErrandAdmin(StateMachineAdminMixin, admin.ModelAdmin):
    pass


site = admin.AdminSite(name="errands")
site.register(Errand, ErrandAdmin)
urlpatterns = [path("bare/", site.urls)]

CONTRIB = [f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "sessions")]
pytestmark = pytest.mark.django_db(
    transaction=True, available_apps=[*CONTRIB, "django_statekit", "tests.processes"]
)


@pytest.fixture(autouse=True)
def _urls(settings):
    settings.ROOT_URLCONF = __name__


@pytest.fixture(scope="module", params=BROKERS)
def cluster(request, django_db_setup, tmp_path_factory):
    with Cluster(request.param, tmp_path_factory.mktemp("admin")) as cluster:
        cluster.start_workers(a=QUEUE)
        yield cluster


def person(name):
    client = Client()
    client.force_login(User.objects.create_superuser(name))
    return client


def wait_to_read(client, errand, words):
    def has_read():
        return words in text(client.get(url(errand), {"_statekit_poll": ""}))

    wait_until(has_read, words)


def test_two_people_press_the_same_button_at_once(cluster, together):
    errand, people = Errand.objects.create(), [person("kim"), person("sam")]
    posts = [filled(client, errand, "succeed", {"reason": "mine"}) for client in people]
    clicks = [
        partial(c.post, url(errand), d, follow=True) for c, d in zip(people, posts, strict=True)
    ]

    won, lost = sorted(together(*clicks), key=lambda page: "was not applied" in text(page))

    assert "“Succeed” was applied." in text(won)
    assert "“Succeed” was not applied. This errand has changed" in text(lost)
    assert inputs(lost)["state:succeed:-reason"] == ["mine"]
    for client in people:
        wait_to_read(client, errand, "Latest: Succeed succeeded")
    assert (events(errand), len(errand.seen())) == (["succeed", "result"], 1)
    assert LogEntry.objects.count() == 1


def test_a_cancel_during_a_charge_ends_in_a_refund_that_both_people_see(cluster):
    errand, kim, sam = Errand.objects.create(), person("kim"), person("sam")
    press(kim, errand, "hold")
    (call,) = wait_until(errand.seen, "the call")
    wait_to_read(sam, errand, "Hold first attempt Running")

    page = press(sam, errand, "cancel")
    assert "It led to “Cancelled”." in said(page)
    assert "no longer wanted. If it goes through, “Refund” follows." in text(page)
    errand.release()

    for client in (kim, sam):
        wait_to_read(client, errand, "Refund succeeded “Hold first attempt” went through")
    assert [refund.key for refund in errand.seen("refund")] == [call.key]
    assert "Pending work" not in text(kim.get(url(errand)))
