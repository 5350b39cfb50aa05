"""Sending events: one at a time, from many processes, and in bulk."""

import multiprocessing
import tracemalloc
from functools import partial
from itertools import count
from statistics import median

from django.conf import settings
from django.db import connection, transaction

from django_statekit.models import Entry

from .app import fsm
from .app.models import FsmOrder, Order, PlainOrder, XStateOrder
from .harness import analyze, empty_tables, interleave, report, require, scaled, timed

PER_ROUND, ROUNDS = 100, 15
keys = map(str, count())


def make(model, rows):
    return model.objects.bulk_create(model() for _ in range(rows))


def compare(senders, fresh=False):
    """Milliseconds per call of each `(model, send)`, on its own rows."""
    empty_tables()

    def sampler(model, send):
        rows = [model.objects.create() for _ in range(PER_ROUND * (ROUNDS if fresh else 1))]

        def sample():
            batch = [rows.pop() for _ in range(PER_ROUND)] if fresh else rows
            return median(timed(send, row) for row in batch) * 1000

        return sample

    return interleave({name: sampler(*sender) for name, sender in senders.items()}, ROUNDS)


OURS = (Order, lambda row: row.send("flip"))
FSM = (FsmOrder, lambda row: fsm.send(row.pk, "flip"))


def bare_sql(row):
    table = row._meta.db_table
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {table} WHERE id = %s FOR UPDATE", [row.pk])
        state = "b" if cursor.fetchone()[-1] == "a" else "a"
        cursor.execute(f"UPDATE {table} SET state = %s WHERE id = %s", [state, row.pk])


def one_send():
    if settings.VENDOR != "postgresql":
        times = compare({"ours": OURS, "fsm": FSM})
        return report(f"One send, {settings.VENDOR}", times["ours"], "fsm", times["fsm"], 1.5)
    xstate = (XStateOrder, lambda row: row.send("flip"))
    times = compare({"ours": OURS, "fsm": FSM, "xstate": xstate, "bare": (FsmOrder, bare_sql)})
    require(Entry.objects.count() == PER_ROUND * (ROUNDS + 1), "Entries are missing.")
    report("One send", times["ours"], "fsm", times["fsm"], 2)
    report("One send", times["ours"], "xstate-statemachine", times["xstate"], 5)
    report("The limit: raw lock and UPDATE, no history", times["bare"], "fsm", times["fsm"])


def send_variants():
    def in_outer(sender):
        return sender[0], transaction.atomic(sender[1])

    times = compare({"ours": in_outer(OURS), "fsm": in_outer(FSM)})
    report("Inside an outer transaction", times["ours"], "fsm", times["fsm"], 1.5)

    ours = (Order, lambda row: row.send("flip", key=next(keys)))
    keyed = (FsmOrder, lambda row: fsm.send(row.pk, "flip", key=next(keys)))
    times = compare({"ours": ours, "fsm": FSM, "keyed": keyed})
    report("With a key", times["ours"], "fsm with no key", times["fsm"], 1.5)
    report("With a key", times["ours"], "fsm and a key table", times["keyed"])

    def fsm_arm(row):
        fsm.send(row.pk, "wait", then=partial(fsm.expire.apply_async, [row.pk], countdown=30))

    senders = {"ours": (Order, lambda row: row.send("arm")), "fsm": (FsmOrder, fsm_arm)}
    times = compare(senders, fresh=True)
    report("Arming a near timer", times["ours"], "fsm and apply_async", times["fsm"], 2)


def many_processes():
    processes, sends = 8, scaled(300)
    context = multiprocessing.get_context("fork")

    def sample(model, send, hot):
        rows = make(model, 1) * processes if hot else make(model, processes)
        barrier = context.Barrier(processes + 1, timeout=300)

        def run(row):
            send(row)
            barrier.wait()
            for _ in range(sends):
                send(row)
            barrier.wait()

        connection.close()
        children = [context.Process(target=run, args=[row]) for row in rows]
        for child in children:
            child.start()
        barrier.wait()
        seconds = timed(barrier.wait)
        for child in children:
            child.join()
        return seconds / (processes * sends) * 1000

    for hot, where in [(False, "separate rows"), (True, "one hot row")]:
        empty_tables()
        samplers = {"ours": partial(sample, *OURS, hot), "fsm": partial(sample, *FSM, hot)}
        times = interleave(samplers, 5)
        report(f"8 processes, {where}, per send", times["ours"], "fsm", times["fsm"], 2)


def bulk():
    empty_tables()
    rows, looped = scaled(100_000), make(FsmOrder, scaled(3000))
    for _ in range(10):
        make(Order, rows // 10)

    def ours():
        analyze()
        results = []
        seconds = timed(lambda: results.append(Order.objects.all().send("flip")))
        require(results[0].applied == rows, "Some rows were not moved.")
        return seconds / rows * 1000

    def loop():
        return timed(lambda: [fsm.send(row.pk, "flip") for row in looped]) / len(looped) * 1000

    times = interleave({"ours": ours, "fsm": loop}, 3)
    report(f"QuerySet.send, {rows:,} rows, per row", times["ours"], "fsm loop", times["fsm"], 20)
    first = Order.objects.earliest("pk").pk
    for share in (rows // 20, rows):
        tracemalloc.start()
        Order.objects.filter(pk__lt=first + share).send("flip")
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(f"QuerySet.send, {share:,} rows: peak memory {peak:.1f} MiB", flush=True)


def loading():
    empty_tables()
    make(Order, 10_000)
    models = {"ours": Order, "plain": PlainOrder}
    load = {n: partial(timed, lambda m: list(m.objects.all()), m) for n, m in models.items()}
    times = interleave(load, 21)
    report("Loading 10,000 rows", times["ours"] * 1000, "no mixin", times["plain"] * 1000, 0.83)
