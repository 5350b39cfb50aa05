"""One chart for a row and for an in-memory executor: nothing here needs Django."""

import logging
import math
from dataclasses import dataclass
from datetime import datetime, timedelta

from pydantic import BaseModel, Field

from django_statekit import Call, Event, Machine, Refuse, State, Step, To

logger = logging.getLogger(__name__)

TICK = timedelta(seconds=10)


@dataclass
class Countdown:
    left: timedelta = timedelta(0)
    since: datetime | None = None


class Program(BaseModel):
    seconds: int = Field(30, ge=1, le=3600)


def door_closed(step: Step) -> bool | Refuse:
    return step.matches("door.closed") or Refuse("the door is open")


def door_open(step: Step) -> bool:
    return step.matches("door.open")


def set_time(step: Step) -> None:
    step.context.left = timedelta(seconds=step.payload.seconds)


def start_counting(step: Step) -> None:
    step.context.since = step.now
    step.emit("countdown", math.ceil(step.context.left.total_seconds()))


def time_left(step: Step) -> timedelta:
    # Forcing a state runs no entry action, so the count may not have started.
    since = step.context.since or step.now
    return max(step.context.left - (step.now - since), timedelta(0))


def stop_counting(step: Step) -> None:
    step.context.left, step.context.since = time_left(step), None


def next_tick(step: Step) -> timedelta:
    return step.context.left % TICK or min(TICK, step.context.left)


def time_is_up(step: Step) -> bool:
    return not time_left(step)


def ding(step: Step) -> None:
    step.emit("ding")


microwave_machine = Machine(
    "microwave",
    parallel=True,
    context=Countdown,
    events={"start": Event(payload=Program)},
    states={
        "door": State(
            initial="closed",
            states={
                "closed": State(on={"open_door": "open"}),
                "open": State(on={"close_door": "closed"}),
            },
        ),
        "cooking": State(
            initial="idle",
            states={
                "idle": State(on={"start": To("heating", guard=door_closed, do=set_time)}),
                "heating": State(
                    entry=start_counting,
                    exit=stop_counting,
                    on={"stop": "idle"},
                    always=To("paused", guard=door_open),
                    after={
                        next_tick: [
                            To("idle", guard=time_is_up, do=ding),
                            To("heating", reenter=True),
                        ]
                    },
                ),
                "paused": State(on={"resume": To("heating", guard=door_closed), "stop": "idle"}),
            },
        ),
    },
)


@microwave_machine.on_output("countdown")
def show_time(call: Call) -> None:
    logger.info("Microwave: %d seconds left", call.payload)


@microwave_machine.on_output("ding")
def ring_bell(call: Call) -> None:
    logger.info("Microwave: ding!")
