"""Who may send an event. Python, admin, REST and sockets all ask here."""

from collections.abc import Coroutine, Sequence
from typing import Any

from django.db.models import Model

from django_statekit.charts import refusals
from django_statekit.charts.actors import NOBODY as NOBODY
from django_statekit.charts.actors import identify as identify
from django_statekit.charts.definition import SYSTEM
from django_statekit.charts.errors import EventRefused
from django_statekit.charts.names import plain
from django_statekit.machine import Machine

from .assignments import Answers, is_assigned
from .bound_machine import BoundMachine


def public_events(machine: Machine) -> list[str]:
    return [name for name, event in machine.events.items() if event.public]


def machine_with(machines: Sequence[BoundMachine], event: str) -> BoundMachine | None:
    """The machine that an outside caller means by an event's name alone."""
    return next((bound for bound in machines if event in public_events(bound.machine)), None)


def known_event(machine: Machine, event: str, external: bool) -> str:
    """To an outside caller, a private event does not exist, nor one that only a wildcard takes."""
    if not external:
        return machine.known_event(event)
    name: str = plain(event)
    if name in machine.events and machine.events[name].public:
        return name
    raise refusals.unknown_event(machine.name, name, public_events(machine))


def has_permission(actor: Any, permission: str, instance: Model | None = None) -> bool:
    """Whether the actor holds a Django permission, for every row or for this one."""
    if actor is SYSTEM:
        return True
    if not hasattr(actor, "has_perm"):
        return False
    if actor.has_perm(permission):
        return True
    try:
        return instance is not None and bool(actor.has_perm(permission, instance))
    except Exception as error:
        # django-guardian's answer when the permission belongs to another app than the row.
        if type(error).__name__ == "WrongAppError":
            return False
        raise


def model_permission(model: type[Model], action: str) -> str:
    return f"{model._meta.app_label}.{action}_{model._meta.model_name}"


def may_send(
    machine: Machine,
    event: str,
    actor: Any,
    instance: Model,
    external: bool,
    answers: Answers | None = None,
) -> bool:
    is_held = holds_permission(machine, event, actor, instance, external)
    return is_held and is_assigned(machine, event, actor, instance, answers)


def holds_permission(
    machine: Machine, event: str, actor: Any, instance: Model, external: bool
) -> bool:
    """The half of `may_send` that leaves out `assigned`."""
    declared = machine.events.get(event)
    permission = declared.permission if declared else None
    if permission is None:
        if not external or (declared and declared.has_own_rule):
            return True
        permission = model_permission(type(instance), "change")
    if isinstance(permission, str):
        return has_permission(actor, permission, instance)
    if actor is SYSTEM or actor is None:
        return actor is SYSTEM
    answer = permission(actor, instance)
    if isinstance(answer, Coroutine):  # It is true, so it would let everyone in.
        answer.close()
        raise TypeError(
            f'Machine "{machine.name}": `permission` of "{event}" is async, but a send cannot '
            "wait for it. Give a plain function, which may query."
        )
    return bool(answer)


def not_permitted(machine: Machine, event: str, actor: Any, instance: Model) -> EventRefused:
    row = refusals.subject(machine.name, instance)
    if actor is None:
        message = f'"{event}" on {row} needs a permission. Pass actor=, or actor=SYSTEM if trusted.'
    else:
        message = f'You do not have permission to send "{event}" to {row}.'
    return EventRefused(message, "not_permitted")


def require_permission(
    machine: Machine, event: str, actor: Any, instance: Model, external: bool
) -> None:
    if not may_send(machine, event, actor, instance, external):
        raise not_permitted(machine, event, actor, instance)
