from django.db import models

from django_statekit import Machine, State
from django_statekit.models import StateField, StateMachineMixin

switch = Machine(
    "switch",
    initial="off",
    states={"off": State(on={"flip": "on"}), "on": State(on={"flip": "off"})},
)


class Lamp(StateMachineMixin, models.Model):
    code = models.CharField(max_length=20, primary_key=True)
    power = StateField(switch)
    dimmer = StateField(switch)


class DeskLamp(Lamp):
    class Meta:
        proxy = True
