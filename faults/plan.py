"""What the senders do and when, from the seed alone."""

import random
from typing import NamedTuple

SENDERS = 3
CLOSER = SENDERS  # the sender that runs last, while no worker does
_CLOSING_ORDERS = 10
_ORDERS_A_SECOND = 14


class Action(NamedTuple):
    at: float
    sender: int
    event: str
    order: int


def make_plan(seed, orders):
    dice, plan = random.Random(seed), []
    for order in range(1, orders + 1):
        sender, rival = order % SENDERS, (order + 1) % SENDERS
        if order > orders - _CLOSING_ORDERS:
            plan.append(Action(0, CLOSER, "checkout", order))
            continue
        start = order / _ORDERS_A_SECOND
        plan.append(Action(start, sender, "checkout", order))
        # Most pay at once, some race the deadline, and some never pay.
        wait = dice.choices([dice.random(), dice.uniform(3.8, 4.2), None], [7, 2, 1])[0]
        if wait is not None:
            plan.append(Action(start + wait, sender, "pay", order))
            if clash := dice.choices(["pay", "cancel", None], [2, 2, 6])[0]:
                lag = dice.uniform(0, 0.15) if clash == "cancel" else 0
                plan.append(Action(start + wait + lag, rival, clash, order))
        if order % 5 == 0:
            plan += (Action(start, each, "restock", order) for each in range(SENDERS))
        if order % 25 == 0:
            plan.append(Action(start, sender, "ship", order))
        if order % 14 == 0:
            plan += _truck(dice, order, start)
    return sorted(plan)


def _truck(dice, number, start):
    """Its events come before it departs, on the road, and around the time that it arrives."""
    yield Action(start + 0.5, number % SENDERS, "depart", number)
    for latest in (0.5, 0.5, 2, 3, 4):
        yield Action(start + dice.uniform(0, latest), dice.randrange(SENDERS), "note", number)
    if number % 3 == 0 or dice.random() < 0.3:
        wait = dice.choice([0.2, 2.5, 3.5])
        yield Action(start + wait, dice.randrange(SENDERS), "abort", number)
