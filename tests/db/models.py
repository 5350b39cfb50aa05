from django.core.serializers.json import DjangoJSONEncoder
from django.db import models

from django_statekit import Machine, State
from django_statekit.models import StateField, StateMachineMixin


def placeholder():
    return Machine("corner", initial="a", states={"a": State()})


class FixedCharField(models.CharField):
    def db_type(self, connection):
        return f"char({self.max_length})"


class SealedJSONField(models.JSONField):
    """Changes its value on the way to the database, as encrypting fields do."""

    def get_db_prep_save(self, value, connection):
        return super().get_db_prep_save(value and {"sealed": value}, connection)


class Mixed(StateMachineMixin, models.Model):
    """A column of each kind."""

    state = StateField(placeholder(), db_column="order")
    amount = models.DecimalField(max_digits=20, decimal_places=4, null=True)
    span = models.DurationField(null=True)
    blob = models.BinaryField(null=True)
    file = models.FileField(null=True)
    document = models.JSONField(encoder=DjangoJSONEncoder, null=True)
    text = models.TextField(db_column="Select", null=True)
    ratio = models.FloatField(null=True)
    flag = models.BooleanField(null=True)
    day = models.DateField(null=True)
    hour = models.TimeField(null=True)
    moment = models.DateTimeField(null=True)
    token = models.UUIDField(null=True)
    address = models.GenericIPAddressField(null=True)
    big = models.BigIntegerField(null=True)
    parent = models.ForeignKey("self", models.SET_NULL, null=True)
    currency = FixedCharField(max_length=3, null=True)
    sealed = SealedJSONField(null=True)


class Pair(StateMachineMixin, models.Model):
    """Two machines on one row."""

    first = StateField(placeholder())
    second = StateField(placeholder())
    count = models.IntegerField(default=0)
    due_at = models.DateTimeField(null=True)


class Checked(StateMachineMixin, models.Model):
    state = StateField(Machine("corner", initial="a", states={"a": State()}))
    balance = models.IntegerField(default=0)

    class Meta:
        constraints = [models.CheckConstraint(condition=models.Q(balance__gte=0), name="covered")]
