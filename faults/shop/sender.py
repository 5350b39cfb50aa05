"""One sender's share of the plan. After a kill it repeats what had no answer, with the same key."""

import os
import sys
import time
from contextlib import nullcontext
from importlib import import_module

from django.db import InterfaceError, OperationalError, connection, transaction

from django_statekit import EventRefused
from faults import ledger
from faults.plan import make_plan


def perform(action, key):
    from .models import Depot, Order, Truck

    if action.event == "ship":
        # A bulk send has no key, so each try needs a name of its own.
        reason = f"{key} {os.urandom(4).hex()}"
        result = Order.objects.filter(state="packed").send("ship", reason=reason)
        return {"reason": reason, "applied": result.applied}
    if action.event == "restock":
        row = Depot.objects.get_or_create(pk=1)[0]
    elif action.event in ("depart", "note", "abort"):
        row = Truck.objects.get_or_create(pk=action.order)[0]
    else:
        row = Order.objects.get_or_create(pk=action.order, depot_id=1)[0]
    try:
        with transaction.atomic() if action.order % 3 == 0 else nullcontext():
            row.send(action.event, key=key, reason=key)
    except EventRefused:
        return {"reason": key, "applied": 0}
    return {"reason": key, "applied": 1}


def main(sender, orders, began):
    plan = [a for a in make_plan(int(os.environ["FAULTS_SEED"]), orders) if a.sender == sender]
    lines = ledger.read(os.environ["FAULTS_LEDGER"])
    answered = sum(line["kind"] == "answer" and line["sender"] == sender for line in lines)
    for number, action in enumerate(plan[answered:], answered):
        time.sleep(max(began + action.at - time.time(), 0))
        while True:
            try:
                answer = perform(action, f"{sender}-{number}")
                break
            except (OperationalError, InterfaceError):
                connection.close()
                time.sleep(0.2)
        ledger.write("answer", sender=sender, **answer)


if __name__ == "__main__":
    import_module("faults.shop.app")
    main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
