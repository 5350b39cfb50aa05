from dataclasses import dataclass
from datetime import timedelta

from auditlog.registry import auditlog
from django.db import models
from django.db.models import Q
from model_utils import FieldTracker
from model_utils.fields import MonitorField
from pydantic import SecretStr
from simple_history.models import HistoricalRecords

from django_statekit import Event, Final, Invoke, Machine, State, To
from django_statekit.models import StateField, StateMachineMixin

HOUR = timedelta(hours=1)


@dataclass
class Wallet:
    token: SecretStr | None = None


def keep_token(step):
    step.context.token = step.payload and SecretStr(step.payload)


machine = Machine(
    "purchase",
    initial="cart",
    context=Wallet,
    events={"approve": Event(assigned=lambda user: Q(note=user.username))},
    states={
        "cart": State(on={"pay": To("paid", do=keep_token), "approve": "paid"}),
        "paid": State(on={"ship": "shipping"}, after={HOUR: "expired"}),
        "shipping": State(invoke=Invoke(lambda call: None, on_done="shipped")),
        "shipped": Final(),
        "expired": Final(),
    },
)


class Plain(StateMachineMixin, models.Model):
    state = StateField(machine)
    note = models.CharField(max_length=100, blank=True)


class Special(Plain):
    pass


class Purchase(StateMachineMixin, models.Model):
    state = StateField(machine)
    note = models.CharField(max_length=100, blank=True)
    moved_at = MonitorField(monitor="state", null=True, default=None)
    tracker = FieldTracker(["state", "note"])
    records = HistoricalRecords(history_user_id_field=models.IntegerField(null=True))


auditlog.register(Purchase, serialize_data=True)
