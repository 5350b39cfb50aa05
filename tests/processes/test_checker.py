"""Each rule of the fault run's checker can fail."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from faults.checker import Evidence, check


def entry(machine, version, second, event, source, target, payload=None):
    at = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=second)
    row = {"machine": f"shop.{machine}.state", "object_id": "1", "version": version}
    step = {"event": event, "source": source, "target": target, "payload": payload, "attempts": 2}
    return row | step | {"reason": event, "created_at": at, "stored_at": at, "deferred": None}


STOP = {"kind": "stop", "at": 0, "group": 7}


def attempts(count, gap, length):
    for n in range(count):
        yield {"kind": "begin", "id": n, "bank": 0, "group": 7, "at": n * gap, "claimed": n * gap}
        yield {"kind": "end", "id": n, "at": n * gap + length}


@pytest.fixture
def run():
    """One order, paid and packed."""
    return SimpleNamespace(
        order=[{"id": 1, "state": "packed", "state_data": {"version": 5}}],
        depot=[{"state": "open", "state_data": {"version": 2, "context": {"count": 1}}}],
        fuse=[
            {"id": 1, "state": "lit", "is_poisoned": True},
            {"id": 2, "state": "spent", "is_poisoned": False},
        ],
        job=[
            {
                "machine": "shop.order.state",
                "kind": "invocation",
                "object_id": "1",
                "status": "applied",
            },
            {"machine": "shop.fuse.state", "kind": "timer", "object_id": "1", "status": "failed"},
        ],
        truck=[],
        parcel=[],
        entry=[
            entry("order", 1, 0, "statekit.create", "", "cart"),
            entry("order", 2, 0, "checkout", "cart", "awaiting_payment"),
            entry("order", 3, 1, "pay", "awaiting_payment", "charging"),
            entry("order", 4, 5, "statekit.result.charge", "charging", "paid"),
            entry("order", 5, 6, "statekit.after.paid", "paid", "packed"),
            entry("depot", 1, 0, "statekit.create", "", "open"),
            entry("depot", 2, 6, "reserve", "open", "open", 1),
        ],
        ledger=[
            {"kind": "answer", "reason": "pay", "applied": 1},
            {"kind": "charge", "order": 1, "key": "k", "attempt": 1},
            {"kind": "charge", "order": 1, "key": "k", "attempt": 2},
            *({"kind": "output", "order": 1, "number": number} for number in (1, 2, 1, 3)),
        ],
    )


def broken_rules(run):
    def query(sql):
        return getattr(run, sql.split()[3].rpartition("_")[2])

    return [rule for rule, found in check(Evidence(query, run.ledger)).items() if found]


def test_a_sound_run_passes(run):
    run.ledger += attempts(20, gap=0.13, length=0.25)
    assert broken_rules(run) == []


@pytest.mark.parametrize(
    ("rule", "damage"),
    [
        ("sends", lambda run: run.entry[2].update(reason="another")),
        ("histories", lambda run: run.entry[2].update(version=2)),
        ("histories", lambda run: run.order[0].update(state="shipped")),
        ("timers", lambda run: run.entry[4].update(created_at=run.entry[3]["created_at"])),
        ("timers", lambda run: run.entry[4].update(stored_at=run.entry[3]["created_at"])),
        ("money", lambda run: run.ledger[1].update(key="another")),
        ("calls", lambda run: run.entry[3].update(attempts=3)),
        ("outputs", lambda run: run.ledger.reverse()),
        ("outputs", lambda run: run.ledger.pop()),
        ("messages", lambda run: run.entry[6].update(payload=2)),
        ("jobs", lambda run: run.job[0].update(status="running")),
        ("limits", lambda run: run.ledger.extend(attempts(3, gap=0.2, length=0.5))),
        ("limits", lambda run: run.ledger.extend(attempts(9, gap=0.1, length=0.05))),
        ("stops", lambda run: run.ledger.extend([STOP, *attempts(4, gap=1, length=0.1)])),
        ("poison", lambda run: run.job[1].update(status="pending")),
        ("poison", lambda run: run.fuse[1].update(state="lit")),
        ("poison", lambda run: run.ledger.extend([{"kind": "poisoned"}] * 4)),
    ],
)
def test_damage_breaks_its_rule(run, rule, damage):
    damage(run)

    assert broken_rules(run) == [rule]


@pytest.mark.parametrize(
    ("refunds", "entries", "broken"),
    [(1, 1, []), (2, 1, []), (1, 0, ["calls"]), (1, 2, ["calls"]), (0, 0, ["money"])],
)
def test_a_cancelled_charge_needs_a_refund_and_one_entry_for_it(run, refunds, entries, broken):
    run.order[0].update(state="cancelled", state_data={"version": 4 + entries})
    run.depot[0]["state_data"] = {"version": 1, "context": {"count": 0}}
    run.entry[3:] = [
        entry("order", 4, 2, "cancel", "charging", "cancelled"),
        *(
            entry("order", 5 + n, 3, "statekit.compensate.charge", "cancelled", "cancelled")
            for n in range(entries)
        ),
        run.entry[5],
    ]
    run.ledger[-1:] = [{"kind": "refund", "order": 1, "key": "k"}] * refunds

    assert broken_rules(run) == broken


@pytest.fixture
def truck(run):
    """Adds a truck that kept two early notes, ticked twice and arrived. Gives its parts."""
    driving, resting, tick = "away.driving", "away.resting", "statekit.after.every"
    steps = [
        entry("truck", 2, 0, "note", "loading", "loading") | {"reason": "a", "deferred": True},
        entry("truck", 3, 0, "note", "loading", "loading") | {"reason": "b", "deferred": True},
        entry("truck", 4, 0, "depart", "loading", driving),
        entry("truck", 5, 0, "note", driving, driving) | {"reason": "a"},
        entry("truck", 6, 0, "note", driving, driving) | {"reason": "b"},
        entry("truck", 7, 1, tick, driving, resting),
        entry("truck", 9, 1.5, "note", driving, driving),
        entry("truck", 10, 3, tick, driving, resting),
        entry("truck", 11, 3, "statekit.result.parcels", resting, "arrived", {"delivered": 3}),
    ]
    context = {"notes": 3, "ticks": [1, 3]}
    row = {"id": 1, "state": "arrived", "left_at": steps[2]["created_at"]}
    run.truck.append(row | {"state_data": {"context": context}})
    run.parcel += [{"truck_id": 1, "state": "delivered"} for _ in range(3)]
    run.entry += steps
    return SimpleNamespace(
        row=run.truck[0], context=context, steps=steps, parcel=run.parcel[0], entries=run.entry
    )


def swap_notes(truck):
    truck.steps[3]["reason"], truck.steps[4]["reason"] = "b", "a"


def tick_twice(truck):
    truck.steps[7].update(created_at=truck.steps[6]["created_at"])
    truck.context.update(ticks=[1, 1])


def leave_a_parcel_open(truck):
    truck.entries.pop()
    truck.row.update(state="aborted")
    truck.parcel.update(state="carried")


@pytest.mark.parametrize(
    ("broken", "damage"),
    [
        ([], lambda truck: None),
        (["deferrals"], swap_notes),
        (["deferrals"], lambda truck: truck.steps[4].update(event="statekit.drop")),
        (["deferrals"], lambda truck: truck.steps[6].update(reason="b")),
        (["deferrals"], lambda truck: truck.context.update(notes=4)),
        (["ticks"], tick_twice),
        (["ticks"], lambda truck: truck.context.update(ticks=[1, 2])),
        (["ticks"], lambda truck: truck.steps[6].update(created_at=truck.steps[7]["created_at"])),
        (["joins"], lambda truck: truck.entries.append(truck.steps[8])),
        (["joins"], lambda truck: truck.row.update(state="away.driving")),
        (["joins"], lambda truck: truck.parcel.update(state="carried")),
        (["joins"], leave_a_parcel_open),
    ],
)
def test_damage_to_a_truck_breaks_its_rule(run, truck, broken, damage):
    damage(truck)

    assert broken_rules(run) == broken
