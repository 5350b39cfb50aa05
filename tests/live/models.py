from datetime import timedelta

from django.db import models

from django_statekit import Machine, State, To
from django_statekit.models import StateField, StateMachineMixin


def report(step):
    step.emit("progress", {"at": step.payload})
    step.emit("audit", "output-secret")


class Parcel(StateMachineMixin, models.Model):
    state = StateField(
        Machine(
            "parcel",
            initial="moving",
            context={"token": "context-secret"},
            states={
                "moving": State(on={"scan": To(do=report), "drop": "at_door"}),
                "at_door": State(after={timedelta(milliseconds=300): "delivered"}),
                "delivered": State(),
            },
        )
    )
    hidden = models.BooleanField(default=False)
