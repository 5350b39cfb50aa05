import re
from datetime import timedelta
from html import unescape

import pytest
from django.contrib.auth.models import AnonymousUser
from django.contrib.messages import get_messages
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse
from django.template import Context, RequestContext, Template
from django.test import Client

from django_statekit import SYSTEM, Event, Every, Machine, State, To
from django_statekit.views import EventView
from tests.admin_site.pages import inputs, text
from tests.helpers import events, fresh

from .models import WEEK, Claim


def url(claim, event):
    return f"/claims/{claim.pk}/events/{event}/"


def filled(user, claim, event, **typed):
    page = user.client.get(url(claim, event))
    return inputs(page) | {f"payload-{name}": value for name, value in typed.items()}


def test_a_form_sends_its_payload_once(claim, root):
    data = filled(root, claim, "change", amount=7) | {"reason": "Receipt"}
    for _ in range(2):
        assert root.client.post(url(claim, "change"), data).url == claim.get_absolute_url()
    assert (fresh(claim).amount, events(claim)) == (7, ["create", "change"])
    entry = claim.state_machine.history().last()
    assert (entry.actor.label, entry.reason) == ("root", "Receipt")


def test_a_double_click_is_harmless_though_it_ends_the_assignment(claim, person):
    claim.reviewers.add(bob := person("bob"))
    data = filled(bob, claim, "vote")
    assert [bob.client.post(url(claim, "vote"), data).status_code for _ in "12"] == [302, 302]
    assert bob.client.post(url(claim, "vote"), {"version": 2}).status_code == 403
    assert bob.client.post(url(claim, "vote"), {"reason": "x" * 10_001}).status_code == 403
    assert bob.client.get(url(claim, "vote")).status_code == 403
    assert events(claim) == ["create", "vote"]


def test_a_double_click_is_harmless_though_it_ends_the_permission(mount, claim, person):
    declared = {"submit": Event(permission=lambda user, row: row.state == "review")}
    table = [("submit", "review", "sent")]
    mount(Machine.from_table("m", "review", table, events=declared), Claim, "state")
    bob, eve = person("bob"), person("eve")
    path, data = url(claim, "submit"), filled(bob, claim, "submit")
    assert [user.client.post(path, data).status_code for user in (bob, bob, eve)] == [302, 302, 403]
    assert bob.client.post(path, {"version": 2}).status_code == 403
    assert events(claim) == ["create", "submit"]


def test_a_form_with_no_version_sends_each_time(claim, root):
    for _ in range(2):
        root.client.post(url(claim, "change"), {"payload-amount": 2})
    assert events(claim) == ["create", "change", "change"]


@pytest.mark.parametrize(
    ("amount", "title", "said"),
    [
        ("many", "Bus", "Enter a whole number."),
        ("101", "Bus", "That is <b>too</b> much."),
        ("5", "forbidden", "That title is not allowed."),
    ],
)
def test_a_refusal_comes_back_with_what_was_typed(claim, root, amount, title, said):
    data = filled(root, claim, "change", amount=amount, title=title)
    page = root.client.post(url(claim, "change"), data)
    assert said in text(page)
    assert "Change: <i>Taxi</i>" in text(page)
    assert (inputs(page)["payload-amount"], inputs(page)["payload-title"]) == ([amount], [title])
    assert events(claim) == ["create"]


def test_a_stale_page_asks_once_more_even_after_a_typo(claim, root):
    data = filled(root, claim, "change", amount="x")
    claim.send("vote", actor=SYSTEM)
    data = inputs(root.client.post(url(claim, "change"), data)) | {"payload-amount": 9}
    page = root.client.post(url(claim, "change"), data)
    assert "has changed since the page was loaded" in text(page)
    assert root.client.post(url(claim, "change"), inputs(page)).status_code == 302
    assert fresh(claim).amount == 9


@pytest.mark.parametrize("has_worker", [True, False])
@pytest.mark.parametrize(
    ("tick", "expected"),
    [
        (lambda step: None, "closed"),
        (lambda step: setattr(step.instance, "amount", 9), "review"),
        (lambda step: step.context.update(price=9), "review"),
    ],
)
def test_a_tick_makes_a_page_stale_only_by_changing_the_row(
    mount, root, clock, lag, has_worker, tick, expected
):
    review = State(on={"close": "closed"}, after={Every(10): To(do=tick)})
    machine = Machine("m", initial="review", states={"review": review, "closed": State()})
    claim = mount(machine, Claim, "state").objects.create()
    data = filled(root, claim, "close")
    clock.advance(15) if has_worker else lag(timedelta(seconds=15))
    answers = [root.client.post(url(claim, "close"), data).status_code for _ in "12"]
    assert fresh(claim).state == expected
    assert answers == ([302, 302] if expected == "closed" else [200, 200])


def test_another_button_of_the_same_page_is_no_double_click(claim, root):
    data = filled(root, claim, "close")
    root.client.post(url(claim, "flag"), data)
    root.client.post(url(claim, "close"), data)
    assert (fresh(claim).audit, fresh(claim).state) == ("open", "closed")


def test_a_user_whom_a_timer_overtook_keeps_their_text(lag, claim, ann):
    data = filled(ann, claim, "reject") | {"reason": "Too dear"}
    lag(WEEK)
    for _ in range(2):
        page = ann.client.post(url(claim, "reject"), data)
        assert "has changed" in text(page)
        assert inputs(page)["reason"] == ["Too dear"]
    assert events(claim) == ["create", "after"]


def test_a_page_says_why_its_event_cannot_be_sent(claim, root):
    def said(**values):
        Claim._base_manager.update(**values)
        page = root.client.get(url(claim, "close"))
        assert "<form" not in page.text
        return text(page)

    assert "It has no amount." in said(amount=0)
    assert "“Close” is not possible while this claim is “Paid”." in said(state="paid")
    assert "must be repaired" in said(state="gone")


@pytest.mark.parametrize("method", ["get", "post"])
def test_who_gets_in(claim, ann, root, client, method):
    def status(caller, path):
        return getattr(caller, method)(path).status_code

    assert getattr(client, method)(url(claim, "vote")).url.startswith("/accounts/login/?next=")
    assert status(root.client, url(claim, "vote")) == 403
    assert status(ann.client, url(claim, "change")) == 403
    for path in ("1/events/expire/", "1/events/nope/", "1/events/change/?field=audit"):
        assert status(root.client, f"/claims/{claim.pk}{path[1:]}") == 404
    for key in ("0", "abc", "%00", "9" * 30):
        assert status(root.client, f"/claims/{key}/events/close/") == 404
    assert events(claim) == ["create"]


def test_csrf_and_other_methods(claim, root):
    strict = Client(enforce_csrf_checks=True)
    strict.force_login(root)
    assert strict.post(url(claim, "close")).status_code == 403
    assert root.client.put(url(claim, "close")).status_code == 405
    data = inputs(strict.get(url(claim, "close")))
    assert strict.post(url(claim, "close"), data).status_code == 302


class AuthorsMayChange:
    def has_perm(self, user, permission, row=None):
        return row is not None and row.author == user


def test_an_object_permission_is_enough(claim, ann, settings):
    settings.AUTHENTICATION_BACKENDS = [
        *settings.AUTHENTICATION_BACKENDS,
        f"{__name__}.AuthorsMayChange",
    ]
    own = Claim.objects.create(author=ann)
    assert [ann.client.post(url(row, "close")).status_code for row in (claim, own)] == [403, 302]


def test_djangos_mixins_and_hooks(claim, root, client, person):
    own = Claim.objects.create(author=root, title="own", amount=3)
    assert client.get("/own/own/change/").status_code == 302
    assert root.client.get("/own/other/change/").status_code == 404
    page = root.client.get("/own/own/change/")
    assert page.context["form"].payload_fields["amount"].value() == 3
    refused = root.client.post("/own/own/change/", {"payload-amount": 500})
    assert list(get_messages(refused.wsgi_request)) == []
    done = root.client.post("/own/own/change/?next=/elsewhere/", inputs(page))
    assert done.url == f"/done/{own.pk}/"
    assert list(map(str, get_messages(done.wsgi_request))) == ["Thank you."]
    assert person("bob", "change").client.post(f"/guarded/{claim.pk}/").status_code == 403
    assert root.client.post(f"/guarded/{claim.pk}/").status_code == 302


def test_next_stays_on_the_site(claim, root):
    for target, expected in [("/inbox/", "/inbox/"), ("//example.com/", claim.get_absolute_url())]:
        path = f"{url(claim, 'change')}?next={target}"
        assert root.client.post(path, {"payload-amount": 1}).url == expected


def test_a_row_that_is_deleted_just_before_the_lock(claim, root, monkeypatch):
    monkeypatch.setattr(EventView, "_may_send", lambda view: Claim.objects.all().delete())
    assert root.client.post(url(claim, "close")).status_code == 404


def test_a_project_overrides_the_templates(claim, root, settings, tmp_path):
    (tmp_path / "people").mkdir()
    (tmp_path / "people/claim_event_form.html").write_text(
        '{% extends "statekit/event_form.html" %}'
        "{% block summary %}Amount: {{ claim.amount }}{% endblock %}"
    )
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    assert "Amount: 1" in text(root.client.get(url(claim, "close")))


@pytest.fixture
def buttons(rf):
    def buttons(user, row, arguments='"claim-form"'):
        request = rf.get("/inbox/?page=2")
        request.user = user
        template = Template(f"{{% load statekit %}}{{% event_buttons row {arguments} %}}")
        return HttpResponse(template.render(RequestContext(request, {"row": row})))

    return buttons


def targets(page):
    return [unescape(found) for found in re.findall('(?:action|href)="(.*?)"', page.text)]


def test_the_buttons_are_those_that_send_would_take(buttons, claim, ann, root):
    assert text(buttons(ann, claim)) == "Vote Turn <down>"
    assert text(buttons(root, claim)) == "Change… Close Flag"
    assert text(buttons(root, claim, '"claim-form" field="audit"')) == "Flag"
    assert text(buttons(AnonymousUser(), claim)) == ""
    claim.amount = 0
    page = buttons(root, claim)
    assert (text(page), len(targets(page))) == ("Change… Close It has no amount. Flag", 2)


def test_a_button_reaches_its_own_machine_and_comes_back(buttons, claim, person):
    auditor = person("auditor")
    claim.audit_machine.send("flag")
    page = buttons(auditor, claim)
    [target] = targets(page)
    assert auditor.client.post(target, inputs(page)).url == "/inbox/?page=2"
    assert (fresh(claim).audit, fresh(claim).state) == ("done", "review")


def test_buttons_take_other_url_arguments(buttons, claim, ann):
    page = buttons(ann, claim, '"own-event" title="taxi"')
    assert targets(page)[0].startswith("/own/taxi/vote/?")


def test_mistakes_in_the_tag_are_named(buttons, claim, ann):
    with pytest.raises(TypeError, match="takes a row first"):
        buttons(ann, "")
    with pytest.raises(ImproperlyConfigured, match="with the request"):
        Template('{% load statekit %}{% event_buttons row "x" %}').render(Context({"row": claim}))
