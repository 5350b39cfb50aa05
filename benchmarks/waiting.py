"""Joins, waiters and history as of a date."""

import asyncio
import threading
import time
from datetime import UTC, datetime, timedelta
from statistics import median

from django.db import connection, connections

from django_statekit.jobs.inline_worker import run_due
from django_statekit.models import Entry, Job

from .app.models import Consignment, LoneParcel, Order, Parcel
from .harness import analyze, empty_tables, interleave, report, require, scaled, timed
from .sends import make

START = datetime(2020, 1, 1, tzinfo=UTC)


def waiting_parent(children):
    empty_tables()
    parent = Consignment.objects.create()
    Parcel.objects.bulk_create(Parcel(consignment=parent) for _ in range(children))
    analyze()
    return parent


def join():
    children = scaled(10_000)

    def joined():
        parent = waiting_parent(children)

        def work():
            parent.send("ship")
            run_due("default")
            parent.parcels.all().send("deliver")
            run_due("default")

        seconds = timed(work)
        require(Consignment.objects.get().state == "delivered", "The join did not fire.")
        return seconds

    def sent():
        empty_tables()
        LoneParcel.objects.bulk_create(LoneParcel() for _ in range(children))
        analyze()
        return timed(LoneParcel.objects.all().send, "deliver")

    times = interleave({"join": joined, "send": sent}, 3)
    work = f"Bulk send to {children:,} children, and their join"
    report(work, times["join"], "with no parent", times["send"], "s ")


def join_growth():
    """The cost for each child, which stays level if the whole is linear."""

    def one_by_one(parent):
        for parcel in parent.parcels.order_by("pk"):
            parcel.send("deliver")
            run_due("default")
        require(Consignment.objects.get().state == "delivered", "The join did not fire.")

    def cancelled(parent):
        parent.send("stop")
        run_due("default")
        require(not Parcel.objects.filter(state="packed").exists(), "Children were left open.")

    for work, how, sizes in [
        ("each delivered and looked at", one_by_one, (100, 800)),
        ("cancelled by on_exit", cancelled, (250, 2000)),
    ]:
        for children in map(scaled, sizes):
            parent = waiting_parent(children)
            parent.send("ship")
            each = timed(how, parent) / children * 1000
            require(not Job.objects.exists(), "Jobs are left over.")
            print(f"{children:,} children, {work}: {each:.2f} ms each", flush=True)


def wait_for():
    """From the moment that another thread's send returns."""
    count = scaled(200)

    def measure(work, wait_for_all):
        empty_tables()
        orders, sent = make(Order, count), {}

        def send_each():
            time.sleep(1)  # until every waiter is waiting
            for order in Order.objects.order_by("pk"):
                time.sleep(0.033)
                order.send("flip")
                sent[order.pk] = time.perf_counter()
            connections.close_all()

        (sender := threading.Thread(target=send_each)).start()
        returned = wait_for_all(orders)
        sender.join()
        delays = sorted((returned[key] - sent[key]) * 1000 for key in sent)
        figures = f"median {median(delays):.0f} ms, p99 {delays[-1 - count // 100]:.0f} ms"
        print(f"{work}: {figures}, slowest {delays[-1]:.0f} ms after the step", flush=True)

    def returned_at(order, found):
        require(found == "b", "A wait timed out.")
        return order.pk, time.perf_counter()

    def in_turn(orders):
        orders = sorted(orders, key=lambda order: order.pk)
        return dict(returned_at(o, o.state_machine.wait_for("b", timeout=60)) for o in orders)

    async def one(order):
        return returned_at(order, await order.state_machine.await_for("b", timeout=60))

    async def at_once(orders):
        return dict(await asyncio.gather(*map(one, orders)))

    measure(f"wait_for, {count} times", in_turn)
    measure(f"await_for, {count} waiters at once", lambda orders: asyncio.run(at_once(orders)))


def state_at():
    rows, doublings = scaled(15_625), 6
    make(Order, rows)
    Entry.objects.update(created_at=START)
    for doubling in range(doublings):
        double_history(2**doubling)
    with connection.cursor() as cursor:
        for model in (Entry, Order):
            word = "ANALYZE TABLE" if connection.vendor == "mysql" else "ANALYZE"
            cursor.execute(f"{word} {model._meta.db_table}")
    entries, moment = Entry.objects.count(), START + timedelta(days=40, hours=1)
    annotated = Order.objects.with_state_at(moment).values_list("state_at", flat=True)
    order = Order.objects.latest("pk")
    require(order.state_machine.state_at(moment) == "v41", "state_at is wrong.")
    require(set(annotated[:100]) == {"v41"}, "with_state_at is wrong.")
    for work, ask in [
        ("state_at, one row", lambda: order.state_machine.state_at(moment)),
        ("with_state_at, 100 rows", lambda: list(annotated[:100])),
        (f"with_state_at, {rows:,} rows", lambda: list(annotated.all())),
    ]:
        milliseconds = timed(ask) * 1000
        print(f"{work}, {entries:,} entries: {milliseconds:.1f} ms", flush=True)
    plan = annotated[:100].explain()
    require("statekit_entry_version" in plan or "autoindex" in plan, f"No index is used:\n{plan}")
    print(plan)


def double_history(versions):
    """Each row has this many entries, a day apart. SQL copies them faster than sends would."""
    new_id, later = {
        "postgresql": ("GEN_RANDOM_UUID()", f"created_at + INTERVAL '{versions} days'"),
        "mysql": ("REPLACE(UUID(), '-', '')", f"created_at + INTERVAL {versions} DAY"),
        "sqlite": ("LOWER(HEX(RANDOMBLOB(16)))", f"DATETIME(created_at, '{versions} days')"),
    }[connection.vendor]
    version = f"(version + {versions})"
    target = f"CONCAT('v', {version})" if connection.vendor == "mysql" else f"'v' || {version}"
    changed = {"id": new_id, "version": version, "created_at": later, "target": target}
    names = [field.column for field in Entry._meta.concrete_fields]
    columns = ", ".join(map(connection.ops.quote_name, names))
    values = ", ".join(changed.get(name) or connection.ops.quote_name(name) for name in names)
    table = Entry._meta.db_table
    with connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO {table} ({columns}) SELECT {values} FROM {table}")
