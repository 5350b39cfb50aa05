"""Charts with every feature that has to be exported, linted and drawn."""

from datetime import timedelta

from django_statekit import At, Event, Final, History, Invoke, Machine, Parallel, State, To
from django_statekit.retry import Retry


def has_items(step):
    return step.context["items"] > 0


def record_payment(step):
    step.context["paid"] = True


def charge_card(call):
    return "receipt"


def door_closed(step):
    return step.matches("on.door.closed")


def beep(step):
    step.context["beeps"] += 1


def cooking_time(step):
    return timedelta(seconds=90)


order = Machine(
    "order",
    initial="cart",
    context={"items": 1, "paid": False},
    events={"ship": Event(permission="shop.ship_order")},
    states={
        "cart": State(on={"checkout": To("awaiting_payment", guard=has_items)}),
        "awaiting_payment": State(
            on={"pay": "charging", "cancel": "cancelled"},
            after={timedelta(minutes=30): "expired"},
        ),
        "charging": State(
            on={"cancel": "cancelled"},
            invoke=Invoke(
                charge_card,
                retry=Retry(attempts=5),
                timeout=30,
                on_done=To("fulfilment", do=record_payment),
                on_error="awaiting_payment",
            ),
        ),
        "fulfilment": State(
            initial="packing",
            on={"hold": "on_hold"},
            on_done="completed",
            states={
                "packing": State(on={"ship": "shipped"}),
                "shipped": State(on={"deliver": "delivered"}),
                "delivered": Final(),
                "resume": History(),
            },
        ),
        "on_hold": State(on={"release": "fulfilment.resume"}),
        "completed": Final(),
        "expired": Final(),
        "cancelled": Final(),
    },
)

microwave = Machine(
    "microwave",
    initial="off",
    context={"beeps": 0},
    states={
        "off": State(on={"plug_in": "on"}, after={At("retire_at"): "retired"}),
        "on": Parallel(
            on={"unplug": "off"},
            states={
                "door": State(
                    initial="closed",
                    states={
                        "closed": State(on={"open": "open"}),
                        "open": State(on={"close": "closed"}),
                    },
                ),
                "oven": State(
                    initial="idle",
                    on={"reset": ".idle"},
                    states={
                        "idle": State(on={"start": To("cooking", guard=door_closed)}),
                        "cooking": State(
                            exit=beep,
                            on={"open": "idle", "more": To("cooking", reenter=True)},
                            after={cooking_time: "idle"},
                        ),
                    },
                ),
            },
        ),
        "retired": Final(),
    },
)

AWKWARD_NAMES = [
    "<b>bold</b>",
    "<script>alert(1)</script>",
    'say "hi"',
    "a&amp;b &lt; &#60; &",
    "back\\slash \\N \\n \\",
    "} --> [*] : {",
    "%%{init: {}}%% #35; ;",
    "direction LR",
    "**bold** _it_ `code` $$x$$",
    "<<choice>> ]]> -- end note",
    "état 状態 🙂",
]

awkward = Machine(
    "<i>m</i>.1",
    initial=AWKWARD_NAMES[0],
    states={
        name: State(on={name: following})
        for name, following in zip(
            AWKWARD_NAMES, AWKWARD_NAMES[1:] + AWKWARD_NAMES[:1], strict=True
        )
    },
)
