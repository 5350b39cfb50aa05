"""Sending to many rows at once, and loading them."""

import tracemalloc
from contextlib import nullcontext
from functools import partial

from django.contrib.auth.models import User
from django.db import connection, transaction

from .app import fsm
from .app.models import Dossier, FsmOrder, Order, PlainDossier, PlainOrder
from .harness import analyze, empty_tables, interleave, report, require, scaled, timed
from .sends import make, next_price


def beside_a_loop(rows, send_all, send_one, rounds, failures=0, looped=3000):
    """Milliseconds a row."""
    empty_tables()
    looped = make(FsmOrder, scaled(looped))
    for _ in range(10):
        make(Order, rows // 10)

    def ours():
        analyze()
        results = []
        seconds = timed(lambda: results.append(send_all(Order.objects.all())))
        require(results[0].applied >= rows - failures, "Some rows were not moved.")
        return seconds / rows * 1000

    def loop():
        return timed(lambda: [send_one(row.pk) for row in looped]) / len(looped) * 1000

    times = interleave({"ours": ours, "fsm": loop}, rounds)
    return times["ours"], "fsm loop", times["fsm"]


FLIPS = (lambda rows: rows.send("flip"), lambda pk: fsm.send(pk, "flip"))


def bulk():
    rows = scaled(100_000)
    report(f"QuerySet.send, {rows:,} rows, per row", *beside_a_loop(rows, *FLIPS, 5))
    first = Order.objects.earliest("pk").pk
    for share in (rows // 20, rows):
        tracemalloc.start()
        Order.objects.filter(pk__lt=first + share).send("flip")
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(f"QuerySet.send, {share:,} rows: peak memory {peak:.1f} MiB", flush=True)


def bulk_elsewhere():
    report(f"Bulk on {connection.vendor}, per row", *beside_a_loop(scaled(20_000), *FLIPS, 3))


def bulk_create():
    def sample(model):
        empty_tables()
        return timed(make, model, rows)

    rows = scaled(100_000)
    times = interleave({"ours": partial(sample, Order), "fsm": partial(sample, FsmOrder)}, 1)
    report(f"bulk_create, {rows:,} rows", times["ours"], "fsm, no history", times["fsm"], "s")


def harder_bulk():
    rows, user = scaled(10_000), User.objects.create(username="ada")
    reprices = (
        lambda rows: rows.send("reprice", {"total": next_price()}, actor=user, reason="A sale"),
        lambda pk: fsm.send(pk, "reprice", total=next_price(), by=user, description="A sale"),
    )
    risks = (lambda rows: rows.send("risk"), FLIPS[1])
    for work, senders, failures in [
        ("Bulk, with payload, actor, guard and action", reprices, 0),
        ("Bulk, with one row in 500 raising", risks, rows // 500 + 1),
    ]:
        report(work, *beside_a_loop(rows, *senders, 3, failures))


def beside_plain_models():
    """Rows of each kind, with the model that has a machine and its plain twin."""
    lines = [{"sku": f"A-{number}", "price": "9.50", "count": number} for number in range(20)]
    for kind, model, plain, values in [
        ("", Order, PlainOrder, {}),
        (", with 1 KB of JSON", Dossier, PlainDossier, {"document": {"lines": lines}}),
    ]:
        empty_tables()
        model.objects.bulk_create(model(**values) for _ in range(scaled(10_000)))
        yield kind, {"ours": model, "plain": plain}


def loading():
    for kind, models in beside_plain_models():
        load = {n: partial(timed, lambda m: list(m.objects.all()), m) for n, m in models.items()}
        times = {name: seconds * 1000 for name, seconds in interleave(load, 21).items()}
        report(f"Loading 10,000 rows{kind}", times["ours"], "no mixin", times["plain"])


def saving():
    def sample(model, outer):
        def save_all():
            for row in rows:
                row.total += 1
                row.save()

        rows = list(model.objects.order_by("pk")[:100])
        with outer():
            return timed(save_all) / len(rows) * 1000

    for kind, models in beside_plain_models():
        for where, outer in [("", nullcontext), (", in a transaction", transaction.atomic)]:
            times = interleave({n: partial(sample, m, outer) for n, m in models.items()}, 21)
            report(f"save(){kind}{where}", times["ours"], "no mixin", times["plain"])
