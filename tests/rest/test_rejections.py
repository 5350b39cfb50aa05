"""Rows that `save()` or a constraint will not store."""

import pytest
from django.core.exceptions import ValidationError
from django.core.management import CommandError, call_command
from django.db import connection

from django_statekit.models import Entry
from tests.rest.models import Post
from tests.rest.urls import PostSerializer

# MySQL and MariaDB have no partial indexes, so Django leaves `one_draft` to validation.
HAS_PARTIAL_INDEXES = connection.features.supports_partial_indexes
CASES = [
    ("forbidden", "draft", "publish", "slug: This slug is not allowed."),
    ("number", "draft", "publish", "“…” value must be an integer."),
    ("empty", "draft", "publish", "An empty post cannot be live."),
    *[("taken", "live", "withdraw", "Constraint “one_draft” is violated.")] * HAS_PARTIAL_INDEXES,
]


@pytest.fixture(autouse=True, params=[False, True], ids=["autocommit", "atomic_requests"])
def _requests(request, transactional_db, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", request.param)
    Post.objects.create(pk=100, slug="taken")


def stored():
    return list(Post.objects.order_by("pk").values()), Entry.objects.count()


def test_an_event_names_the_cause_and_stores_nothing(api):
    for slug, state, event, cause in CASES:
        pk, before = Post.objects.create(slug=slug, state=state).pk, stored()
        for payload, expected in ((None, (409, "invalid_row")), ([1], (400, "invalid_payload"))):
            one = api.post(f"/posts/{pk}/events/{event}/", payload or "")
            many = api.post(f"/posts/events/{event}/", {"ids": [pk], "payload": payload})
            assert (one.status_code, one.json()["code"]) == expected
            assert one.json()["detail"] == f'"{event}" was not applied. {cause}'
            refusal = one.json() | {"id": str(pk)}
            assert many.json() == {"applied": 0, "refused": {str(pk): refusal}, "failed": []}
            assert "secret" not in one.text
        with pytest.raises(CommandError, match=cause):
            call_command("statekit", "send", "rest.Post", str(pk), event)
        assert stored() == before


def test_the_other_rows_of_a_bulk_event_move(api):
    ids = [Post.objects.create(slug=slug).pk for slug in ("a", "empty", "forbidden", "b")]
    assert api.post("/posts/events/publish/", {"ids": ids}).json()["applied"] == 2
    assert {post.slug for post in Post.objects.filter(state="live")} == {"a", "b"}


def test_an_error_after_the_commit_is_not_called_a_refusal(api):
    with pytest.raises(ValidationError):
        api.post("/posts/100/events/announce/")
    assert Post.objects.get(pk=100).state == "live"


def write(api, method, path, slug):
    response = getattr(api, method)(f"/posts/{path}", {"slug": slug}, "application/json")
    return response.status_code, response.json()


def test_unique_validators_see_the_state_of_the_row(api):
    draft, live = (Post.objects.create(slug="a", state=state).pk for state in ("draft", "live"))
    duplicate = (400, {"non_field_errors": ["The fields site, slug must make a unique set."]})
    assert write(api, "post", "", "taken") == duplicate
    for method in ("put", "patch"):
        assert write(api, method, f"{draft}/", "taken") == duplicate
        assert write(api, method, f"{live}/", "taken")[0] == 200
        assert write(api, method, f"{live}/", "a")[0] == 200


def test_create_and_update_name_the_cause_and_store_nothing(api, monkeypatch):
    monkeypatch.setattr(PostSerializer.Meta, "fields", ["slug"])
    live, before = Post.objects.create(slug="a", state="live").pk, stored()
    for method, path in (("post", ""), ("put", "100/"), ("patch", "100/")):
        assert write(api, method, path, "reserved") == (
            400,
            {"slug": ["This slug is not allowed."]},
        )
    empty = {"non_field_errors": ["An empty post cannot be live."]}
    assert write(api, "patch", f"{live}/", "empty") == (400, empty)
    if HAS_PARTIAL_INDEXES:
        taken = {"non_field_errors": ["Constraint “one_draft” is violated."]}
        assert write(api, "post", "", "taken") == (400, taken)
    assert stored() == before


def test_a_deferred_constraint(api):
    Post.objects.create(slug="pinned", site=2)
    pk, before = Post.objects.create(slug="rising").pk, stored()
    created, sent = write(api, "post", "", "pinned"), api.post(f"/posts/{pk}/events/publish/")
    if connection.features.supports_deferrable_unique_constraints:
        assert created == (400, {"non_field_errors": ["Another post is pinned."]})
        assert (sent.status_code, sent.json()["code"]) == (409, "invalid_row")
        assert stored() == before
    else:
        assert (created[0], sent.status_code) == (201, 200)
