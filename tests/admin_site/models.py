import enum
import uuid
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal

from django.core.exceptions import ValidationError
from django.db import models, transaction
from django.db.models import Q
from django.utils import timezone
from pydantic import BaseModel, Field, SecretStr

from django_statekit import Event, Final, History, Invoke, Machine, Parallel, Refuse, State, To
from django_statekit.models import StateField, StateMachineMixin
from django_statekit.retry import Constant, Retry


@dataclass
class Shipment:
    tracking: str


def has_items(step):
    return step.instance.items > 0 or Refuse("The cart is empty.")


def charge_card(call):
    if call.instance.note == "declined":
        raise ConnectionError("The gateway answered 503.")


def record_tracking(step):
    if step.payload.tracking == "broken":
        raise RuntimeError("The carrier is down.")
    step.instance.tracking = step.payload.tracking


order_machine = Machine(
    "order",
    initial="cart",
    events={
        "ship": Event(payload=Shipment, permission="admin_site.ship_order"),
        "bank_confirmed": Event(public=False),
    },
    states={
        "cart": State(on={"checkout": To("awaiting_payment", guard=has_items)}),
        "awaiting_payment": State(
            on={"pay": "charging", "cancel": "cancelled", "bank_confirmed": "fulfilment"},
            after={timedelta(minutes=30): "expired"},
        ),
        "charging": State(
            on={"cancel": "cancelled"},
            invoke=Invoke(
                charge_card,
                retry=Retry(attempts=3, backoff=Constant(60)),
                on_done="fulfilment",
            ),
        ),
        "fulfilment": State(
            initial="packing",
            on={"hold": "on_hold"},
            on_done="completed",
            states={
                "packing": State(on={"ship": To("shipped", do=record_tracking)}),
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


class Order(StateMachineMixin, models.Model):
    state = StateField(order_machine)
    customer = models.CharField(max_length=100, default="Ada")
    items = models.IntegerField(default=1)
    note = models.CharField(max_length=100, blank=True)
    tracking = models.CharField(max_length=100, blank=True)

    class Meta:
        permissions = [("ship_order", "Can ship order")]

    def __str__(self):
        return f"Order {self.pk}"


class Line(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)
    product = models.CharField(max_length=100)


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Quote(BaseModel):
    price: Decimal = Field(gt=0, description="<i>Net</i>")
    speed: Speed = Speed.SLOW
    copies: int = 1
    insured: bool = True
    day: date | None = None
    at: datetime | None = None
    reason: str = "none given"
    tags: list[int] = []
    token: SecretStr | None = Field(None, alias="apiToken")


MARKUP = "<img src=x onerror=alert(1)> 100%"


def explode(step):
    raise KeyError("missing")


review = Machine(
    "review",
    initial="draft",
    events={
        "quote": Event(payload=Quote),
        "rate": Event(payload=int),
        "claim": Event(permission=lambda actor, row: row.owner == actor.username),
    },
    states={
        "draft": State(
            on={
                "quote": To(),
                "rate": To(),
                "claim": To(),
                "risky": To(guard=explode),
                "send off.now": "checks",
                MARKUP: MARKUP,
            }
        ),
        "checks": Parallel(
            states={
                "legal": State(initial="open", states={"open": State()}),
                "style": State(initial="open", states={"open": State()}),
            }
        ),
        MARKUP: State(),
    },
)
billing = Machine.from_table("billing", "unpaid", [("pay", ["unpaid"], "paid")])


class Document(StateMachineMixin, models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    review = StateField(review)
    billing = StateField(billing)
    owner = models.CharField(max_length=100, blank=True)


class Voucher(StateMachineMixin, models.Model):
    code = models.CharField(primary_key=True, max_length=50)
    state = StateField(billing)

    objects = models.Manager()


def sign(step):
    step.instance.title = "signed"


signing = Machine(
    "signing",
    initial="draft",
    states={
        "draft": State(on={"sign": To("signed", do=sign), "close": "closed"}),
        "signed": State(on={"reopen": "draft"}),
        "closed": State(),
    },
)


class Party(models.Model):
    name = models.CharField(max_length=100)

    def __str__(self):
        return self.name


class Contract(StateMachineMixin, models.Model):
    """Has a field of each kind."""

    state = StateField(signing)
    title = models.CharField(max_length=100, default="Lease")
    body = models.TextField(null=True, blank=True)
    party = models.ForeignKey(Party, models.CASCADE, null=True, blank=True)
    witnesses = models.ManyToManyField(Party, blank=True, related_name="+")
    urgent = models.BooleanField(default=False)
    checked = models.BooleanField(null=True, blank=True)
    size = models.CharField(max_length=1, choices=[(s, s * 3) for s in "sml"], default="s")
    starts = models.DateTimeField(default=timezone.now)
    day = models.DateField(null=True, blank=True)
    terms = models.JSONField(default=dict, blank=True)
    price = models.DecimalField(max_digits=10, decimal_places=3, default=1)
    limit = models.IntegerField(default=100_000)
    scan = models.FileField(blank=True)
    pin = models.CharField(max_length=100, blank=True)
    slot = models.IntegerField(null=True, blank=True)

    class Meta:
        constraints = [
            models.CheckConstraint(
                condition=~Q(state="closed", urgent=True),
                name="admin_site_not_urgent",
                violation_error_message="An urgent contract stays open.",
            ),
            models.CheckConstraint(
                condition=~Q(state="draft", slot=13),
                name="admin_site_lucky_drafts",
                violation_error_message="No draft takes slot 13.",
            ),
        ]

    def save(self, *args, **kwargs):
        if self.title == "void":
            raise ValidationError({"title": "Not void.", "state": "Nor here."})
        if self.body == "unsigned" and self.state == "signed":
            raise ValidationError("It must stay unsigned.")
        if self.title == "unlucky":
            self.slot = 13
        super().save(*args, **kwargs)

    def clean(self):
        if self.price > self.limit:
            raise ValidationError("The price is over the limit.")


class Clause(models.Model):
    contract = models.ForeignKey(Contract, models.CASCADE)
    text = models.CharField(max_length=100)
    weight = models.IntegerField(default=1)

    def save(self, *args, **kwargs):
        if self.text == "void":
            raise ValidationError("No void clauses.")
        super().save(*args, **kwargs)


seating = Machine(
    "seating",
    initial="free",
    states={
        "free": State(on={"move_up": To(do=lambda step: setattr(step.instance, "number", 1))}),
    },
)


class Seat(StateMachineMixin, models.Model):
    state = StateField(seating)
    number = models.IntegerField()
    guest = models.CharField(max_length=20, null=True, blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["number"],
                name="admin_site_one_seat",
                deferrable=models.Deferrable.DEFERRED,
                violation_error_message="That seat is taken.",
            ),
            models.UniqueConstraint(
                fields=["guest"],
                condition=Q(state="free"),
                name="admin_site_one_guest",
                violation_error_message="That guest has a seat.",
            ),
        ]

    def save(self, *args, **kwargs):
        if self.number == 13:
            self.number = 1
        if self.number == 99:
            transaction.on_commit(Clause(text="void").save)
        super().save(*args, **kwargs)
