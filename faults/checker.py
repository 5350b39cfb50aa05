"""Judges a finished run from its tables and ledger. It shares no code with the library."""

import json
import math
from collections import Counter, defaultdict
from datetime import timedelta
from itertools import pairwise

# The order chart, stated a second time: (state, event) -> (target, outputs).
MOVES = {
    ("", "create"): ("cart", 0),
    ("cart", "checkout"): ("awaiting_payment", 1),
    ("awaiting_payment", "pay"): ("charging", 0),
    ("awaiting_payment", "cancel"): ("cancelled", 1),
    ("awaiting_payment", "after"): ("expired", 1),
    ("charging", "cancel"): ("cancelled", 1),
    ("charging", "result"): ("paid", 2),
    ("charging", "error"): ("declined", 1),
    ("cancelled", "compensate"): ("cancelled", 0),
    ("declined", "compensate"): ("declined", 0),
    ("paid", "after"): ("packed", 0),
    ("packed", "ship"): ("shipped", 0),
    ("", "create", "depot"): ("open", 0),
    ("open", "reserve", "depot"): ("open", 0),
    ("open", "restock", "depot"): ("open", 0),
}
DELAYS = {"awaiting_payment": timedelta(seconds=4), "paid": timedelta(seconds=1)}
AT_ONCE, A_SECOND = 2, 8  # calls to each bank
LEASE = 3
PAID = ("paid", "packed", "shipped")
TICK = timedelta(seconds=1)
PARCELS = 3  # on each truck


def _json(value):
    return json.loads(value) if isinstance(value, str) else value


def _kind(entry):
    """The event, or the kind of event if the library made it."""
    event = entry["event"]
    return event.split(".")[1] if event.startswith("statekit.") else event


class Evidence:
    def __init__(self, query, ledger):
        self.orders = {row["id"]: row for row in query("SELECT * FROM shop_order")}
        (self.depot,) = query("SELECT * FROM shop_depot")
        self.fuses = query("SELECT * FROM shop_fuse")
        jobs = query("SELECT * FROM django_statekit_job")
        self.jobs = [job for job in jobs if job["machine"] != "shop.fuse.state"]
        self.fuse_jobs = [job for job in jobs if job["machine"] == "shop.fuse.state"]
        self.entries = query("SELECT * FROM django_statekit_entry ORDER BY version, stored_at")
        self.histories, self.depot_history = defaultdict(list), []
        for entry in self.entries:
            if entry["machine"] == "shop.depot.state":
                self.depot_history.append(entry)
            elif entry["machine"] == "shop.order.state":
                self.histories[int(entry["object_id"])].append(entry)
        self.trucks = query("SELECT * FROM shop_truck")
        self.parcels = query("SELECT * FROM shop_parcel")
        self.ledger = ledger

    def history(self, model, row):
        wanted = (f"shop.{model}.state", str(row["id"]))
        return [entry for entry in self.entries if (entry["machine"], entry["object_id"]) == wanted]

    def lines(self, *kinds):
        return [line for line in self.ledger if line["kind"] in kinds]


def sends(evidence):
    recorded = Counter(entry["reason"] for entry in evidence.entries if not entry["deferred"])
    for answer in evidence.lines("answer"):
        if (found := recorded[answer["reason"]]) != answer["applied"]:
            yield f"send {answer['reason']} reported {answer['applied']} steps; history has {found}"


def histories(evidence):
    rows = [(f"order {n}", row, evidence.histories[n], ()) for n, row in evidence.orders.items()]
    rows.append(("the depot", evidence.depot, evidence.depot_history, ("depot",)))
    for name, row, history, chart in rows:
        version = _json(row["state_data"])["version"]
        if [entry["version"] for entry in history] != list(range(1, version + 1)):
            yield f"{name} is at version {version}, with gaps or repeats in {len(history)} entries"
        state = ""
        for entry in history:
            target, _ = MOVES.get((state, _kind(entry), *chart), (None, 0))
            if (entry["source"], entry["target"]) != (state, target):
                yield f"{name} took {entry['event']} to {entry['target']} while in {state}"
            state = entry["target"]
        if state != row["state"]:
            yield f"{name} is in {row['state']}, but its history leads to {state}"


def timers(evidence):
    for order, history in evidence.histories.items():
        for before, entry in pairwise(history):
            if before["target"] not in DELAYS:
                continue
            due = before["created_at"] + DELAYS[before["target"]]
            # The database itself fills in `stored_at`, so no worker's clock can touch it.
            if _kind(entry) == "after" and min(entry["created_at"], entry["stored_at"]) < due:
                yield f"the timer of order {order} fired early"
            if _kind(entry) != "after" and entry["created_at"] >= due:
                yield f"order {order} took {entry['event']} after its deadline"
        if any(entry["created_at"] > entry["stored_at"] for entry in history):
            yield f"order {order} has a step dated in the future"
        if history and history[-1]["target"] in DELAYS:
            yield f"the timer of order {order} never fired"


def balances(evidence):
    """The orders that were charged, and those that were refunded, with a count of each.

    Like a real gateway, this takes a key's money once and gives it back once.
    """
    charged, refunded = {}, {}
    for line in evidence.lines("charge", "refund"):
        if line["kind"] == "charge":
            charged[line["key"]] = line["order"]
        elif line["key"] in charged:
            refunded[line["key"]] = line["order"]
    return Counter(charged.values()), Counter(refunded.values())


def money(evidence):
    charged, refunded = balances(evidence)
    for order, row in evidence.orders.items():
        if charged[order] > 1 or charged[order] - refunded[order] != (row["state"] in PAID):
            yield (
                f"order {order} is {row['state']} with {charged[order]} charges "
                f"and {refunded[order]} refunds"
            )


def calls(evidence):
    refunds = Counter(line["order"] for line in evidence.lines("refund"))
    charges = {(line["order"], line["attempt"]) for line in evidence.lines("charge")}
    for order, history in evidence.histories.items():
        # A refund is repeated if its worker dies, so it may have fewer entries, but never none.
        recorded = sum(_kind(entry) == "compensate" for entry in history)
        if not min(refunds[order], 1) <= recorded <= refunds[order]:
            yield f"order {order} has {recorded} entries for {refunds[order]} refunds"
        for entry in history:
            if _kind(entry) == "result" and (order, entry["attempts"]) not in charges:
                yield f"order {order} was not charged by attempt {entry['attempts']}"


def outputs(evidence):
    heard = defaultdict(dict)  # Delivery is at least once, so first arrivals count.
    for line in evidence.lines("output"):
        heard[line["order"]].setdefault(line["number"])
    for order, history in evidence.histories.items():
        emitted = sum(MOVES.get((e["source"], _kind(e)), ("", 0))[1] for e in history)
        if list(heard[order]) != list(range(1, emitted + 1)):
            yield f"order {order} emitted {emitted} outputs; {list(heard[order])} arrived"


def messages(evidence):
    history = evidence.depot_history
    reserved = Counter(_json(e["payload"]) for e in history if e["event"] == "reserve")
    for order, row in evidence.orders.items():
        if reserved[order] != (row["state"] in PAID):
            yield f"order {order} is {row['state']}, and the depot heard {reserved[order]} times"
    if (count := _json(evidence.depot["state_data"])["context"]["count"]) != len(history) - 1:
        yield f"the depot counted {count} of its {len(history) - 1} events"


def jobs(evidence):
    for job in evidence.jobs:
        if job["status"] not in ("applied", "abandoned"):
            row = f"{job['machine']} {job['object_id']}"
            yield f"the {job['kind']} of {row} is stuck, {job['status']}"
    for order, row in evidence.orders.items():
        if row["state"] == "charging":
            yield f"order {order} is still charging"


def _running_at_once(evidence):
    """For each attempt, its bank and how many of that bank's were running as it began.

    One that was killed, frozen or too slow lost its slot at a time that the ledger does not show,
    so only those that ended within a lease of their claim count.
    """
    ends = {line["id"]: line["at"] for line in evidence.lines("end")}
    begun = evidence.lines("begin")
    # The least that the two clocks differ by is that of an attempt which began at once.
    offset = min((line["at"] - line["claimed"] for line in begun), default=0)
    changes = []
    for line in begun:
        if ends.get(line["id"], math.inf) < line["claimed"] + offset + LEASE - 0.1:
            changes += [(line["at"], 1, line["bank"]), (ends[line["id"]], -1, line["bank"])]
    running = Counter()
    for _, change, bank in sorted(changes):
        running[bank] += change
        if change > 0:
            yield bank, running[bank]


def limits(evidence):
    for bank, running in _running_at_once(evidence):
        if running > AT_ONCE:
            yield f"bank {bank} had {running} calls at once"
    claims = defaultdict(list)
    for line in evidence.lines("begin"):
        claims[line["bank"]].append(line["claimed"])
    for bank, times in claims.items():
        times.sort()
        for first, later in zip(times, times[A_SECOND:], strict=False):
            if later - first < 0.999:
                yield f"bank {bank} had {A_SECOND + 1} calls in {later - first:.3f} seconds"


def stops(evidence):
    for stop in evidence.lines("stop"):
        for line in evidence.lines("begin"):
            # A claim that was under way at the signal still starts its calls.
            if line["group"] == stop["group"] and (late := line["at"] - stop["at"]) > 2:
                yield f"a worker began a call {late:.1f} seconds after SIGTERM"


def poison(evidence):
    failed = {int(job["object_id"]) for job in evidence.fuse_jobs if job["status"] == "failed"}
    for fuse in evidence.fuses:
        found = (fuse["state"], fuse["id"] in failed)
        if found != (("lit", True) if fuse["is_poisoned"] else ("spent", False)):
            yield f"fuse {fuse['id']} is {fuse['state']}, and the failed timers are {failed}"
    if (deaths := len(evidence.lines("poisoned"))) > 3:
        yield f"the poisoned timer killed {deaths} processes"


def deferrals(evidence):
    for truck in evidence.trucks:
        history, data = evidence.history("truck", truck), _json(truck["state_data"])
        notes = [entry for entry in history if entry["event"] == "note"]
        stored = [entry["reason"] for entry in notes if entry["deferred"]]
        applied = [entry["reason"] for entry in notes if not entry["deferred"]]
        if (released := [reason for reason in applied if reason in stored]) != stored:
            yield f"truck {truck['id']} deferred {stored} and released {released}"
        if (count := data["context"]["notes"]) != len(applied) or data.get("deferred"):
            yield f"truck {truck['id']} counted {count} of {len(applied)} notes, or still has some"


def ticks(evidence):
    for truck in evidence.trucks:
        fired, last = [], 0
        history = evidence.history("truck", truck)
        deferred = {entry["reason"] for entry in history if entry["deferred"]}
        for entry in history:
            if entry["source"] != "away.driving":
                continue
            elapsed = (entry["created_at"] - truck["left_at"]) / TICK
            latest = int(elapsed)
            # Events that were deferred go ahead of a tick that fell due meanwhile.
            is_sent = entry["reason"] and entry["reason"] not in deferred
            if _kind(entry) == "after":
                if latest <= last:
                    yield f"truck {truck['id']} ticked early, or again after tick {last}"
                fired.append(last := latest)
            # A send that first fires timers reads the clock again, so allow it half a tick.
            elif is_sent and elapsed > last + 1.5:
                yield f"truck {truck['id']} took {entry['event']} while tick {last + 1} was due"
        if (seen := _json(truck["state_data"])["context"]["ticks"]) != fired:
            yield f"truck {truck['id']} saw the ticks {seen}, and its history has {fired}"


def joins(evidence):
    for truck in evidence.trucks:
        parcels = [parcel for parcel in evidence.parcels if parcel["truck_id"] == truck["id"]]
        states = Counter(parcel["state"] for parcel in parcels)
        history = evidence.history("truck", truck)
        counts = [_json(entry["payload"]) for entry in history if _kind(entry) == "result"]
        if truck["state"] == "arrived":
            is_right = counts == [states] == [{"delivered": PARCELS}]
        else:
            have_ended = len(parcels) == PARCELS and not states["carried"]
            is_right = truck["state"] == "aborted" and have_ended and not counts
        if not is_right:
            yield f"truck {truck['id']} is {truck['state']}, has {dict(states)} and joined {counts}"


def check(evidence):
    """The violations of each rule, by its name."""
    rules = (sends, histories, timers, money, calls, outputs, messages, jobs, limits, stops, poison)
    rules += (deferrals, ticks, joins)
    return {rule.__name__: list(rule(evidence)) for rule in rules}


def figures(evidence):
    charged, refunded = balances(evidence)
    heard = evidence.lines("output")
    return {
        "orders": len(evidence.orders),
        "history entries": len(evidence.entries),
        "acknowledged sends": sum(line["applied"] for line in evidence.lines("answer")),
        "timers fired": sum(_kind(entry) == "after" for entry in evidence.entries),
        "charges": charged.total(),
        "charges repeated under their key": len(evidence.lines("charge")) - charged.total(),
        "refunds": refunded.total(),
        "outputs": len({(line["order"], line["number"]) for line in heard}),
        "messages": sum(entry["event"] == "reserve" for entry in evidence.depot_history),
        "most calls to one bank at once": max(
            (n for _, n in _running_at_once(evidence)), default=0
        ),
        "processes killed by the poisoned timer": len(evidence.lines("poisoned")),
        "deferred events": sum(bool(entry["deferred"]) for entry in evidence.entries),
        "ticks": sum(len(_json(row["state_data"])["context"]["ticks"]) for row in evidence.trucks),
        "joins": sum(truck["state"] == "arrived" for truck in evidence.trucks),
        "parcels recalled": sum(parcel["state"] == "recalled" for parcel in evidence.parcels),
        "broker messages sent twice": len(evidence.lines("duplicate")),
    }
