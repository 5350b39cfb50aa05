from django.contrib.auth.models import User
from django.db import models

from django_statekit.models import StateField, StateMachineMixin

from .charts import purchase_machine


class Purchase(StateMachineMixin, models.Model):
    state = StateField(purchase_machine)
    title = models.CharField(max_length=100)
    amount = models.PositiveIntegerField()
    author = models.ForeignKey(User, models.PROTECT, related_name="purchases")
    approvers = models.ManyToManyField(User, related_name="+")
    votes = models.ManyToManyField(User, related_name="+", editable=False)

    def __str__(self) -> str:
        return f"{self.title} for {self.amount}"
