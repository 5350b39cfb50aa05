from dataclasses import dataclass
from datetime import timedelta

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Q

from django_statekit import Event, Final, Machine, Refuse, State, To
from django_statekit.models import StateField, StateMachineMixin

# This app has no migrations, so its tables are made before the users' table.
_TO_USER = {"related_name": "+", "db_constraint": False}
WEEK = timedelta(days=7)


@dataclass
class Change:
    amount: int
    title: str = ""


def reviewers(user):
    return Q(reviewers=user) & ~Q(author=user) & ~Q(voters=user)


def vote(step):
    if isinstance(step.actor, User):
        step.instance.voters.add(step.actor)


def change(step):
    if step.payload.title == "forbidden":
        raise ValidationError("That title is not allowed.")
    step.instance.amount, step.instance.title = step.payload.amount, step.payload.title


def is_affordable(step):
    return step.payload.amount <= 100 or Refuse("That is <b>too</b> much.")


def has_amount(step):
    return step.instance.amount > 0 or Refuse("It has no amount.")


claim_machine = Machine(
    "claim",
    initial="review",
    events={
        "vote": Event(assigned=reviewers, meta={"icon": "check"}),
        "reject": Event(assigned=reviewers, label="Turn <down>"),
        "resubmit": Event(assigned=lambda user: Q(author=user)),
        "pay": Event(assigned=lambda user: Q(reviewers=user), permission="people.delete_claim"),
        "change": Event(payload=Change),
        "expire": Event(public=False),
    },
    states={
        "review": State(
            on={
                "vote": To(do=vote),
                "reject": "rejected",
                "change": To(guard=is_affordable, do=change),
                "close": To("closed", guard=has_amount),
                "expire": "closed",
            },
            after={WEEK: To(do=lambda step: step.instance.reviewers.clear())},
        ),
        "rejected": State(on={"resubmit": "review"}),
        "closed": State(on={"pay": "paid"}),
        "paid": Final(),
    },
)

audit_machine = Machine.from_table(
    "audit",
    "none",
    [("flag", "none", "open"), ("close", "open", "done")],
    events={"close": Event(assigned=lambda user: user.username == "auditor")},
)


class Claim(StateMachineMixin, models.Model):
    state = StateField(claim_machine)
    audit = StateField(audit_machine)
    title = models.CharField(max_length=50, blank=True)
    amount = models.IntegerField(default=1)
    author = models.ForeignKey(User, models.CASCADE, null=True, blank=True, **_TO_USER)
    reviewers = models.ManyToManyField(User, blank=True, **_TO_USER)
    voters = models.ManyToManyField(User, blank=True, **_TO_USER)

    class Meta:
        ordering = ["pk"]

    def __str__(self):
        return self.title

    def get_absolute_url(self):
        return f"/claims/{self.pk}/"
