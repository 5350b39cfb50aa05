from itertools import product
from operator import and_, or_
from random import Random

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser, User
from django.db.models import Count, Q

from django_statekit import SYSTEM, ChartError, Event, EventRefused, Final, Machine, State, To
from django_statekit.testing import place
from tests.admin_site import pages
from tests.helpers import events, fresh

from .models import WEEK, Claim, claim_machine

LIST = "/bare/people/claim/"


def refused(row, event, **options):
    with pytest.raises(EventRefused) as refusal:
        row.send(event, **options)
    return refusal.value.code


def test_the_list_the_advice_and_the_send_agree(ann, person):
    bob = person("bob")
    cases = product(["review", "rejected", "paid"], [ann, bob, None], [[], [ann, bob]], [[], [ann]])
    for state, author, reviewers, voters in cases:
        row = Claim.objects.create(state=state, author=author)
        row.reviewers.set(reviewers)
        row.voters.set(voters)
    for event, count in [("reject", 2), ("resubmit", 4)]:
        listed = list(Claim.objects.assigned_to(ann, event=event))
        assert len(listed) == count
        assert listed == [row for row in Claim.objects.all() if row.can(event, actor=ann)]
    inbox = list(Claim.objects.assigned_to(ann))
    assert inbox == [
        row
        for row in Claim.objects.all()
        if row.state_machine.available_events(actor=ann, external=True)
    ]
    result = Claim.objects.filter(state="review").send("reject", actor=ann, external=True)
    assert result.applied == 2
    assert [refusal.code for refusal in result.refused.values()] == ["not_permitted"] * 10
    assert all(fresh(row).state == "rejected" for row in inbox)


def test_the_list_is_one_query_that_repeats_no_row_and_composes(
    claim, ann, root, mount, django_assert_num_queries
):
    claim.reviewers.add(root)
    Claim.objects.update(author=ann)
    rule = Event(assigned=lambda user: Q(reviewers=user) | Q(author=user))
    mount(Machine.from_table("m", "review", [("go", "review", "end")], events={"go": rule}), Claim)
    for options in ({}, {"field": "state"}):
        inbox = Claim.objects.assigned_to(ann, **options)
        with django_assert_num_queries(1):
            assert [row.n for row in inbox.annotate(n=Count("reviewers"))] == [2]
        assert list(Claim.objects.filter(reviewers=root).assigned_to(ann, **options)) == [claim]
        assert inbox.update(amount=5) == inbox.count() == 1
    assert Claim.objects.assigned_to(ann).send("go", actor=ann).applied == 1


def test_any_rule_lists_what_its_plain_filter_does(mount, ann, root):
    rng, rule = Random(1), None
    go = {"go": Event(assigned=lambda user: rule)}
    mount(Machine.from_table("m", "a", [("go", "a", "b")], events=go), Claim)
    groups = [[], [ann], [root], [ann, root]]
    for author, reviewers, voters in product([ann, None], groups, groups):
        row = Claim.objects.create(author=author)
        row.reviewers.set(reviewers)
        row.voters.set(voters)
    leaves = [Q(author=ann), Q(reviewers=ann), Q(reviewers=root), Q(voters=ann), Q(voters=None)]

    def any_rule(depth):
        if not depth:
            return ~rng.choice(leaves) if rng.random() < 0.3 else rng.choice(leaves)
        return rng.choice([and_, or_])(any_rule(depth - 1), any_rule(rng.randrange(depth)))

    for _ in range(40):
        rule = any_rule(3)
        expected = list(Claim.objects.filter(rule).distinct())
        assert list(Claim.objects.assigned_to(ann)) == expected, rule


def test_only_assigned_users_and_system_pass(claim, ann, root):
    inactive = User.objects.create(username="gone", is_active=False)
    claim.reviewers.add(inactive)
    for actor in (root, inactive, None, "ann", AnonymousUser()):
        assert refused(claim, "vote", actor=actor) == "not_permitted"
        assert claim.state_machine.offers(actor=actor)["vote"].code == "not_permitted"
        assert not Claim.objects.assigned_to(actor)
    assert list(Claim.objects.assigned_to(SYSTEM)) == [claim]
    claim.send("vote", actor=SYSTEM)
    claim.send("reject", actor=ann, external=True)
    assert refused(claim, "resubmit") == "not_permitted"  # though its author is None too
    assert not Claim().can("vote", actor=ann)


def test_a_permission_is_needed_as_well(claim, ann, root, person):
    payer = person("payer", "delete")
    claim.reviewers.add(payer)
    claim.send("close")
    assert [claim.can("pay", actor=user) for user in (ann, root, payer)] == [False, False, True]


def test_events_that_share_a_rule_share_a_query(claim, ann, django_assert_num_queries):
    claim.state_machine.offers(actor=ann)  # The first call also reads the database's clock.
    with django_assert_num_queries(1):
        assert claim.state_machine.available_events(actor=ann)[:2] == ["vote", "reject"]


def test_the_stored_row_decides(claim, ann):
    Claim.objects.update(author=ann)
    assert refused(claim, "vote", actor=ann) == "not_permitted"


def test_an_overdue_timer_that_ends_the_assignment_wins(lag, claim, ann):
    lag(WEEK)
    assert refused(claim, "reject", actor=ann) == "not_permitted"
    assert events(fresh(claim)) == ["create", "after"]


def test_a_repeat_is_replayed_after_the_event_ends_the_assignment(claim, ann, root):
    claim.send("vote", actor=ann, key="k")
    assert claim.send("vote", actor=ann, key="k").replayed
    assert refused(claim, "vote", actor=ann, key="other") == "not_permitted"
    assert refused(claim, "reject", actor=ann, key="k") == "not_permitted"
    assert refused(claim, "vote", actor=root, key="k") == "not_permitted"


@pytest.fixture
def paused(mount, claim):
    def vote(step):
        step.instance.voters.add(step.actor)

    def nudge(step):
        step.raise_event("vote")

    states = {
        "review": State(defer=["vote"], on={"resume": "open", "nudge": To(do=nudge)}),
        "open": State(on={"vote": To(do=vote)}),
    }
    declared = {"vote": claim_machine.events["vote"]}
    mount(Machine("m", initial="review", states=states, events=declared), Claim, "state")
    return claim


def test_one_person_cannot_vote_twice_while_votes_are_deferred(paused, ann):
    for _ in range(2):
        assert paused.send("vote", actor=ann).deferred
    paused.send("resume")
    assert events(paused)[-3:] == ["resume", "vote", "drop"]
    assert paused.state_machine.history().last().payload["code"] == "not_permitted"


def test_a_deferred_event_that_the_chart_raised_needs_no_assignment(paused, root):
    paused.send("nudge", actor=root)
    fresh(paused).send("resume")
    assert list(paused.voters.all()) == [root]


def test_one_person_cannot_vote_twice_at_once(together, claim, ann):
    def vote():
        try:
            return fresh(claim).send("vote", actor=ann).event
        except EventRefused as refusal:
            return refusal.code

    assert sorted(together(vote, vote, vote)) == ["not_permitted", "not_permitted", "vote"]


def test_a_rule_in_a_bulk_send_sees_the_earlier_rows(mount, ann):
    def while_none_is_taken(user):
        return not Claim.objects.filter(state="taken").exists()

    take = {"take": Event(assigned=while_none_is_taken)}
    mount(Machine.from_table("m", "free", [("take", "free", "taken")], events=take), Claim)
    Claim.objects.bulk_create(Claim() for _ in range(3))
    assert Claim.objects.all().send("take", actor=ann).applied == 1


def test_every_machine_counts_unless_one_is_named(claim, person):
    auditor = person("auditor")
    assert not Claim.objects.assigned_to(auditor)
    claim.audit_machine.send("flag")
    assert list(Claim.objects.assigned_to(auditor)) == [claim]
    assert not Claim.objects.assigned_to(auditor, field="state")


def region(**options):
    return State(initial="x", states={"x": State(on={"end": "y"}), "y": Final()}, **options)


@pytest.mark.parametrize(
    "chart",
    [
        {"initial": "a", "on": {"go": To()}, "states": {"a": region(), "b": Final()}},
        {"initial": "a", "states": {"a": region(on={"*": To()}), "b": State()}},
        {"initial": "a", "on": {"go": To()}, "states": {"a": region(defer="go"), "b": State()}},
        {"parallel": True, "states": {"a": region(on={"go": To()}), "b": region()}},
        {"parallel": True, "on": {"go": To()}, "states": {"a": region(), "b": State()}},
    ],
)
def test_the_list_has_the_states_that_handle_the_event(mount, ann, chart):
    machine = Machine("m", events={"go": Event(assigned=lambda user: Q())}, **chart)
    rows = mount(machine).objects
    values = ["a.x", "a.y", "b", "a.y|b.y", "a.x|b.y"]
    for value in filter(machine.configurations.parse, values):
        place(rows.create(), value)
    expected = {row for row in rows.all() if "go" in row.state_machine.available_events(actor=ann)}
    assert expected
    assert set(rows.assigned_to(ann)) == expected


def test_mistakes_are_named(mount, ann):
    def machine(rule):
        return Machine.from_table("m", "a", [("go", "a", "b")], events={"go": Event(assigned=rule)})

    with pytest.raises(ChartError, match='`assigned` of "go" must be a plain function'):
        machine(Q(pk=1))
    with pytest.raises(ValueError, match=r'no event "vot" .* Did you mean "vote"'):
        Claim.objects.assigned_to(ann, event="vot")
    row = mount(machine(lambda user: None)).objects.create()
    with pytest.raises(TypeError, match='`assigned` of "go" returned a NoneType'):
        row.send("go", actor=ann)


def test_an_async_permission_lets_nobody_in(mount, ann):
    declared = {"go": Event(permission=lambda user, row: user.ahas_perm("people.delete_claim"))}
    row = mount(Machine.from_table("m", "a", [("go", "a", "b")], events=declared)).objects.create()
    for ask in (row.can, row.send):
        with pytest.raises(TypeError, match='`permission` of "go" is async'):
            ask("go", actor=ann)
    assert fresh(row).state == "a"


def test_the_advice_has_async_twins(claim, ann):
    async def ask():
        handle = claim.state_machine
        assert await claim.acan("vote", actor=ann)
        assert not await handle.acan("close", actor=ann, external=True)
        assert (await handle.arefusal("expire", external=True)).code == "unknown_event"
        assert (await handle.aoffers(actor=ann, external=True))["close"].code == "not_permitted"
        assert [row async for row in Claim.objects.assigned_to(ann)] == [claim]
        return await handle.aavailable_events(actor=ann, external=True)

    assert async_to_sync(ask)() == ["vote", "reject"]


def test_the_admin_filters_and_offers_by_assignment(claim, ann, root):
    Claim.objects.create()
    assert "Assigned to me (1)" in ann.client.get(LIST, {"_facets": 1}).text
    assert list(ann.client.get(LIST, {"assigned": "me"}).context["cl"].result_list) == [claim]
    assert ann.client.get(LIST, {"assigned": "root"}).url.endswith("?e=1")
    assert pages.buttons(ann.client.get(pages.url(claim))) == ["state:vote:", "state:reject:"]
    assert "state:vote:" not in pages.buttons(root.client.get(pages.url(claim)))
    assert pages.press(root.client, claim, "vote").status_code == 403


def test_a_double_click_in_the_admin_counts_once(claim, ann):
    data = pages.filled(ann.client, claim, "vote")
    for _ in range(2):
        assert "was applied" in pages.said(ann.client.post(pages.url(claim), data, follow=True))
    assert pages.press(ann.client, claim, "vote").status_code == 403
    assert events(fresh(claim)) == ["create", "vote"]


def test_an_admin_action_skips_the_rows_of_others(claim, ann):
    other = Claim.objects.create()
    said = pages.said(pages.act(ann.client, LIST, "send-state-reject", [claim, other]))
    assert "1 refused: You do not have permission" in said
    assert [pages.state(claim), pages.state(other)] == ["rejected", "review"]


def test_rest_filters_and_sends_by_assignment(claim, ann, root):
    pytest.importorskip("rest_framework")
    other, url = Claim.objects.create(), f"/api/claims/{claim.pk}/events/vote/"
    [listed] = ann.client.get("/api/claims/?assigned=me").json()
    assert (listed["id"], listed["machine"]["events"]) == (claim.pk, ["vote", "reject"])
    assert ann.client.get("/api/claims/?assigned=root").json()["code"] == "invalid_request"

    def post(user, url, body="", **headers):
        return user.client.post(url, body, "application/json", headers=headers)

    assert post(root, url).status_code == 403
    result = post(ann, "/api/claims/events/reject/", {"ids": [claim.pk, other.pk]}).json()
    assert (result["applied"], result["refused"][str(other.pk)]["code"]) == (1, "not_permitted")
    claim.send("resubmit", actor=SYSTEM)
    assert [post(ann, url, idempotency_key="k").json()["replayed"] for _ in "12"] == [False, True]
    assert post(ann, url, idempotency_key="new").status_code == post(ann, url).status_code == 403


def test_the_schema_has_the_filter(settings):
    generator = pytest.importorskip("drf_spectacular.generators").SchemaGenerator
    settings.REST_FRAMEWORK = {"DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema"}
    listing = generator().get_schema(public=True)["paths"]["/api/claims/"]["get"]
    assert "assigned" in [parameter["name"] for parameter in listing["parameters"]]
