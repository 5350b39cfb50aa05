import json
import re
from dataclasses import dataclass
from datetime import timedelta
from io import StringIO

import pytest
from django.contrib.auth.models import AnonymousUser, User
from django.core.management import call_command
from django.db import connection
from pydantic import SecretStr

from django_statekit import SYSTEM, Event, EventRefused, Final, Invoke, Refuse, State, To
from django_statekit.admin.timeline import Wording
from django_statekit.changes.states import MoveState
from django_statekit.maintenance.doctor import RowScan
from django_statekit.maintenance.rewriting import StoredMachine
from django_statekit.models import Entry, Job, discard_job, forget_actor, retry_job
from django_statekit.rows.bound_machine import machine_of
from django_statekit.signals import post_transition
from tests.app.models import Thing
from tests.charts.helpers import chart, explode
from tests.helpers import events, fresh

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("write_path")]


@dataclass
class Card:
    number: SecretStr


def append(step):
    step.instance.note += step.payload or ""


@pytest.fixture
def deploy(mount, clock):
    def deploy(do=append, guard=None, events=None, name="busy", defer=("add", "pay"), **busy):
        leave = {"ready": "ready", "cancel": "cancelled"}
        states = {
            name: State(defer=defer, on=leave, **busy),
            "ready": State(on={"add": To(do=do, guard=guard), "pay": "paid", "wait": name}),
            "paid": Final(),
            "cancelled": Final(),
        }
        return mount(chart(states, events=events)).objects.create()

    return deploy


def story(row):
    entries = list(row.state_machine.history())[1:]
    return [name + "?" * e.deferred for name, e in zip(events(row)[1:], entries, strict=True)]


def test_events_wait_and_are_applied_oldest_first(deploy):
    row, ada = deploy(), User.objects.create(username="ada")
    entry = row.send("add", "a", actor=ada, reason="early")
    row.send("add", "b")
    row.send("pay")
    assert (entry.deferred, entry.source, entry.target) == (True, "busy", "busy")
    assert [(e.event, e.payload) for e in fresh(row).state_machine.deferred()] == [
        ("add", "a"),
        ("add", "b"),
        ("pay", None),
    ]
    assert row.state_data["format"] == 2
    assert row.send("ready").deferred is False
    assert (row.state, row.note, row.state_machine.deferred()) == ("paid", "ab", [])
    assert story(row) == ["add?", "add?", "pay?", "ready", "add", "add", "pay"]
    applied = row.state_machine.history().get(version=6)
    assert (applied.actor, applied.payload, applied.reason) == (entry.actor, "a", "early")
    assert fresh(row).state_data["format"] == 1


@pytest.mark.parametrize("kind", ["user", "system", "name", "anonymous", "nobody", "deleted"])
def test_actions_see_the_sender(deploy, kind):
    seen, user = [], User.objects.create(username="ada")
    others = {"system": SYSTEM, "name": "bank", "anonymous": AnonymousUser(), "nobody": None}
    row = deploy(do=lambda step: seen.append(step.actor))
    entry = row.send("add", actor=(actor := others.get(kind, user)))
    if kind == "deleted":
        user.delete()
    row.send("ready", actor="someone else")
    assert seen == [entry.actor if kind == "deleted" else actor]


def test_permission_payload_and_key_are_checked_on_arrival(deploy):
    row = deploy(events={"add": Event(payload=str, permission="app.ship_order")})
    for payload, actor, code in [("a", None, "not_permitted"), (1, SYSTEM, "invalid_payload")]:
        with pytest.raises(EventRefused) as refused:
            row.send("add", payload, actor=actor)
        assert refused.value.code == code
    assert [row.send("add", "a", actor=SYSTEM, key="k").replayed for _ in "12"] == [False, True]
    row.send("ready")
    assert (row.send("add", "a", actor=SYSTEM, key="k").replayed, fresh(row).note) == (True, "a")


def test_a_guard_is_asked_on_release_and_a_refused_event_is_dropped(deploy):
    row = deploy(guard=lambda step: step.payload != "a" or Refuse("Not that."))
    for letter in "ab":
        row.send("add", letter)
    row.send("ready")
    assert (story(row)[2:], row.note) == (["ready", "drop", "add"], "b")
    drop = row.state_machine.history().get(event="statekit.drop")
    assert drop.payload == {"event": "add", "payload": "a", "code": "guard_failed"}
    assert drop.reason.endswith("Not that.")
    wording = Wording(row.state_machine.bound)
    shown = [wording.title(entry) for entry in row.state_machine.history()]
    assert shown[2:5] == ["Add (deferred)", "Ready", "Add (dropped)"]


def test_neither_deferring_nor_dropping_is_a_transition(deploy, django_capture_on_commit_callbacks):
    row, heard = deploy(), []

    def receiver(event, **kwargs):
        heard.append(event)

    post_transition.connect(receiver)
    with django_capture_on_commit_callbacks(execute=True):
        row.send("pay")
        row.send("cancel")
    post_transition.disconnect(receiver)
    assert (story(row), heard) == (["pay?", "cancel", "drop"], ["cancel"])


@pytest.mark.parametrize("cause", ["timer", "result", "bulk", "force"])
def test_any_step_releases_them(deploy, clock, cause):
    options = {
        "timer": {"after": {60: "ready"}},
        "result": {"invoke": Invoke(lambda call: 1, on_done="ready")},
    }
    rows = [deploy(**options.get(cause, {})) for _ in range(3)]
    result = Thing.objects.all().send("add", "a")
    assert (result.applied, result.deferred) == (3, 3)
    if cause == "bulk":
        Thing.objects.all().send("ready")
    for row in rows if cause == "force" else ():
        row.state_machine.force("ready", actor=SYSTEM, reason="test")
    clock.advance(60)
    assert list(Thing.objects.values_list("state", "note")) == [("ready", "a")] * 3


def test_an_early_message_waits(deploy, clock):
    sender = deploy(do=lambda step: step.send_to(step.instance.parent, "pay"))
    sender.parent = receiver = Thing.objects.create()
    sender.save()
    sender.send("ready")
    sender.send("add")
    clock.advance(0)
    receiver.send("ready")
    assert (receiver.state, Job.objects.count()) == ("paid", 0)


def fail_on_a(step):
    append(step)
    Thing.objects.create(note="side effect")
    if step.payload == "a":
        explode()


@pytest.mark.parametrize("in_bulk", [False, True])
def test_an_event_that_raises_becomes_a_failed_job(deploy, clock, in_bulk):
    row, ada = deploy(do=fail_on_a), User.objects.create(username="ada")
    row.send("add", "a", actor=ada)
    row.send("add", "b")
    other = Thing.objects.create()
    for each in [Thing.objects.all()] if in_bulk else [row, other]:
        each.send("ready")
    clock.advance(timedelta(days=1))
    row, job = fresh(row), Job.objects.get()
    assert (row.state, row.note, row.state_machine.deferred()) == ("ready", "b", [])
    assert (fresh(other).state, Thing.objects.filter(note="side effect").count()) == ("ready", 1)
    assert (job.status, job.name) == ("failed", "add")
    assert "ZeroDivisionError" in job.last_error
    retry_job(job)
    clock.advance(0)
    deploy()
    retry_job(Job.objects.get(status="failed"))
    clock.advance(0)
    last = row.state_machine.history().last()
    assert (fresh(row).note, last.event, last.actor.label) == ("ba", "add", "ada")
    assert not Job.objects.exists()


def test_what_a_released_event_sends_its_row_fails_with_it_alone(deploy):
    row = deploy(
        do=lambda step: step.instance.send(step.payload),
        exit=lambda step: step.instance.send("pay"),
    )
    row.send("add", "cancel")
    row.send("ready")
    assert (story(row), Job.objects.get().status) == (["add?", "ready", "pay"], "failed")


@pytest.mark.parametrize("ending", ["applied", "dropped", "discarded"])
def test_a_secret_does_not_outlive_its_event(deploy, ending):
    seen = []

    def use(step):
        seen.append(step.payload.number.get_secret_value())
        if ending == "discarded":
            raise ValueError(seen[0])

    row = deploy(do=use, events={"add": Event(payload=Card)})
    row.send("add", {"number": "hunter2"})
    assert row.state_machine.deferred()[0].payload == {"number": "**********"}
    row.send("cancel" if ending == "dropped" else "ready")
    for job in Job.objects.all():
        assert "hunter2" not in job.last_error
        discard_job(job)
    stored = [list(table.objects.values()) for table in (Thing, Entry, Job)]
    assert "hunter2" not in json.dumps(stored, default=str)
    assert seen == ([] if ending == "dropped" else ["hunter2"])


@pytest.mark.django_db(databases="__all__")
def test_a_sender_can_be_forgotten(deploy):
    failed, waiting = deploy(do=explode), Thing.objects.create()
    Thing.objects.all().send("add", actor="Ada Lovelace")
    waiting.send("pay", actor="Charles")
    failed.send("ready")
    forget_actor("Ada Lovelace")
    stored = [list(table.objects.values()) for table in (Thing, Entry, Job)]
    assert "Lovelace" not in json.dumps(stored, default=str)
    assert [each.actor.label for each in fresh(waiting).state_machine.deferred()] == ["", "Charles"]


def test_at_most_100_wait(deploy):
    row = deploy()
    for _ in range(100):
        row.send("add", "a")
    assert row.state_machine.refusal("pay").code == "too_many_deferred"
    with pytest.raises(EventRefused, match="100 events already wait"):
        row.send("pay")
    row.send("ready")
    assert row.note == "a" * 100


def test_a_crash_while_releasing_loses_nothing(deploy):
    def die(step):
        raise SystemExit

    row = deploy(do=die)
    row.send("add", "a")
    with pytest.raises(SystemExit):
        row.send("ready")
    deploy()
    assert (fresh(row).state, story(row)) == ("busy", ["add?"])
    row.send("ready")
    assert row.note == "a"


def test_a_released_event_may_delete_the_row(deploy):
    row = deploy(do=lambda step: step.instance.delete())
    row.send("add")
    row.send("pay")
    row.send("ready")
    assert (Thing.objects.count(), Job.objects.count()) == (0, 0)


def test_they_survive_a_rename(deploy):
    row = deploy()
    row.send("pay")
    StoredMachine("default", Thing._meta.get_field("state")).apply(MoveState("busy", "held"))
    deploy(name="held")
    fresh(row).send("ready")
    assert fresh(row).state == "paid"


@pytest.mark.parametrize("by_doctor", [False, True])
def test_a_chart_that_stops_deferring_lets_them_go_first(deploy, mount, by_doctor):
    row = deploy()
    row.send("add", "a")
    mount(chart({"busy": State(on={"add": To(do=append)})}))
    if by_doctor:
        assert list(RowScan("default", machine_of(Thing), fix=True).run(id)) == []
        assert fresh(row).note == "a"
    row.send("add", "b")
    assert row.note == "ab"


def test_events_that_race_the_step_are_each_applied_once(transactional_db, deploy, together):
    row = deploy()
    senders = [lambda letter=letter: fresh(row).send("add", letter) for letter in "abcd"]
    together(*senders, lambda: fresh(row).send("ready"))
    assert sorted(fresh(row).note) == list("abcd")


def test_a_process_that_does_not_know_the_column_can_still_write_history(deploy):
    deploy()
    table = Entry._meta.db_table
    old = [f.column for f in Entry._meta.fields if f.name not in ("deferred", "attempts")]
    names = ", ".join(map(connection.ops.quote_name, old))
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {names} FROM {table}")
        values = cursor.fetchone()
        Entry.objects.all().delete()
        cursor.execute(
            f"INSERT INTO {table} ({names}) VALUES ({', '.join(['%s'] * len(old))})", values
        )
    assert Entry.objects.get().deferred is False


def test_adding_the_column_copies_no_table(transactional_db):
    sql = call_command("sqlmigrate", "django_statekit", "0003", stdout=StringIO())
    assert re.search(r"ADD COLUMN .deferred", sql)
    assert "new__django_statekit_entry" not in sql
