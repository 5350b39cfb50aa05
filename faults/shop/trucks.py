"""The charts that wait: a truck keeps early events, ticks on the road, and joins its parcels."""

from django_statekit import Children, Every, Final, Machine, State, To


def set_off(step):
    step.instance.left_at = step.now
    for _ in range(2):
        step.instance.parcels.create(seconds=2)
    # Every third truck has a parcel that only `on_exit` can end.
    step.instance.parcels.create(seconds=3 if step.instance.pk % 3 else None)


def keep_note(step):
    step.context["notes"] += 1


def keep_tick(step):
    step.context["ticks"].append(step.payload["tick"])


truck_machine = Machine(
    "truck",
    initial="loading",
    context={"notes": 0, "ticks": []},
    on={"note": To(do=keep_note)},
    states={
        "loading": State(defer=["note", "abort"], on={"depart": To("away", do=set_off)}),
        "away": State(
            initial="driving",
            invoke=Children("parcels", on_done="arrived", on_exit="recall"),
            on={"abort": "aborted"},
            states={
                "driving": State(after={Every(1, since="left_at"): To("resting", do=keep_tick)}),
                "resting": State(defer="note", after={0.4: "driving"}),
            },
        ),
        "arrived": State(),
        "aborted": State(),
    },
)


def journey(step):
    return step.instance.seconds


parcel_machine = Machine(
    "parcel",
    initial="carried",
    states={
        "carried": State(after={journey: "delivered"}, on={"recall": "recalled"}),
        "delivered": Final(),
        "recalled": Final(),
    },
)
