"""Several steps under one lock, and actions that reach their own row by other ways."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from uuid import UUID, uuid4

import pytest
from django.core.files.base import ContentFile
from django.db.models import F

from django_statekit import At, Event, EventRefused, Invoke, Machine, State, To
from django_statekit.jobs import inline_worker
from django_statekit.middleware import Skip
from tests.app.models import Thing
from tests.db.models import Mixed, Pair
from tests.db.test_columns import bulk_and_saved, on_go

pytestmark = pytest.mark.django_db
HOUR = timedelta(hours=1)


def flat(**on):
    return Machine("m", initial="a", states={"a": State(on={e: To(do=f) for e, f in on.items()})})


def boom(step):
    raise RuntimeError


def add_one(step):
    step.instance.count += 1


@pytest.fixture
def pair(mount):
    def make(first, second):
        mount(first, Pair, "first")
        return mount(second, Pair, "second").objects.create()

    return make


def test_char_n_in_a_batch(mount):
    bulk, saved = bulk_and_saved(mount, "currency", ["EUR", "USD"])
    assert bulk == saved


def test_json_subclass_in_a_batch(mount):
    bulk, saved = bulk_and_saved(mount, "sealed", [{"a": 1}, {"a": 2}])
    assert bulk == saved


def test_queued_step_sees_the_step_before_in_the_database(mount, write_path):
    def first(step):
        step.instance.count = 5
        step.instance.send("next")

    def second(step):
        Thing.objects.filter(pk=step.instance.pk).update(count=F("count") + 1)

    mount(flat(go=first, next=second)).objects.create().send("go")
    assert Thing.objects.get().count == 6


def test_queued_step_that_refreshes_keeps_the_step_before(mount, write_path):
    def first(step):
        step.instance.count = 5
        step.instance.send("next")

    mount(flat(go=first, next=lambda s: s.instance.refresh_from_db())).objects.create().send("go")
    assert Thing.objects.get().count == 5


@pytest.mark.parametrize("lagging", [False, True])
def test_event_after_overdue_timer_sees_the_stored_row(mount, clock, lag, lagging):
    def fee(step):
        Thing.objects.filter(pk=step.instance.pk).update(count=F("count") + 10)

    states = {"a": State(after={HOUR: To(do=fee)}, on={"go": To(do=add_one)})}
    row = mount(Machine("m", initial="a", states=states)).objects.create()
    lag(2 * HOUR) if lagging else clock.advance(2 * HOUR)
    row.send("go")
    assert Thing.objects.get().count == 11


def test_redone_chunk_does_not_queue_twice(mount):
    def report(step):
        if step.instance.note == "bad":
            raise RuntimeError
        step.instance.parent.send("tally")

    mount(
        flat(
            go=lambda s: Thing.objects.filter(parent=s.instance).send("report"),
            report=report,
            tally=add_one,
        )
    )
    parent = Thing.objects.create()
    for note in ("", "", "bad"):
        Thing.objects.create(parent=parent, note=note)
    parent.send("go")
    assert parent.count == 2


def test_rolled_back_step_leaves_no_queued_send(mount):
    def go(step):
        with suppress(RuntimeError):
            child.send("report")

    mount(flat(go=go, report=[lambda s: s.instance.parent.send("tally"), boom], tally=add_one))
    parent = Thing.objects.create()
    child = Thing.objects.create(parent=parent)
    parent.send("go")
    assert parent.count == 0


def test_raising_timer_keeps_other_queued_sends(pair, clock, lag):
    def twice(step):
        step.instance.second_machine.send("add")
        step.instance.second_machine.send("add")

    states = {"a": State(after={HOUR: To(do=boom)}, on={"add": To(do=add_one)})}
    row = pair(flat(go=twice), Machine("n", initial="a", states=states))
    lag(2 * HOUR)
    row.send("go")
    assert Pair.objects.get().count == 2


def test_one_machine_sets_the_field_that_the_other_follows(pair, clock, write_path):
    def plan(step):
        step.instance.due_at = step.now + HOUR

    states = {"a": State(after={At("due_at"): "late"}), "late": State()}
    pair(flat(go=plan), Machine("n", initial="a", states=states)).send("go")
    clock.advance(2 * HOUR)
    assert Pair.objects.get().second == "late"


def test_queued_machine_sets_the_field_that_the_sender_follows(pair, clock, write_path):
    def plan(step):
        step.instance.due_at = step.now + HOUR

    ask = To(do=lambda s: s.instance.second_machine.send("plan"))
    states = {"a": State(after={At("due_at"): "late"}, on={"go": ask}), "late": State()}
    pair(Machine("n", initial="a", states=states), flat(plan=plan)).send("go")
    clock.advance(2 * HOUR)
    assert Pair.objects.get().first == "late"


def test_caller_gets_the_other_machine_after_a_refusal(pair, clock, lag):
    tell = To("late", do=lambda s: s.instance.second_machine.send("go"))
    states = {"a": State(after={HOUR: tell}, on={"pay": "late"}), "late": State()}
    row = pair(Machine("n", initial="a", states=states), on_go(add_one))
    lag(2 * HOUR)
    with pytest.raises(EventRefused):
        row.send("pay")
    assert row.second == Pair.objects.get().second


def test_f_saved_by_the_action_applies_once(mount, write_path):
    def bump(step):
        step.instance.count = F("count") + 1
        step.instance.save(update_fields=["count"])

    mount(on_go(bump)).objects.create().send("go")
    assert Thing.objects.get().count == 1


def test_key_replays_with_a_default_factory(mount):
    @dataclass
    class Payment:
        amount: int
        id: UUID = field(default_factory=uuid4)

    states = {"a": State(on={"pay": To(do=add_one)})}
    row = mount(
        Machine("m", initial="a", events={"pay": Event(payload=Payment)}, states=states)
    ).objects.create()
    row.send("pay", {"amount": 1}, key="k")
    assert row.send("pay", {"amount": 1}, key="k").replayed


def test_action_deletes_its_row(mount, write_path):
    mount(on_go(lambda s: s.instance.delete()))
    for _ in range(3):
        Thing.objects.create()
    result = Thing.objects.all().send("go")
    assert (result.applied, result.failed, Thing.objects.count()) == (3, {}, 0)


def test_queued_payload_is_taken_when_sent(mount):
    seen = []

    def go(step):
        payload = {}
        for n in range(2):
            payload["n"] = n
            step.instance.send("item", payload)

    mount(flat(go=go, item=lambda s: seen.append(s.payload["n"]))).objects.create().send("go")
    assert seen == [0, 1]


def test_replacing_a_file_of_the_same_name(mount, settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path

    def attach(step):
        step.instance.file = ContentFile(b"new", name="a.txt")
        assert step.instance.file.size == 3

    row = mount(on_go(attach), Mixed).objects.create(file=ContentFile(b"old", name="a.txt"))
    row.send("go")
    assert Mixed.objects.get().file.read() == b"new"


def test_skip_does_not_swallow_the_compensation(mount, clock):
    refunds = []

    def charge(call):
        Thing.objects.update(note="charged")
        call.instance.send("cancel")

    skip = Skip(lambda call: call.instance.note == "charged")
    invoke = Invoke(charge, compensate=refunds.append, middleware=[skip])
    states = {"a": State(invoke=invoke, on={"cancel": "b"}), "b": State()}
    mount(Machine("m", initial="a", states=states)).objects.create()
    clock.advance(HOUR)
    assert len(refunds) == 1


def test_an_action_cannot_assign_the_other_machine(pair, write_path):
    row = pair(flat(go=lambda s: setattr(s.instance, "second", "b")), on_go(add_one))
    with pytest.raises(ValueError, match="only events"):
        row.send("go")


def test_a_timer_sees_what_the_timer_before_it_wrote(mount, clock, lag):
    def fee(step):
        Thing.objects.update(count=F("count") + 10)

    after = {HOUR: To(do=fee), HOUR * 1.5: To(do=add_one)}
    mount(Machine("m", initial="a", states={"a": State(after=after)})).objects.create()
    lag(2 * HOUR)
    inline_worker.run_due("default")
    assert Thing.objects.get().count == 11


def test_an_edit_that_an_actions_own_save_left_out_is_still_saved(mount, write_path):
    def act(step):
        step.instance.extra["x"] = step.instance.count = 1
        step.instance.note = "saved early"
        step.instance.save(update_fields=["note"])

    row = mount(on_go(act)).objects.create()
    row.send("go")
    stored = Thing.objects.values_list("extra", "count", "note").get()
    assert stored == (row.extra, row.count, row.note) == ({"x": 1}, 1, "saved early")


def test_a_key_replays_whatever_the_payload_type_ignores(mount):
    @dataclass
    class Notice:
        amount: int

    events, states = {"pay": Event(payload=Notice)}, {"a": State(on={"pay": To()})}
    row = mount(Machine("m", initial="a", events=events, states=states)).objects.create()
    row.send("pay", {"amount": 1, "delivery": 1}, key="k")
    assert row.send("pay", {"amount": 1, "delivery": 2}, key="k").replayed
