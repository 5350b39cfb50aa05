"""The outside world. It writes down each request, and the checker works out the balances."""

import os
import random
import time
from contextlib import suppress

from django_statekit import EventRefused
from django_statekit.retry import Permanent
from faults import ledger

LEASE = 3
AT_ONCE = 2  # for each of the two banks
RATE = (8, 1)  # likewise


def bank_of(call):
    return call.context["order"] % 2


def watched(call, proceed):
    """Notes when each attempt began and ended, by a clock that no skew touches."""
    facts = {"bank": bank_of(call), "id": os.urandom(8).hex()}
    # The deadline was set by the database's clock, in the transaction that counted the attempt.
    claimed = call.deadline.timestamp() - LEASE
    ledger.write("begin", at=time.monotonic(), claimed=claimed, group=os.getpgrp(), **facts)
    try:
        return proceed(call)
    finally:
        ledger.write("end", at=time.monotonic(), **facts)


def charge(call):
    order = call.context["order"]
    luck = random.Random(f"{os.environ['FAULTS_SEED']} {order} {call.attempt}").random()
    if luck < 0.03:
        raise Permanent("The card was declined.")
    if luck < 0.15:
        raise ConnectionError("The gateway is busy.")
    time.sleep(luck / 8)
    ledger.write("charge", order=order, key=call.key, attempt=call.attempt)
    if order % 25 == 11 and (call.attempt == 1 or order % 2):
        # Even orders are paid on their next attempt. Odd ones never get an answer.
        raise ConnectionResetError("The gateway took the money and hung up.")
    if order % 25 == 3:
        # Senders seldom hit this moment, so some customers cancel right here.
        with suppress(EventRefused):
            call.instance.send("cancel")
    if call.attempt == 1 and order % 25 == 7:
        outlive_lease(call)
    return call.key


def outlive_lease(call):
    """Answer only once the order has moved on without this attempt."""
    give_up = time.monotonic() + 5 * LEASE
    while not call.cancelled() and time.monotonic() < give_up:
        time.sleep(0.2)


def refund(call):
    ledger.write("refund", order=call.context["order"], key=call.key)


def notify(call):
    ledger.write("output", **call.payload)
