import logging
from datetime import timedelta

from django.contrib.auth.models import User
from django.db.models import Q
from pydantic import BaseModel, Field

from django_statekit import Call, Event, Every, Final, Machine, State, Step, To


class Edit(BaseModel):
    amount: int = Field(gt=0, le=1_000_000)


def yet_to_vote(user: User) -> Q:
    return Q(approvers=user) & ~Q(author=user) & ~Q(votes=user)


def edit(step: Step) -> None:
    step.instance.amount = step.payload.amount
    step.instance.votes.clear()


def escalate(step: Step) -> None:
    step.instance.approvers.add(*User.objects.filter(groups__name="Managers"))


purchase_machine = Machine(
    "purchase",
    initial="review",
    events={
        "approve": Event(assigned=yet_to_vote),
        "reject": Event(assigned=yet_to_vote),
        "edit": Event(payload=Edit, permission=lambda user, purchase: user == purchase.author),
    },
    states={
        "review": State(
            on={
                "approve": To(do=lambda step: step.instance.votes.add(step.actor)),
                "reject": "rejected",
                "edit": To(do=edit),
            },
            always=To("approved", guard=lambda step: step.instance.votes.count() >= 2),
            after={
                Every(timedelta(days=2)): To(do=lambda step: step.emit("reminder")),
                timedelta(days=7): To(do=escalate),
            },
        ),
        "approved": Final(),
        "rejected": Final(),
    },
)


@purchase_machine.on_output("reminder")
def remind(call: Call) -> None:
    for user in call.instance.approvers.all():
        if call.instance.can("approve", actor=user):
            logging.getLogger(__name__).info("%s: %s awaits your vote", user, call.instance)
