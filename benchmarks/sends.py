"""Sending events: one at a time, and from many processes."""

import multiprocessing
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import count
from statistics import mean

from django.conf import settings
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models.signals import post_save
from django.test import override_settings
from django_fsm_log.models import StateLog
from xstate_statemachine.contrib.django.models import TransitionLog

from django_statekit.models import Entry

from .app import fsm
from .app.models import FsmOrder, Order, XStateOrder
from .harness import empty_tables, interleave, report, require, scaled, timed

ROUNDS = 31
numbers = count()


def make(model, rows):
    return model.objects.bulk_create(model() for _ in range(rows))


def next_price():
    return f"{next(numbers) % 1000 + 1}.50"


@contextmanager
def receiving_saves():
    def receiver(**details):
        pass

    post_save.connect(receiver)
    yield
    post_save.disconnect(receiver)


def require_history(model, sends):
    log = {Order: Entry.objects.exclude(version=1), FsmOrder: StateLog.objects}.get(model)
    require((TransitionLog.objects if log is None else log).count() >= sends, "History is missing.")


def compare(senders, fresh=False, pause=0, per_round=100):
    """Milliseconds per call of each `(model, send)`, on its own rows.

    A round's figure is its mean, so that it includes costs which only some sends pay.
    """
    empty_tables()

    def sampler(model, send):
        rows = [model.objects.create() for _ in range(per_round * (ROUNDS + 1 if fresh else 1))]

        def sample():
            batch = [rows.pop() for _ in range(per_round)] if fresh else rows
            return mean((pause and time.sleep(pause)) or timed(send, row) for row in batch) * 1000

        sample()  # to warm up
        return sample

    times = interleave({name: sampler(*sender) for name, sender in senders.items()}, ROUNDS)
    for model, number in Counter(model for model, _ in senders.values()).items():
        require_history(model, number * per_round * (ROUNDS + 1))
    return times


OURS = (Order, lambda row: row.send("flip"))
FSM = (FsmOrder, lambda row: fsm.send(row.pk, "flip"))


def one_send():
    if settings.VENDOR != "postgresql":
        times = compare({"ours": OURS, "fsm": FSM})
        return report(f"One send, {settings.VENDOR}", times["ours"], "fsm", times["fsm"])
    xstate = (XStateOrder, lambda row: row.send("flip"))
    times = compare({"ours": OURS, "fsm": FSM, "xstate": xstate})
    report("One send", times["ours"], "fsm", times["fsm"])
    report("One send", times["ours"], "xstate-statemachine", times["xstate"])


def send_variants():
    def in_outer(sender):
        return sender[0], transaction.atomic(sender[1])

    times = compare({"ours": in_outer(OURS), "fsm": in_outer(FSM)})
    report("Inside an outer transaction", times["ours"], "fsm", times["fsm"])

    ours = (Order, lambda row: row.send("flip", key=str(next(numbers))))
    keyed = (FsmOrder, lambda row: fsm.send(row.pk, "flip", key=str(next(numbers))))
    times = compare({"ours": ours, "fsm": FSM, "keyed": keyed})
    report("With a key", times["ours"], "fsm with no key", times["fsm"])
    report("With a key", times["ours"], "fsm and a key table", times["keyed"])

    def fsm_arm(row):
        fsm.send(row.pk, "wait", then=partial(fsm.expire.apply_async, [row.pk], countdown=30))

    senders = {"ours": (Order, lambda row: row.send("arm")), "fsm": (FsmOrder, fsm_arm)}
    times = compare(senders, fresh=True)
    report("Arming a near timer", times["ours"], "fsm and apply_async", times["fsm"])
    times = compare(senders, fresh=True, pause=0.03, per_round=10)
    report("The same, too far apart to share a message", times["ours"], "fsm", times["fsm"])


def harder_sends():
    def beside_fsm(work, ours=OURS[1], theirs=FSM[1]):
        times = compare({"ours": (Order, ours), "fsm": (FsmOrder, theirs)})
        report(work, times["ours"], "fsm", times["fsm"])

    user = User.objects.create(username="ada")
    beside_fsm(
        "With payload, actor, reason, guard and action",
        lambda row: row.send("reprice", {"total": next_price()}, actor=user, reason="A sale"),
        lambda row: fsm.send(row.pk, "reprice", total=next_price(), by=user, description="A sale"),
    )
    beside_fsm("Fetching the row first", lambda row: Order.objects.get(pk=row.pk).send("flip"))
    with override_settings(STATEKIT={"JOIN_STATEMENTS": False}):
        beside_fsm("Without joined statements")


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
        for model in (Order, FsmOrder):
            require_history(model, 5 * processes * (sends + 1))
        report(f"8 processes, {where}, per send", times["ours"], "fsm", times["fsm"])
