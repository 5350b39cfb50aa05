"""A token bucket, counted in exact fractions."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from fractions import Fraction

from django_statekit.charts.definition import State, To
from django_statekit.charts.step import Refuse, Step
from django_statekit.machine import Machine
from django_statekit.retry.backoff import LONGEST_DELAY

from ._options import BadOption, count, duration

_TICK = timedelta(microseconds=1)


@dataclass
class BucketContext:
    """The tokens that were missing from a full bucket when it was last counted."""

    spent: Fraction = Fraction(0)
    counted_at: datetime | None = None


def rate_limiter(
    *,
    tokens: int = 10,
    refill: float | Fraction = 1,
    period: timedelta | float = 1,
    name: str = "rate_limiter",
) -> Machine:
    """A `request` spends a token, or is refused. `refill` tokens come back each `period`."""
    count("rate_limiter", "tokens", tokens)
    per_tick = _exact(refill) / (duration("rate_limiter", "period", period) // _TICK)
    if per_tick * (LONGEST_DELAY // _TICK) < 1:
        raise BadOption("rate_limiter", "refill", refill, "Give at least one token in 365 days.")

    def counted(step: Step) -> BucketContext:
        # A clock that steps back must not pay out the same time twice.
        since = step.context.counted_at or step.now
        now = max(step.now, since)
        refilled = per_tick * ((now - since) // _TICK)
        return BucketContext(max(step.context.spent - refilled, Fraction(0)), now)

    def next_token(step: Step) -> datetime:
        bucket = counted(step)
        lacking = max(bucket.spent + 1 - tokens, Fraction(0))
        return (bucket.counted_at or step.now) + math.ceil(lacking / per_tick) * _TICK

    def has_two_tokens(step: Step) -> bool:
        return tokens - counted(step).spent >= 2

    def has_a_token(step: Step) -> bool | Refuse:
        if tokens - counted(step).spent >= 1:
            return True
        seconds = (next_token(step) - step.now).total_seconds()
        return Refuse(f"The rate limit is reached. Try again in {seconds:g} s.")

    def spend(step: Step) -> None:
        step.context = counted(step)
        step.context.spent += 1

    # `limited` asks the bucket too, so that a refusal says how long to wait.
    keep_going = To("ready", guard=has_two_tokens, do=spend)
    on = {"request": [keep_going, To("limited", guard=has_a_token, do=spend, reenter=True)]}
    return Machine(
        name,
        initial="ready",
        context=BucketContext,
        states={"ready": State(on=on), "limited": State(on=on, after={next_token: "ready"})},
    )


def _exact(refill: float | Fraction) -> Fraction:
    if type(refill) not in (int, float, Fraction) or not 0 < refill < math.inf:
        raise BadOption("rate_limiter", "refill", refill, "Give a number above zero.")
    return Fraction(str(refill))  # 0.1 as written, not as a float holds it
