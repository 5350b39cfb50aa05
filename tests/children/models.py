import uuid

from django.db import models

from django_statekit import Children, Final, Machine, State, To
from django_statekit.models import StateField, StateMachineMixin


def note_counts(step):
    step.instance.counts = step.payload
    step.instance.seen_as = type(step.instance).__name__


def move(step):
    step.instance.truck_id = step.payload


def truck_chart(join=None, **shipping):
    join = join or Children("parcels", on_done=To("done", do=note_counts), on_exit="cancel")
    on = {"stop": "stopped", "restart": "shipping"}
    return Machine(
        "truck",
        initial="new",
        states={
            "new": State(on={"ship": "shipping"}),
            "shipping": State(invoke=join, **{"on": on} | shipping),
            "stopped": State(on={"ship": "shipping", "end": "done"}),
            "done": Final(),
        },
    )


parcel_machine = Machine(
    "parcel",
    initial="packed",
    on={"move": To(do=move), "deliver": ".delivered", "lose": ".lost"},
    states={
        "packed": State(on={"cancel": "cancelled", "load": "moving", "hold": "held"}),
        "moving": State(after={3600: "lost"}),
        "held": State(initial="customs", on={"cancel": "cancelled"}, states={"customs": State()}),
        "delivered": Final(),
        "lost": Final(),
        "cancelled": Final(),
    },
)
paying = Machine(
    "paying", initial="owed", states={"owed": State(on={"pay": "paid"}), "paid": Final()}
)


class Truck(StateMachineMixin, models.Model):
    state = StateField(truck_chart())
    code = models.UUIDField(default=uuid.uuid4, unique=True)
    counts = models.JSONField(null=True)
    seen_as = models.CharField(max_length=20, blank=True)


class Van(Truck):
    pass


class Parcel(StateMachineMixin, models.Model):
    state = StateField(parcel_machine)
    payment = StateField(paying)
    truck = models.ForeignKey(Truck, models.CASCADE, null=True, related_name="parcels")
    note = models.CharField(max_length=20, blank=True)


class ParcelProxy(Parcel):
    class Meta:
        proxy = True


class Crate(Parcel):
    """Its foreign key is in another table than its state, and names no primary key."""

    carrier = models.ForeignKey(Truck, models.CASCADE, to_field="code", related_name="crates")


class Trailer(StateMachineMixin, models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    state = StateField(paying)
    truck = models.OneToOneField(Truck, models.CASCADE)
