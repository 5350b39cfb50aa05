"""Who sent an event, in the form in which that is stored."""

from typing import Any, NamedTuple

from .definition import SYSTEM
from .values import scrub


class Actor(NamedTuple):
    """Who sent an event, kept as text so that history outlives the account."""

    kind: str  # a model's label, "system", "anonymous" or "name"
    key: str
    label: str

    def __str__(self) -> str:
        return self.label


NOBODY = Actor("", "", "")
_SYSTEM = Actor("system", "", "system")


def identify(actor: Any) -> Actor:
    if actor is None:
        return NOBODY
    if actor is SYSTEM:
        return _SYSTEM
    if isinstance(actor, Actor):
        return actor
    label = scrub(str(actor))[:255]
    if model := getattr(getattr(actor, "_meta", None), "concrete_model", None):
        return Actor(model._meta.label_lower, str(actor.pk)[:255], label)
    if getattr(actor, "is_anonymous", False):
        return Actor("anonymous", "", label)
    # An object's default str holds its address, which differs between two tries of one request.
    return Actor("name", scrub(str(getattr(actor, "pk", None) or label))[:255], label)


def as_sent(actor: Any) -> Any:
    """Undoes `identify`, as far as that is possible with no database."""
    if not isinstance(actor, Actor):
        return actor
    if actor.kind == "name" and actor.key == actor.label:
        return actor.label
    return {NOBODY: None, _SYSTEM: SYSTEM}.get(actor, actor)
