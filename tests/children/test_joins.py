from datetime import timedelta

import pytest
from django.core import serializers
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import QuerySet
from django.db.models.signals import pre_delete
from django.test.utils import CaptureQueriesContext

from django_statekit import SYSTEM, Children, To
from django_statekit.changes.states import MoveState
from django_statekit.jobs import inline_worker
from django_statekit.maintenance.rewriting import StoredMachine
from django_statekit.models import Job, discard_job, retry_job
from django_statekit.rows.child_relations import Relation
from django_statekit.testing import place
from tests.app.models import Order
from tests.children.models import Crate, Parcel, ParcelProxy, Trailer, Truck, Van, note_counts
from tests.helpers import events, fresh

DONE = To("done", do=note_counts)


def states(truck):
    return list(truck.parcels.order_by("pk").values_list("state", flat=True))


def test_it_fires_once_after_the_last_child_and_counts_by_state(shipping, clock, write_path):
    truck, *parcels = shipping(3)
    for parcel, event in zip(parcels, ["deliver", "lose", "deliver"], strict=True):
        assert fresh(truck).state == "shipping"
        parcel.send(event)
        clock.advance(0)
    assert fresh(truck).counts == {"delivered": 2, "lost": 1}
    assert events(truck) == ["create", "ship", "result"]
    assert truck.state_machine.history().last().event == "statekit.result.shipping.parcels"
    assert not Job.objects.exists()


def test_no_children(shipping):
    [truck] = shipping(0)
    assert (fresh(truck).state, fresh(truck).counts) == ("done", {})


def test_children_that_finished_earlier(clock):
    truck = Truck.objects.create()
    truck.parcels.create().send("deliver")
    clock.advance(0)
    assert not Job.objects.exists()
    truck.send("ship")
    clock.advance(0)
    assert fresh(truck).counts == {"delivered": 1}


def test_children_that_entry_actions_create_count(deploy, shipping):
    deploy(entry=lambda step: step.instance.parcels.create())
    [truck] = shipping(0)
    assert fresh(truck).state == "shipping"


def test_a_child_that_is_added_meanwhile_counts(shipping, clock):
    truck, first = shipping(1)
    truck.parcels.create()
    first.send("deliver")
    clock.advance(0)
    assert fresh(truck).state == "shipping"


def saved_elsewhere(parcel, other):
    parcel.truck = other
    parcel.save()


def stale(parcel):
    parcel.truck_id = None
    return parcel


def loaded_as_delivered(parcel, other):
    parcel = fresh(parcel)
    vars(parcel).update(state="delivered", state_data=parcel.state_data | {"value": "delivered"})
    parcel.truck = other
    for each in serializers.deserialize("json", serializers.serialize("json", [parcel])):
        each.save()


def upserted(parcel, other):
    unique = ["pk"] if connection.features.supports_update_conflicts_with_target else None
    Parcel.objects.bulk_create(
        [Parcel(pk=parcel.pk, truck=other)],
        update_conflicts=True,
        update_fields=["truck"],
        unique_fields=unique,
    )


WAYS_TO_GO = {
    "force": lambda parcel, _: parcel.state_machine.force("lost", actor=SYSTEM, reason="Gone"),
    "place": lambda parcel, _: place(parcel, "lost"),
    "bulk send": lambda parcel, _: Parcel.objects.all().send("deliver"),
    "update of the state": lambda parcel, _: Parcel.objects.update(state="lost"),
    "delete": lambda parcel, _: parcel.delete(),
    "delete of a stale instance": lambda parcel, _: stale(parcel).delete(),
    "delete of a queryset": lambda parcel, _: Parcel.objects.all().delete(),
    "delete of a proxy": lambda parcel, _: ParcelProxy.objects.all().delete(),
    "save": saved_elsewhere,
    "save of a new instance": lambda parcel, other: Parcel(pk=parcel.pk, truck=other).save(),
    "raw save": loaded_as_delivered,
    "update": lambda parcel, other: Parcel.objects.update(truck=other),
    "bulk_update": lambda parcel, _: Parcel.objects.bulk_update([stale(parcel)], ["truck"]),
    "upsert": upserted,
    "action": lambda parcel, other: parcel.send("move", other.pk),
    "add": lambda parcel, other: other.parcels.add(parcel),
    "add through a manager": lambda parcel, other: other.parcels(manager="objects").add(parcel),
    "set": lambda parcel, other: other.parcels.set([parcel]),
    "remove": lambda parcel, _: parcel.truck.parcels.remove(parcel),
    "clear": lambda parcel, _: parcel.truck.parcels.clear(),
}


@pytest.mark.parametrize("way", WAYS_TO_GO)
def test_it_fires_however_the_last_open_child_goes(shipping, clock, way):
    truck, parcel = shipping(1)
    WAYS_TO_GO[way](parcel, Truck.objects.create())
    clock.advance(0)
    assert fresh(truck).state == "done"
    assert not Job.objects.exists()


def test_a_stale_save_that_takes_a_child_back(shipping, clock):
    truck, _ = shipping(1)
    parcel = Parcel.objects.create()
    Parcel.objects.filter(truck=truck).delete()
    truck.parcels.add(fresh(parcel))
    clock.advance(0)
    assert fresh(truck).state == "shipping"
    parcel.save()
    clock.advance(0)
    assert (fresh(parcel).truck, fresh(truck).state) == (None, "done")


def test_a_childs_timer(shipping, clock):
    truck, parcel = shipping(1)
    parcel.send("load")
    clock.advance(3600)
    assert fresh(truck).counts == {"lost": 1}


def test_a_child_that_is_rolled_back_does_not_count(shipping):
    _, parcel = shipping(1)
    with transaction.atomic():
        parcel.send("deliver")
        transaction.set_rollback(True)
    assert [job.status for job in Job.objects.all()] == ["waiting"]


def test_raw_sql_is_noticed_later(shipping, lag):
    truck, _ = shipping(1)
    QuerySet(Parcel).update(truck=None)
    lag(timedelta(minutes=5))
    inline_worker.run_due("default")
    assert fresh(truck).state == "done"


def test_until_takes_nested_states_and_finished_children(deploy, shipping, clock):
    deploy(Children("parcels", until="held", on_done=DONE))
    truck, held, lost = shipping(2)
    lost.send("lose")
    held.send("hold")
    clock.advance(0)
    assert fresh(truck).counts == {"held.customs": 1, "lost": 1}


def test_another_machine_of_the_children(deploy, shipping, clock):
    deploy(Children("parcels", field="payment", on_done=DONE))
    truck, parcel = shipping(1)
    parcel.send("deliver")
    clock.advance(0)
    assert fresh(truck).state == "shipping"
    parcel.payment_machine.send("pay")
    clock.advance(0)
    assert fresh(truck).counts == {"paid": 1}


def test_a_one_to_one_child(deploy, clock):
    deploy(Children("trailer", on_done=DONE))
    trailer = Trailer.objects.create(truck=(truck := Truck.objects.create()))
    truck.send("ship")
    clock.advance(0)
    trailer.send("pay")
    clock.advance(0)
    assert fresh(truck).counts == {"paid": 1}


@pytest.mark.parametrize("end", [lambda rows: rows.send("lose"), lambda rows: rows.delete()])
def test_a_child_that_is_reached_through_its_base(deploy, clock, end):
    deploy(Children("crates", on_done=DONE))
    Crate.objects.create(carrier=(truck := Truck.objects.create()))
    truck.send("ship")
    clock.advance(0)
    end(Parcel.objects.all())
    clock.advance(0)
    assert fresh(truck).state == "done"


def test_the_step_sees_the_class_that_the_parent_was_created_as(shipping, clock):
    van, parcel = shipping(1, Van)
    parcel.send("deliver")
    clock.advance(0)
    assert fresh(van).seen_as == "Van"


def test_a_join_that_stays_in_its_state_fires_once(deploy, shipping, clock):
    deploy(Children("parcels", on_done=To(do=note_counts), on_exit="cancel"))
    [truck] = shipping(0)
    truck.parcels.create().send("deliver")
    truck.parcels.create()
    clock.advance(0)
    truck.send("stop")
    clock.advance(0)
    assert events(truck) == ["create", "ship", "result", "stop"]
    assert states(truck) == ["delivered", "packed"]


@pytest.mark.parametrize(("finished_after", "state"), [(59, "done"), (61, "stopped")])
def test_a_timer_wins_only_if_it_was_due_first(deploy, shipping, lag, finished_after, state):
    deploy(after={60: "stopped"})
    truck, early, last = shipping(2)
    early.send("deliver")
    lag(timedelta(seconds=finished_after))
    last.send("deliver")
    lag(timedelta(seconds=10))
    inline_worker.run_due("default")
    assert fresh(truck).state == state


def test_other_children_do_not_make_a_join_late(deploy, lag):
    deploy([Children("parcels", on_done=DONE), Children("trailer")], after={60: "stopped"})
    truck = Truck.objects.create()
    parcel, trailer = truck.parcels.create(), Trailer.objects.create(truck=truck)
    truck.send("ship")
    inline_worker.run_due("default")
    parcel.send("deliver")
    lag(timedelta(seconds=61))
    trailer.send("pay")
    inline_worker.run_due("default")
    assert fresh(truck).state == "done"


def test_a_step_that_raises_fails_one_job_which_can_be_retried(deploy, shipping, clock):
    broken = [True]
    deploy(Children("parcels", on_done=To("done", do=lambda step: broken and 1 / 0)))
    truck, *parcels = shipping(3)
    for parcel in parcels:
        parcel.send("deliver")
    clock.advance(3600)
    job = Job.objects.get()
    assert (job.kind, job.status) == ("join", "failed")
    broken.clear()
    retry_job(job)
    clock.advance(0)
    assert fresh(truck).state == "done"


def test_a_discarded_join_neither_fires_nor_cancels(shipping, clock):
    truck, parcel = shipping(1)
    discard_job(Job.objects.get())
    clock.advance(0)
    parcel.send("deliver")
    clock.advance(0)
    truck.send("stop")
    assert events(truck) == ["create", "ship", "discard", "stop"]


def test_rows_that_were_already_in_the_state_start_to_wait(deploy, shipping, clock):
    deploy([])
    [truck] = shipping(0)
    deploy()
    call_command("statekit", "doctor", "--fix", "--database", "default")
    clock.advance(0)
    assert fresh(truck).state == "done"


def test_a_renamed_state_goes_on_waiting(shipping, clock):
    truck, parcel = shipping(1)
    renamer = StoredMachine("default", Truck._meta.get_field("state"))
    renamer.apply(MoveState("shipping", "old"))
    assert Job.objects.get().name == "old|parcels"
    renamer.apply(MoveState("old", "shipping"))
    parcel.send("deliver")
    clock.advance(0)
    assert fresh(truck).state == "done"


def test_a_deleted_parent_leaves_no_jobs(shipping, lag):
    truck, *_ = shipping(2)
    truck.delete()
    lag(timedelta(minutes=5))
    inline_worker.run_due("default")
    assert not Job.objects.exists()


def test_on_exit_reaches_the_open_children_and_a_refusal_is_no_failure(shipping, clock):
    truck, _, moving, delivered, deleted, moved = shipping(5)
    moving.send("load")
    delivered.send("deliver")
    truck.send("stop")
    deleted.delete()
    Truck.objects.create().parcels.add(moved)
    clock.advance(0)
    assert states(truck) == ["cancelled", "moving", "delivered"]
    assert fresh(moved).state == "packed"
    assert [job.kind for job in Job.objects.all()] == ["timer"]


def test_on_exit_spares_a_child_that_reaches_until_first(deploy, shipping, clock):
    deploy(Children("parcels", until="held", on_done=DONE, on_exit="cancel"))
    truck, parcel = shipping(1)
    truck.send("stop")
    parcel.send("hold")
    clock.advance(0)
    assert states(truck) == ["held.customs"]


@pytest.mark.parametrize("sent", [["restart"], ["stop", "ship"]])
def test_on_exit_spares_the_children_of_the_next_visit(deploy, shipping, clock, sent):
    deploy(entry=lambda step: step.instance.parcels.create())
    [truck] = shipping(0)
    for event in sent:
        truck.send(event)
    clock.advance(0)
    assert (fresh(truck).state, states(truck)) == ("shipping", ["cancelled", "packed"])


@pytest.mark.parametrize(
    "leave",
    [
        lambda truck: truck.state_machine.force("new", actor=SYSTEM, reason="Wrong truck"),
        lambda truck: Truck.objects.all().send("stop"),
        lambda truck: Truck.objects.update(state="new"),
    ],
)
def test_on_exit_is_sent_however_the_state_is_left(shipping, clock, leave):
    truck, _ = shipping(1)
    leave(truck)
    clock.advance(0)
    assert states(truck) == ["cancelled"]


def test_on_exit_keeps_its_place_among_the_parents_messages(deploy, shipping, clock):
    def hold(step):
        step.send_to(step.instance.parcels.get(), "hold")

    deploy(on={"hold": To(do=hold), "stop": "stopped"})
    truck, parcel = shipping(1)
    truck.send("hold")
    truck.send("stop")
    Job.objects.filter(data__event="cancel").update(due_at=clock.now() - timedelta(seconds=1))
    clock.advance(0)
    assert events(parcel) == ["create", "hold", "cancel"]


def test_a_bulk_send_leaves_one_notice_and_never_reads_the_parent(shipping):
    shipping(20)
    with CaptureQueriesContext(connection) as queries:
        Parcel.objects.all().send("deliver")
    assert Job.objects.filter(kind="notice").count() == 1
    assert not any("children_truck" in query["sql"] for query in queries)


def test_children_that_finish_one_by_one_are_seldom_all_counted(shipping, clock, monkeypatch):
    truck, *parcels = shipping(60)
    counted, count = [], Relation.count_by_state
    monkeypatch.setattr(Relation, "count_by_state", lambda *a: counted.append(1) or count(*a))
    for parcel in parcels:
        parcel.send("deliver")
        clock.advance(0)
    assert fresh(truck).counts == {"delivered": 60}
    assert len(counted) < 25  # 4.7 on average


def test_only_a_child_model_pays_for_deletes():
    assert pre_delete.has_listeners(Parcel)
    assert not pre_delete.has_listeners(Order)
    assert not pre_delete.has_listeners(Truck)


def test_a_join_that_a_fixture_lacks_is_made_again(shipping, clock, tmp_path):
    truck, parcel = shipping(1)
    (path := tmp_path / "rows.json").write_text(serializers.serialize("json", [fresh(truck)]))
    Job.objects.all().delete()
    call_command("loaddata", path, verbosity=0)
    parcel.send("deliver")
    clock.advance(0)
    assert fresh(truck).state == "done"


@pytest.mark.parametrize("is_noticed", [True, False])
def test_a_job_that_was_lost_is_made_again(shipping, clock, is_noticed):
    truck, parcel = shipping(1)
    Job.objects.all().delete()
    parcel.send("deliver")
    if not is_noticed:
        Job.objects.all().delete()
        call_command("statekit", "doctor", "--fix", "--database", "default")
    clock.advance(0)
    assert fresh(truck).state == "done"
