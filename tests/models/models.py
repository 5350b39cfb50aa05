import uuid
from datetime import timedelta
from importlib.util import find_spec

from django.contrib.auth.models import AbstractUser
from django.contrib.contenttypes.fields import GenericForeignKey
from django.db import models
from django.db.models.query_utils import DeferredAttribute
from django.utils.translation import gettext_lazy as _

from django_statekit import At, Final, Machine, State, To
from django_statekit.models import StateField, StateMachineMixin, StateQuerySet

HOUR = timedelta(hours=1)


def count_entry(step):
    step.instance.entries += 1


def note_class(step):
    step.context["closed_as"] = type(step.instance).__name__


ticket_machine = Machine(
    "ticket",
    initial="new",
    context={"closed_as": "", "worked": 0},
    states={
        "new": State(entry=count_entry, on={"open": "open"}, after={24 * HOUR: "closed"}),
        "open": State(
            label=_("Yes"),  # a text that Django's own catalogue translates
            entry=count_entry,
            on={"work": To(do=lambda step: step.context.update(worked=step.context["worked"] + 1))},
            after={HOUR: To("closed", do=note_class)},
        ),
        "closed": Final(),
    },
)
billing_machine = Machine(
    "billing",
    initial="unpaid",
    states={
        "unpaid": State(on={"pay": "paid"}, after={At("due_at", offset=HOUR): "overdue"}),
        "overdue": State(),
        "paid": Final(),
    },
)


class Base(StateMachineMixin, models.Model):
    state = StateField(ticket_machine)
    entries = models.IntegerField(default=0)
    note = models.CharField(max_length=100, blank=True)

    class Meta:
        abstract = True


class Ticket(Base):
    code = models.CharField(max_length=20, null=True, blank=True, unique=True)


class UUIDKey(Base):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)


class TextKey(Base):
    id = models.CharField(primary_key=True, max_length=100)


class Owner(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    name = models.CharField(max_length=20, blank=True)

    class Meta:
        ordering = ["-name"]


class OneToOneKey(Base):
    owner = models.OneToOneField(Owner, models.CASCADE, primary_key=True)


class ProxyTicket(Ticket):
    class Meta:
        proxy = True


class ChildTicket(Ticket):
    level = models.IntegerField(default=0)


class GrandchildTicket(ChildTicket):
    pass


class Plain(models.Model):
    title = models.CharField(max_length=20, blank=True)


class ChildOfPlain(Base, Plain):
    pass


class Invoice(Base):
    billing = StateField(billing_machine, db_column="billing status")
    due_at = models.DateTimeField(null=True, blank=True)


class VisibleManager(models.Manager.from_queryset(StateQuerySet)):
    def get_queryset(self):
        return super().get_queryset().filter(state="new").select_related("owner")


class Filtered(Base):
    owner = models.ForeignKey(Owner, models.CASCADE, null=True, blank=True)
    objects = VisibleManager()


class PlainManager(Base):
    objects = models.Manager()


class Letter(Base):
    def send(self):
        raise AssertionError("The library called the model's own send().")


class Legacy(StateMachineMixin, models.Model):
    """A status column as a project had it before it had a chart."""

    status = StateField(ticket_machine, null=True, max_length=20, choices=[("new", "Brand new")])
    entries = models.IntegerField(default=0)
    parent = models.ForeignKey("self", models.CASCADE, null=True, blank=True)


class OwnLabel(StateMachineMixin, models.Model):
    state = StateField(ticket_machine, choices=[("new", "Brand new")])

    def get_state_display(self):
        return "mine"


class Listing(Base):
    """Works a field out from its state and another field."""

    stock = models.IntegerField(default=1)
    visible = models.BooleanField(default=False)

    def save(self, *args, **kwargs):
        self.visible = self.state == "open" and self.stock > 0
        super().save(*args, **kwargs)


class KeptAside(DeferredAttribute):
    def __get__(self, instance, cls=None):
        return self if instance is None else instance.kept_aside

    def __set__(self, instance, value):
        instance.kept_aside = value


class AsideField(models.IntegerField):
    descriptor_class = KeptAside


class WrappedField(models.IntegerField):
    def select_format(self, compiler, sql, params):
        return f"COALESCE({sql}, %s)", [*params, 7]


class OddFields(Base):
    aside = AsideField(default=0)
    wrapped = WrappedField(null=True)


class DoubledField(models.IntegerField):
    def pre_save(self, instance, add):
        instance.doubled = 2 * (instance.entries + len(instance.note))
        return instance.doubled


class Derived(Base):
    doubled = DoubledField(default=0)


class Pointer(Base):
    kind = models.ForeignKey("contenttypes.ContentType", models.DO_NOTHING, db_constraint=False)
    key = models.BigIntegerField()
    target = GenericForeignKey("kind", "key")


class Booking(StateMachineMixin, models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    state = StateField(billing_machine)
    code = models.CharField(max_length=20, unique=True)
    agreed_at = models.DateTimeField(null=True)
    extended_to = models.DateTimeField(null=True)
    due_at = models.GeneratedField(
        expression=models.functions.Coalesce("extended_to", "agreed_at"),
        output_field=models.DateTimeField(null=True),
        db_persist=True,
        null=True,
    )


class OneDraft(Base):
    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["note"], condition=models.Q(state="new"), name="one_new"
            )
        ]
        required_db_features = ["supports_partial_indexes"]


class Member(Base, AbstractUser):
    groups = user_permissions = None


if find_spec("model_utils"):
    from model_utils import FieldTracker
    from model_utils.fields import MonitorField
    from model_utils.models import SoftDeletableModel

    class SoftAfter(Base, SoftDeletableModel):
        moved_at = MonitorField(monitor="state", null=True, default=None)

    class Tracked(Base):
        tracker = FieldTracker()

    class SoftBefore(SoftDeletableModel, Base):
        pass


if find_spec("djmoney"):
    from djmoney.models.fields import MoneyField

    class Priced(Base):
        price = MoneyField(max_digits=8, decimal_places=2, default_currency="EUR")


if find_spec("simple_history"):
    from simple_history.models import HistoricalRecords

    class Audited(Base):
        audit = HistoricalRecords(history_user_id_field=models.IntegerField(null=True))
