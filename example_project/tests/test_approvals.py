from datetime import timedelta

import pytest
from django.contrib.auth.models import Group, User
from django.test import Client

from approvals.models import Purchase

DAY = timedelta(days=1)


@pytest.fixture
def people(clock):
    people = {}
    for name in ("author", "ann", "bob", "cat", "boss"):
        people[name] = Client()
        people[name].force_login(User.objects.create_user(name))
    Group.objects.create(name="Managers").user_set.add(User.objects.get(username="boss"))
    chosen = User.objects.exclude(username="boss").values_list("pk", flat=True)
    people["author"].post("/purchases/", {"title": "Desk", "amount": 90, "approvers": chosen})
    return people


def press(client, event, **data):
    return client.post(f"/purchases/{Purchase.objects.get().pk}/{event}/", data).status_code


def waiting(people):
    return [
        name for name, client in people.items() if "/approve/" in client.get("/purchases/").text
    ]


def test_any_two_approvers_but_never_the_author(people):
    assert waiting(people) == ["ann", "bob", "cat"]
    names = ("author", "boss", "ann", "ann")
    assert [press(people[name], "approve") for name in names] == [403, 403, 302, 403]
    assert (Purchase.objects.get().state, waiting(people)) == ("review", ["bob", "cat"])
    press(people["cat"], "approve")
    assert (Purchase.objects.get().state, waiting(people)) == ("approved", [])


def test_an_edit_voids_the_votes_and_the_pages_that_are_open(people):
    press(people["ann"], "approve")
    seen = Purchase.objects.get().state_machine.version
    assert press(people["ann"], "edit", **{"payload-amount": 1}) == 403
    press(people["author"], "edit", **{"payload-amount": 900})
    assert press(people["bob"], "approve", version=seen) == 200
    assert (Purchase.objects.get().amount, waiting(people)) == (900, ["ann", "bob", "cat"])


def test_reminders_and_escalation(people, clock, caplog):
    def reminded(days):
        caplog.clear()
        clock.advance(days * DAY)
        return sorted(line.partition(":")[0] for line in caplog.messages if "awaits" in line)

    assert reminded(2) == ["ann", "bob", "cat"]
    press(people["ann"], "approve")
    assert reminded(4) == ["bob", "bob", "cat", "cat"]
    assert reminded(2) == ["bob", "boss", "cat"]
    press(people["boss"], "reject")
    assert (Purchase.objects.get().state, reminded(10)) == ("rejected", [])
