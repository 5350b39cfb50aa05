from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Literal

from django.core.exceptions import ValidationError
from django.db import models, transaction
from django.db.models import Q
from pydantic import BaseModel, Field

from django_statekit import Event, Final, Invoke, Machine, Parallel, State, To
from django_statekit.models import StateField, StateMachineMixin


@dataclass
class Secrets:
    token: str = "context-secret"
    last: object = None


class Line(BaseModel):
    kind: Literal["part"] = "part"
    size: tuple[int, int] | None = None


class Quote(BaseModel):
    amount: Decimal = Field(gt=0)
    until: date | None = None
    lines: list[Line] = []
    first: Line | None = None


def remember(step):
    step.context.last = step.payload


def retitle(step):
    step.instance.title = step.payload
    if step.payload == "explode":
        raise RuntimeError("-".join(["error", "secret"]))


def notify(call):
    raise RuntimeError("-".join(["error", "secret"]))


work = Machine(
    "work",
    initial="open",
    context=Secrets,
    events={
        "quote": Event(payload=Quote),
        "retitle": Event(payload=str),
        "claim": Event(permission=lambda user, ticket: ticket.owner == str(user)),
        "hidden_hook": Event(public=False),
    },
    states={
        "open": State(
            label="<b>Open</b>",
            meta={"note": "meta-secret"},
            on={
                "note.add": To(do=remember),
                "note add": To(),
                "export.json": To(),
                "in/out": To(),
                "quote": To(),
                "retitle": To(do=retitle),
                "claim": "active",
                "notify": "notifying",
                "close": "closed",
                "hidden_hook": "closed",
            },
            after={timedelta(days=1): "closed"},
        ),
        "notifying": State(invoke=Invoke(notify, input="input-secret", on_error="open")),
        "active": Parallel(
            states={
                "fix": State(
                    initial="todo", states={"todo": State(on={"fixed": "ok"}), "ok": State()}
                ),
                "test": State(initial="todo", states={"todo": State()}),
            }
        ),
        "closed": Final(),
    },
)
billing = Machine.from_table(
    "billing", "unpaid", [("pay", ["unpaid"], "paid"), ("close", ["unpaid", "paid"], "void")]
)


class Ticket(StateMachineMixin, models.Model):
    code = models.CharField(primary_key=True, max_length=20)
    state = StateField(work)
    billing = StateField(billing)
    owner = models.CharField(max_length=20, blank=True)
    title = models.CharField(max_length=20, blank=True)


class Comment(models.Model):
    ticket = models.ForeignKey(Ticket, models.CASCADE)


def check_after_commit(step):
    transaction.on_commit(Post(slug="forbidden", state="live").save)


publishing = Machine(
    "publishing",
    initial="draft",
    states={
        "draft": State(on={"publish": "live", "announce": To("live", do=check_after_commit)}),
        "live": State(on={"withdraw": "draft"}),
    },
)


class Post(StateMachineMixin, models.Model):
    slug = models.CharField(max_length=20)
    site = models.IntegerField(default=1)
    notes = models.CharField(max_length=20, default="row-secret")
    pin = models.IntegerField(null=True, editable=False)
    state = StateField(publishing)

    class Meta:
        constraints = (
            models.UniqueConstraint(
                fields=["site", "slug"], condition=Q(state="draft"), name="one_draft"
            ),
            models.UniqueConstraint(
                fields=["pin"],
                name="one_pin",
                deferrable=models.Deferrable.DEFERRED,
                violation_error_message="Another post is pinned.",
            ),
            models.CheckConstraint(
                condition=~Q(state="live", slug="empty"),
                name="live_has_text",
                violation_error_message="An empty post cannot be live.",
            ),
        )

    def save(self, *args, **kwargs):
        if self.slug == "pinned" or (self.slug, self.state) == ("rising", "live"):
            self.pin = 1
        super().save(*args, **kwargs)
        if (self.slug, self.state) == ("number", "live"):
            models.IntegerField().clean(self.notes, self)
        if self.slug == "reserved" or (self.slug, self.state) == ("forbidden", "live"):
            raise ValidationError({"slug": "This slug is not allowed."})
