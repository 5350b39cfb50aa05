from django.db import models

from django_statekit.models import StateField, StateMachineMixin

from .chart import microwave_machine


class Microwave(StateMachineMixin, models.Model):
    state = StateField(microwave_machine)
    name = models.CharField(max_length=50, unique=True)

    def __str__(self) -> str:
        return self.name
