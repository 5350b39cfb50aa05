"""Where XState 4 reads a config differently from XState 5."""

from collections.abc import Iterator, Mapping
from typing import Any

from .outline import Spec

_ONLY_IN_4 = {
    *("cond", "in", "internal", "event", "onEntry", "onExit", "activities", "parallel", "key"),
    *("predictableActionArguments", "preserveActionOrder", "schema", "tsTypes", "delimiter"),
}
_ONLY_IN_5 = {"guard", "reenter", "types"}
_WORK = ("entry", "exit", "onEntry", "onExit", "after", "invoke")


def is_version_4(states_and_transitions: list[Mapping[str, Any]]) -> bool:
    keys = {key for config in states_and_transitions for key in config}
    eventless = any("" in (config.get("on") or ()) for config in states_and_transitions)
    return (eventless or bool(keys & _ONLY_IN_4)) and not keys & _ONLY_IN_5


def has_work(spec: Spec) -> bool:
    """Whether leaving the state and entering it again can be told from staying in it."""
    return any(spec.config.get(key) for key in _WORK)


def lineage(spec: Spec | None) -> Iterator[Spec]:
    while spec:
        yield spec
        spec = spec.parent


def entered_by_default(spec: Spec) -> Iterator[Spec]:
    for key, child in spec.children.items():
        if spec.type == "parallel" or key == spec.config.get("initial"):
            yield child
            yield from entered_by_default(child)


def spared_region(source: Spec, targets: list[Spec], reenter: bool) -> Spec | None:
    """A region that XState 4 leaves as it is, and XState 5 would start again."""
    towards = {spec for target in targets for spec in lineage(target)}
    for shared in lineage(source):
        if shared.type == "parallel" and shared in towards and shared not in targets:
            if shared is source and reenter:
                return None
            return next((r for r in shared.children.values() if r not in towards), None)
        if all(shared in lineage(target) for target in targets):
            break
    return None


def spared_states(source: Spec, targets: list[Spec]) -> list[Spec]:
    """The states with work that an internal transition does not restart if they are active."""
    above = set(lineage(source))
    reached = (spec for t in targets for spec in (*lineage(t), *entered_by_default(t)))
    return [spec for spec in dict.fromkeys(reached) if spec not in above and has_work(spec)]
