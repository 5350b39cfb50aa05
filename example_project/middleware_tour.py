"""Each middleware at work, on a virtual clock. Needs no database, broker or Django project."""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from django_statekit import Call, Executor, Final, Invoke, Machine, State, Step, To, VirtualClock
from django_statekit.middleware import (
    FailOn,
    Logging,
    Middleware,
    Proceed,
    Recover,
    Route,
    Skip,
    ThrottleErrors,
    Timeout,
    Unique,
    chain,
    placement,
)
from django_statekit.retry import Constant, Retry

START = datetime(2030, 1, 1, tzinfo=UTC)


class CardDeclined(Exception):
    pass


class Tour:
    """Charges each amount through the middleware, with up to three attempts a second apart."""

    def __init__(self, title: str, *middleware: Middleware) -> None:
        print(f"\n{title}")
        self.middleware = middleware
        self.clock = VirtualClock(START)

    def say(self, text: str) -> None:
        print(f"{(self.clock.now() - START).seconds:>4} s  {text}")

    def run(self, charge: Callable[[Call], Any], *amounts: int) -> None:
        def attempt(call: Call) -> Any:
            self.say(f"attempt {call.attempt} to charge {call.payload}")
            return charge(call)

        def done(step: Step) -> None:
            self.say(f"done: {step.payload}")

        def failed(step: Step) -> None:
            self.say(f"failed: {step.payload['type']}")

        invoke = Invoke(
            attempt,
            name="charge",
            retry=Retry(attempts=3, backoff=Constant(1)),
            middleware=self.middleware,
            on_done=To("over", do=done),
            on_error=To("over", do=failed),
        )
        states = {
            "new": State(on={"pay": "charging"}),
            "charging": State(invoke=invoke),
            "over": Final(),
        }
        machine = Machine("order", initial="new", states=states)
        for amount in amounts:
            Executor(machine, clock=self.clock).send("pay", amount)
        self.clock.advance(60)


def works(call: Call) -> str:
    return "paid"


def fails_twice(call: Call) -> str:
    if call.attempt <= 2:
        raise ConnectionError
    return "paid"


def declines(call: Call) -> str:
    raise CardDeclined


def has_a_bug(call: Call) -> float:
    return call.payload / 0


def reads_deadline(call: Call) -> str:
    return f"paid with {(call.deadline - call.clock()).seconds} s to spare"


def in_cents(call: Call, proceed: Proceed) -> Any:
    return proceed(replace(call, payload=call.payload * 100))


class OneLine(logging.Formatter):
    """Leaves out tracebacks, which would bury the tour."""

    def format(self, record: logging.LogRecord) -> str:
        return f"        {record.levelname} {record.getMessage()}"


def main() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(OneLine())
    logging.basicConfig(handlers=[handler], level="INFO")
    skip_small = Skip(lambda call: call.payload < 50, result="waived")
    route = Route(lambda call: "large" if call.payload > 1000 else "small")

    def names_queue(call: Call) -> str:
        # An executor has no queues, so ask where a row's job would go.
        return f"on the queue {placement([route], call).queue}"

    Tour("Logging: the level says what comes next", Logging()).run(fails_twice, 10)
    Tour("Recover: a bug becomes Crashed", Recover(ConnectionError)).run(has_a_bug, 10)
    Tour("Timeout: the deadline comes forward", Timeout(5)).run(reads_deadline, 10)
    Tour("Skip: small amounts make no call", skip_small).run(works, 10, 80)
    Tour("FailOn: a declined card is not retried", FailOn(CardDeclined)).run(declines, 10)
    Tour("ThrottleErrors: two failures pause calls", ThrottleErrors(2, 30)).run(fails_twice, 10)
    Tour("Route: the call chooses its queue", route).run(names_queue, 10, 5000)
    Tour("Unique: one live job for a key", Unique(lambda call: str(call.payload))).run(works, 7, 7)
    Tour("chain: the first is outermost", chain(in_cents, skip_small)).run(works, 10)


if __name__ == "__main__":
    main()
